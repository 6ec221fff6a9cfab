"""The errors that users see as a message and an exit status, never as a traceback."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class BatchyardError(Exception):
    """The work failed."""

    exit_status = 1

    def shown(self) -> str:
        return "error: " + str(self).replace("\n", "\n       ")


class InputError(BatchyardError):
    """The call or a file is wrong, and was refused."""

    exit_status = 2


def unknown(what: str, word: str, known: Iterable[str]) -> str:
    """A sentence that names the wrong word and the nearest right one."""
    choices, word = sorted(known), printable(word[:200])
    spellings = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=0.7):
        return f'unknown {what} "{word}" (did you mean "{spellings[near[0]]}"?)'
    return f'unknown {what} "{word}" (known: {listed(choices) or "none"})'


def listed(names: Iterable[str], most: int = 12, between: str = ", ") -> str:
    names = list(names)
    return between.join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def printable(text: str) -> str:
    """A node's text, with nothing that would drive the reader's terminal."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def last_lines(text: str, count: int = 15) -> str:
    """The end of a log, indented to stand under a message."""
    return "\n".join(f"  {line}" for line in [line.rstrip() for line in text.splitlines() if line.strip()][-count:])


def last_line(said: bytes) -> str:
    """Of a program's complaint, to stand in a sentence."""
    return printable(last_lines(said.decode(errors="replace"), 1).strip().expandtabs(1))


def as_ours(error: Exception) -> BatchyardError:
    """For work that must go on after any error. Its message is never empty."""
    return error if isinstance(error, BatchyardError) else BatchyardError(repr(error))


@contextmanager
def exiting_under_pyinfra() -> Iterator[None]:
    """pyinfra's command line prints a traceback for any error but SystemExit."""
    try:
        yield
    except BatchyardError as error:
        if not getattr(sys.modules.get("pyinfra"), "is_cli", False):
            raise
        print(error.shown(), file=sys.stderr)
        raise SystemExit(error.exit_status) from None

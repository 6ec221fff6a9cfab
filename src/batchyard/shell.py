"""Commands, and where they run. It also runs on clusters, with Python 3.9 and no libraries."""

from __future__ import annotations

import os
import shlex
import signal
import socket
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache

from batchyard.model.errors import BatchyardError, last_lines

COMMAND_SECONDS = 120

_quoted = lru_cache(1 << 14)(shlex.quote)  # the nodes of a pool get the same words


def line(*words: object) -> str:
    """A shell command in which each word stays one word. All values enter shell through here."""
    return " ".join(map(_quoted, map(str, words)))


@dataclass(frozen=True)
class Reply:
    status: int
    out: bytes
    err: bytes

    @property
    def text(self) -> str:
        return self.out.decode(errors="replace")

    def complaint(self, count: int = 15) -> str:
        """The last lines of its stderr, indented."""
        return last_lines(self.err.decode(errors="replace"), count)


class Shell(ABC):
    """Where commands run."""

    name: str
    host: str  # what the machine calls itself

    @abstractmethod
    def run(self, command: str, stdin: bytes = b"", seconds: float | None = COMMAND_SECONDS) -> Reply: ...

    def script(self, text: str, doing: str, seconds: float = COMMAND_SECONDS) -> str:
        """Run shell that must succeed, and give its output. It travels on stdin, so no process list shows it."""
        reply = self.run("exec sh", f"set -eu\n{{\n{text}\n}} </dev/null\n".encode(), seconds)
        if reply.status:
            raise BatchyardError(f"{self.name} could not {doing}:\n{reply.complaint()}")
        return reply.text


class TooSlowError(BatchyardError):
    pass


class ThisMachine(Shell):
    def __init__(self, most_seconds: float = 86400) -> None:
        self.name = self.host = socket.gethostname()
        self._most = most_seconds

    def run(self, command: str, stdin: bytes = b"", seconds: float | None = COMMAND_SECONDS) -> Reply:
        seconds, pipe = min(seconds or self._most, self._most), subprocess.PIPE
        with subprocess.Popen(
            ["sh", "-c", command], stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        ) as sh:
            try:
                out, err = sh.communicate(stdin, seconds)
            except subprocess.TimeoutExpired:
                os.killpg(sh.pid, signal.SIGKILL)
                raise TooSlowError(f"{self.name} did not finish a command in {seconds:.0f} s") from None
        return Reply(sh.returncode, out, err)

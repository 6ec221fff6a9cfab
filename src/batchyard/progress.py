"""How long work tells the user what it is doing."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    """Plain lines on stderr. Terminals and pyinfra have their own kinds."""

    def __init__(self) -> None:
        self._start, self._counted = time.monotonic(), -8.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def say(self, text: str) -> None:
        """Show something that stays on the screen."""
        print(text, file=sys.stderr, flush=True)

    def step(self, subject: str, text: str, *, last: bool = False) -> None:
        """Show what a node or an image is busy with or, with `last`, how it ended."""
        self.say(f"[{self.elapsed:5.1f}s] {subject}: {text}")

    def count(self, text: str, done: int, total: int, detail: str = "") -> None:
        """Show how far one long piece of work has come. In a pipe, that is a line every ten seconds."""
        if self.elapsed - self._counted >= 10:
            self._counted = self.elapsed
            self.step(text, f"{done:,} of {total:,}" + f", {detail}" * bool(detail))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the terminal to a prompt."""
        yield

    def finish(self) -> None:
        """Leave the terminal to the results."""

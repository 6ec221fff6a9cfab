"""How long work tells the user what it is doing."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    """Plain lines on stderr. Terminals and pyinfra have their own kinds."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def say(self, text: str) -> None:
        """Show something that stays on the screen."""
        print(text, file=sys.stderr, flush=True)

    def step(self, subject: str, text: str, *, last: bool = False) -> None:
        """Show what a node or an image is busy with or, with `last`, how it ended."""
        self.say(f"[{self.elapsed:5.1f}s] {subject}: {text}")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the terminal to a prompt."""
        yield

    def finish(self) -> None:
        """Leave the terminal to the results."""

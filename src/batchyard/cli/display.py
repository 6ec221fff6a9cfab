"""Progress and tables on a terminal, and plain lines in a pipe."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

import typer

from batchyard.progress import Progress

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_ROWS = 16
_COLOURS = {"+": "green", "-": "red", "~": "yellow", "error:": "red", "note:": "yellow", "FAIL": "red", "ok": "green"}


class TerminalProgress(Progress):
    """A line for each node or image at work, redrawn in place. It leaves the screen when the work ends."""

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[str, tuple[str, float, bool]] = {}
        self._bar: tuple[str, int, int, str] | None = None
        self._live: Live | None = None

    def say(self, text: str) -> None:
        with self.paused():
            super().say(text)

    def step(self, subject: str, text: str, *, last: bool = False) -> None:
        self._rows[subject], self._bar = (text, self.elapsed, last), None
        self._draw()

    def count(self, text: str, done: int, total: int, detail: str = "") -> None:
        self._bar = text, done, total, detail
        self._draw()

    def _draw(self) -> None:
        if not self._live:
            from rich.console import Console
            from rich.live import Live

            self._live = Live(
                console=Console(stderr=True), get_renderable=self._table, transient=True, redirect_stdout=False
            )
            self._live.start()

    def _table(self) -> "RenderableType":
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        if self._bar:
            text, done, total, detail = self._bar
            table.add_row(Text(text, "bold"), ProgressBar(total, done, width=20), f"{done:,}/{total:,}", Text(detail))
            return table
        spinner = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"[int(self.elapsed * 4) % 10]
        shown = set(sorted(self._rows, key=lambda subject: self._rows[subject][2])[:_ROWS])
        for subject, (text, since, last) in self._rows.items():
            if subject in shown:
                mark = Text("✗", "red") if text == "failed" else Text("✓", "green") if last else Text(spinner, "cyan")
                table.add_row(mark, Text(subject, "bold"), Text(text), "" if last else f"{self.elapsed - since:.0f} s")
        if len(self._rows) > _ROWS:
            busy = sum(not last for _, _, last in self._rows.values())
            table.add_row("", "...", f"{busy} at work, {len(self._rows) - busy} done")
        return table

    def finish(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.finish()
        yield


@contextmanager
def progress_display() -> Iterator[Progress]:
    progress = TerminalProgress() if sys.stderr.isatty() else Progress()
    try:
        yield progress
    finally:
        progress.finish()


def show(lines: Iterable[str], file: TextIO | None = None) -> None:
    """Colour each line by its first word, on a terminal."""
    for text in lines:
        word = next(iter(text.split()), "")
        typer.secho(text, file, fg=_COLOURS.get(word[:1] if text.startswith(" " * 6) and word[:1] in "+-" else word))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [[str("-" if cell is None else cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

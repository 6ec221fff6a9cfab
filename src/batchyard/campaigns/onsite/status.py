"""How far a run has come."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Status:
    output: str
    # It has "stopped" if it is unfinished and has no steward, as after a restart of the submit node.
    state: Literal["running", "merging", "done", "failed", "cancelled", "stopped"] = "running"
    total: int = 0  # outputs: one for each file and analysis
    done: int = 0
    failed: int = 0
    retries: int = 0
    queued: int = 0  # jobs
    running: int = 0
    merges: int = 0
    merges_done: int = 0
    seconds_left: int | None = None
    avoided: list[str] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)  # the first ones; the record has all
    merged: list[str] = field(default_factory=list)
    unmerged: bool = False  # for lack of some outputs
    is_cancelled: bool = False
    waits_for_room: bool = False
    setback: str = ""  # why the latest file is tried again
    note: str = ""
    error: str = ""

    @property
    def is_over(self) -> bool:
        return self.state not in ("running", "merging")

    @property
    def is_under_way(self) -> bool:
        """The scheduler has taken jobs, or will once it has room."""
        return bool(self.queued or self.running or self.waits_for_room)


class Pace:
    """Estimates the time left from the bytes done since the first job began."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._began = total, 0, 0.0

    def begin(self, now: float) -> None:
        self._began = self._began or now

    def add(self, size: int) -> None:
        self._done += size

    def seconds_left(self, now: float) -> int | None:
        return round((now - self._began) * (self._total - self._done) / self._done) if self._done else None

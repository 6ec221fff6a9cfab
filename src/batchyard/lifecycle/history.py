"""Instance-hours and availability, from the event log."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from batchyard.lifecycle.events import Event
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.layout import pool_of


@dataclass(frozen=True)
class Usage:
    """Times are seconds, and None where no failure has shown them."""

    site: str
    pool: str | None  # None is the whole site
    instance_hours: float
    failures: int
    mttf: float | None
    time_to_detect: float | None
    time_to_repair: float | None
    availability: float | None


@dataclass(frozen=True)
class History:
    usage: list[Usage]
    events: list[Event]
    notes: list[str]


@dataclass
class _Life:
    """One node's, through all its machines."""

    powered: float = 0
    working: float = 0
    failures: int = 0
    detections: list[float] = field(default_factory=list)
    repairs: list[float] = field(default_factory=list)
    _on_since: float | None = None
    _well_since: float | None = None
    _noticed: float | None = None

    def _power_off(self, at: float) -> None:
        if self._on_since is not None:
            self.powered, self._on_since = self.powered + max(at - self._on_since, 0), None

    def _leave_service(self, at: float) -> None:
        if self._well_since is not None:
            self.working, self._well_since = self.working + max(at - self._well_since, 0), None

    def _fail(self, at: float, last_seen: float | None) -> None:
        if self._well_since is not None:
            if last_seen is not None:
                last_seen = min(max(last_seen, self._well_since), at)
                self.detections.append(at - last_seen)
            self._leave_service(at if last_seen is None else last_seen)
            self.failures, self._noticed = self.failures + 1, at

    def _end_outage(self, at: float) -> None:
        if self._noticed is not None:
            self.repairs.append(at - self._noticed)
            self._noticed = None

    def take(self, event: Event) -> None:
        at = event["at"]
        match event["event"]:
            case "made" | "started":
                self._fail(at, None)  # if it was in service, its machine was found off or gone
                self._power_off(at)
                self._on_since = at
            case "ready":
                self._end_outage(at)
                self._on_since = at if self._on_since is None else self._on_since
                self._well_since = at if self._well_since is None else self._well_since
            case "failed":
                self._fail(at, event.get("last_seen"))
                if event.get("machine") != "running":
                    self._power_off(event.get("last_seen") or at)
            case "destroyed" | "suspended" | "stopped":
                self._power_off(at)
                self._leave_service(at)
                if not event.get("to_replace"):
                    self._end_outage(at)

    def close(self, now: float, *, running: bool) -> None:
        if not running:
            self._fail(now, None)
        self._power_off(now)
        self._leave_service(now)
        self._end_outage(now)


def _usage(site: str, pool: str | None, lives: Sequence[_Life]) -> Usage:
    hours, working = sum(life.powered for life in lives) / 3600, sum(life.working for life in lives)
    if not (failures := sum(life.failures for life in lives)):
        return Usage(site, pool, hours, 0, None, None, None, 1.0 if working else None)
    mttf, repair = working / failures, fmean(seconds for life in lives for seconds in life.repairs)
    detect = fmean([seconds for life in lives for seconds in life.detections] or [0])
    return Usage(site, pool, hours, failures, mttf, detect, repair, mttf / ((mttf + detect + repair) or 1))


def summarise(events: Iterable[Event], now: float, running: Collection[str]) -> tuple[list[Usage], int]:
    """A row for each pool and each site, and the number of failures whose onset nobody saw."""
    lives: defaultdict[tuple[str, str], _Life] = defaultdict(_Life)
    for event in events:
        lives[event["site"], event["node"]].take(event)
        now = max(now, event["at"])
    groups: defaultdict[tuple[str, str | None], list[_Life]] = defaultdict(list)
    for (site, node), life in lives.items():
        life.close(now, running=node in running)
        groups[site, pool_of(node)].append(life)
        groups[site, None].append(life)
    order = sorted(groups, key=lambda key: (key[0], key[1] is None, key[1] or ""))
    unseen = sum(life.failures - len(life.detections) for life in lives.values())
    return [_usage(site, pool, groups[site, pool]) for site, pool in order], unseen


def history(live: LiveCluster) -> History:
    live.look()
    head = live.link(live.head)
    events, damaged = live.journal.read(head)
    usage, unseen = summarise(events, time.time(), set(live.running))
    notes = [f"{damaged} of the event log's lines cannot be read, and are left out."] if damaged else []
    if unseen:
        notes.append(
            f"No watch saw {unseen} of the failures begin. Those count from when they were noticed, "
            "and add nothing to the time to detect."
        )
    return History(usage, events, notes)

"""What the benchmarks find, and what follows from it. Plain data."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from pydantic import BaseModel, Field

from batchyard.model.errors import InputError
from batchyard.probing.store import Finding, Kind

_NEARLY = 0.9  # of the best throughput


class Score(Finding):
    """DB12 for each core, with all of them busy. Its own figure counts CPU time; a job also waits for its turns."""

    model: str
    python: str
    scores: list[float]
    wall_scores: list[float]
    host: str = ""
    is_host: bool = False

    @property
    def per_core(self) -> float:
        return fmean(self.scores)

    @property
    def by_the_clock(self) -> float:
        return fmean(self.wall_scores)


@dataclass(frozen=True)
class Group:
    site: str
    model: str
    python: str
    nodes: int
    cores: int
    per_core: float
    least: float
    most: float
    by_the_clock: float
    total: float


@dataclass(frozen=True)
class Overhead:
    host: str
    per_core: float
    guests: float
    overhead: float  # the share of the host's speed that a guest does not get


def by_site_and_model(scores: Iterable[Score]) -> list[Group]:
    groups: defaultdict[tuple[str, str, str], list[Score]] = defaultdict(list)
    for score in (score for score in scores if not score.is_host):
        groups[score.site, score.model, score.python].append(score)
    found = []
    for key, own in sorted(groups.items()):
        cores, walls = ([x for s in own for x in getattr(s, name)] for name in ("scores", "wall_scores"))
        found.append(Group(*key, len(own), len(cores), fmean(cores), min(cores), max(cores), fmean(walls), sum(walls)))
    return found


def overheads(scores: Iterable[Score]) -> list[Overhead]:
    """By the clock, since a guest's own count of CPU time may hide what was stolen from it."""
    guests: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)
    for score in (scores := list(scores)):
        guests[score.site, score.host, score.python] += [] if score.is_host else score.wall_scores
    return [
        Overhead(host.host, host.by_the_clock, fmean(own), 1 - fmean(own) / host.by_the_clock)
        for host in scores
        if host.is_host and (own := guests[host.site, host.host, host.python])
    ]


def predicted(seconds: float, measured: Score, other: Score) -> float:
    """How long a job that keeps its cores busy takes on the other."""
    if measured.python != other.python:
        raise InputError(
            f"{measured.node} and {other.node} were scored by different builds of Python, which DB12 depends on; "
            f"run: batchyard bench cpu {measured.node},{other.node}"
        )
    return seconds * (measured.by_the_clock / other.by_the_clock)


class Step(BaseModel):
    nodes: int
    bytes: int
    seconds: float  # of the longest transfer

    @property
    def throughput(self) -> float:
        return self.bytes / self.seconds


class Scaling(BaseModel):
    url: str
    steps: list[Step]
    failed_at: int | None = None  # so many readers
    at: float = Field(default_factory=time.time)

    @property
    def best(self) -> float:
        return max(step.throughput for step in self.steps)

    @property
    def stops_at(self) -> int | None:
        """The fewest nodes that get nearly the best throughput. None if it was still growing at the last step."""
        first = next(step for step in self.steps if step.throughput >= _NEARLY * self.best)
        return None if first is self.steps[-1] else first.nodes

    def to_json(self) -> dict[str, object]:
        steps = [step.model_dump() | {"throughput": step.throughput} for step in self.steps]
        return {"url": self.url, "at": self.at, "steps": steps, "stops_at": self.stops_at, "failed_at": self.failed_at}

    @property
    def verdict(self) -> str:
        if self.failed_at:
            return f"A read failed with {self.failed_at} nodes; until then the best was {self.best / 1e6:,.0f} MB/s."
        if len(self.steps) == 1:
            return "One step cannot show how it scales."
        if self.stops_at is None:
            return f"It still scales at {self.steps[-1].nodes} nodes, with {self.best / 1e6:,.0f} MB/s."
        nodes = f"{self.stops_at} node{'s' * (self.stops_at > 1)}"
        return f"It stops scaling at {nodes}; the best was {self.best / 1e6:,.0f} MB/s."


SCORES = Kind("cpu", Score, lambda rows: list({(row.site, row.node, row.is_host): row for row in rows}.values()))
SCALINGS = Kind("storage", Scaling, lambda rows: list({row.url: row for row in rows}.values()))

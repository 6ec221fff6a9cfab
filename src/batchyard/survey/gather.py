"""Gathers all that the report shows, from clusters and from sites where we have a login."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from statistics import median
from typing import Any

from batchyard.lifecycle import facts
from batchyard.lifecycle.history import Usage, history
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.status import NodeStatus, status
from batchyard.model.errors import BatchyardError
from batchyard.model.layout import in_natural_order
from batchyard.probing.store import READINGS, Reading
from batchyard.survey.account import Account
from batchyard.survey.compare import Flat, flat, outliers
from batchyard.survey.scores import SCALINGS, SCORES, Scaling, Score, by_site_and_model, overheads

FORMAT = 1
HEALTH = ("well", "drained", "down", "off", "unknown")
_WRONG_CLOCK = 1.0  # seconds
_ODD_SCORE = 0.2  # off the median of its model at its site


@dataclass(frozen=True)
class Row:
    cluster: str
    site: str
    pool: str
    name: str
    health: str
    machine: str | None = None
    batch: str | None = None
    reason: str = ""
    reading: Reading | None = None
    score: Score | None = None

    @cached_property
    def properties(self) -> Flat:
        return flat(self.reading.results) if self.reading else {}

    @property
    def fields(self) -> dict[str, Any]:
        own = {
            key: getattr(self, key)
            for key in ("name", "cluster", "site", "pool", "health", "machine", "batch", "reason")
        }
        at = self.reading and time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.reading.at))
        db12 = self.score and round(self.score.per_core, 2)
        return own | {"db12": db12, "identity": self.reading and self.reading.identity, "probed": at}


@dataclass(frozen=True)
class Outlier:
    cluster: str
    site: str
    node: str
    property: str
    text: str


@dataclass
class Fleet:
    rows: list[Row] = field(default_factory=list)
    usage: list[tuple[str, Usage]] = field(default_factory=list)  # with its cluster
    hosts: list[Score] = field(default_factory=list)
    storage: list[tuple[str, Scaling]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_whole: bool = True
    made: float = field(default_factory=time.time)

    def lacks(self, what: str, error: BatchyardError) -> None:
        self.notes.append(f"{what} could not be read, so this report lacks it: {error}")
        self.is_whole = False

    @property
    def scores(self) -> list[Score]:
        return [*(row.score for row in self.rows if row.score), *self.hosts]

    def health(self, *keys: str) -> list[dict[str, Any]]:
        groups: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for row in self.rows:
            groups[tuple(getattr(row, key) for key in keys)][row.health] += 1
        return [
            dict(zip(keys, key, strict=True)) | {"nodes": counts.total()} | {word: counts[word] for word in HEALTH}
            for key, counts in sorted(groups.items())
        ]

    @cached_property
    def outliers(self) -> list[Outlier]:
        clusters: defaultdict[str, dict[str, Row]] = defaultdict(dict)
        for row in self.rows:
            clusters[f"{row.cluster}@{row.site}"][row.name] = row
        found = [
            Outlier(rows[node].cluster, rows[node].site, node, name, text)
            for rows in clusters.values()
            for node, name, text in (*_odd_readings(rows), *_odd_scores(rows))
        ]
        return sorted(found, key=lambda each: (each.site, each.cluster, len(each.node), each.node))

    def to_json(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            "made": self.made,
            "nodes": [row.fields | {"probes": row.reading.by_probe if row.reading else {}} for row in self.rows],
            "health": {"sites": self.health("site"), "pools": self.health("site", "cluster", "pool")},
            "outliers": list(map(asdict, self.outliers)),
            "cpu": list(map(asdict, by_site_and_model(self.scores))),
            "overheads": list(map(asdict, overheads(self.scores))),
            "storage": [{"cluster": cluster, **each.to_json()} for cluster, each in self.storage],
            "usage": [{"cluster": cluster, **asdict(each)} for cluster, each in self.usage],
            "notes": self.notes,
        }


def _odd_readings(rows: Mapping[str, Row]) -> Iterable[tuple[str, str, str]]:
    readings = [row.reading for row in rows.values() if row.reading]
    yield from ((each.node, each.property, each.text) for each in outliers(readings))
    for each in readings:
        yield from ((each.node, name, f"the probe {name} failed: {why}") for name, why in each.failures.items())
        if isinstance(offset := each.results.get("clock", {}).get("offset"), float) and abs(offset) > _WRONG_CLOCK:
            yield each.node, "clock.offset", f"its clock is {abs(offset):.1f} s {'ahead' if offset > 0 else 'behind'}"


def _odd_scores(rows: Mapping[str, Row]) -> Iterable[tuple[str, str, str]]:
    groups: defaultdict[tuple[str, str], list[Score]] = defaultdict(list)
    for score in (row.score for row in rows.values() if row.score):
        groups[score.model, score.python].append(score)
    for scores in (scores for scores in groups.values() if len(scores) > 2):
        usual = median(score.by_the_clock for score in scores)
        for score in (score for score in scores if abs(score.by_the_clock / usual - 1) > _ODD_SCORE):
            yield (
                score.node,
                "db12",
                f"db12 is {score.by_the_clock:.1f} by the clock, where its model usually has {usual:.1f}",
            )


def _health(node: NodeStatus, *, is_member: bool) -> str:
    if "unknown" in (node.machine, node.batch):
        return "unknown"
    if node.machine != "running":
        return "down" if is_member else "off"
    return {"draining": "drained", "down": "down"}.get(node.batch or "", "well")


def add_cluster(fleet: Fleet, live: LiveCluster) -> None:
    """A running node that has never been probed is asked now. What cannot be read is left out, with a note."""
    nodes, problems = status(live)
    fleet.notes += [f"{live.name}: {problem}" for problem in problems]
    readings, scores, members = dict[str, Reading](), dict[str, Score](), set(live.members)
    try:
        readings = facts.known(live)
        store, past = facts.store(live), history(live)
        scores = facts.current(live, stored := store.read(SCORES))
        fleet.hosts += [score for score in stored if score.is_host]
        fleet.storage += [(live.name, each) for each in store.read(SCALINGS)]
        fleet.usage += [(live.name, each) for each in past.usage]
        fleet.notes += [f"{live.name}: {note}" for note in past.notes]
    except BatchyardError as error:
        fleet.lacks(f"What is stored of {live.name}", error)
    for node in nodes:
        state = _health(node, is_member=node.name in members), node.machine, node.batch, node.reason
        found = readings.get(node.name), scores.get(node.name)
        fleet.rows.append(Row(live.name, node.site, node.pool, node.name, *state, *found))


def add_login(fleet: Fleet, account: Account) -> None:
    """The machines that last had each name there. Their health is not known."""
    if not (readings := {each.node: each for each in account.store.read(READINGS)}):
        raise BatchyardError(f"nothing is known of it yet; run: batchyard probe --login {account.name}")
    for node in in_natural_order(readings):
        fleet.rows.append(Row("", account.name, readings[node].pool, node, "unknown", reading=readings[node]))

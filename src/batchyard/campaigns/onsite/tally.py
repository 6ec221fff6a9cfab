"""Decides which steps are tried again, when and where, and which nodes are avoided. It does no I/O."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from batchyard.campaigns.onsite.folder import Row

Kind = Literal["program", "input", "lost", "node", "transfer"]

# A step has failed for good once its failures cost this much.
_BUDGET = 8
_COSTS: dict[Kind, int] = {"program": 4, "input": 4, "lost": 2, "node": 1, "transfer": 1}
_STRIKES = 3
_HOPELESS = 10
AVOID_SECONDS = 600


@dataclass
class Trouble:
    cost: int = 0
    tries: int = 0
    nodes: set[str] = field(default_factory=set)
    last: Row = field(default_factory=dict)


class Tally:
    """Each step is in one place: fresh, resting, with a job, in doubt, done or failed."""

    def __init__(self, steps: Iterable[int], analysis_of: Callable[[int], int], untried: Collection[int] = ()) -> None:
        """An `untried` analysis has never made an output, and is given up if it fails on the first files."""
        self._analysis_of, self._untried = analysis_of, set(untried)
        self._fresh = deque(steps)
        self._resting: dict[int, float] = {}  # until then
        self._doubts: defaultdict[str, list[int]] = defaultdict(list)  # by job: is it the file, or the node?
        self._troubles: defaultdict[int, Trouble] = defaultdict(Trouble)
        self._strikes: defaultdict[tuple[str, int], dict[int, float]] = defaultdict(dict)
        self._proven: set[tuple[str, int]] = set()
        self._working: set[int] = set()
        self._finals: Counter[int] = Counter()
        self._shelved: list[int] = []  # of hopeless analyses
        self._made, self._made_at_strike = 0, dict[str, int]()
        self.failed: dict[int, Trouble] = {}
        self.retries = 0

    @property
    def hopeless(self) -> set[int]:
        return {analysis for analysis in self._untried if self._finals[analysis] >= _HOPELESS}

    @property
    def has_work(self) -> bool:
        return bool(self._fresh or self._resting)

    def avoided(self, usable: Collection[str], now: float) -> frozenset[str]:
        """If all nodes fail, the fault is not theirs."""
        found = frozenset(
            node
            for (node, _), strikes in self._strikes.items()
            if len(strikes) >= _STRIKES and now - max(strikes.values()) < AVOID_SECONDS
        )
        return found if set(usable) - found else frozenset()

    def made(self, job: str, node: str, step: int) -> None:
        analysis = self._analysis_of(step)
        self._made += 1
        self._proven.add((node, analysis))
        self._working.add(analysis)
        self._strikes.pop((node, analysis), None)
        self._resting.pop(step, None)  # a new steward may have found it in two jobs
        if analysis in self._untried:
            self._untried.remove(analysis)
            self._fresh += self._shelved
            self._shelved = []
        for doubt in [each for each in self._doubts.get(job, ()) if self._analysis_of(each) == analysis]:
            self._doubts[job].remove(doubt)
            self._give_up(doubt)

    def fail(self, job: str, node: str, step: int, event: Row, now: float) -> None:
        kind, trouble, analysis = event["kind"], self._troubles[step], self._analysis_of(step)
        # A node that has never done what others do says little about a file.
        is_suspect = analysis in self._working and (node, analysis) not in self._proven
        is_telling = kind == "lost" or not is_suspect or trouble.tries >= _STRIKES - 1
        trouble.cost += _COSTS[kind] if is_telling else 1
        trouble.tries += 1
        trouble.nodes |= {node} - {""}
        trouble.last = {**event, "node": node}
        # While a server is down, transfers fail on every node.
        if node and (kind != "transfer" or self._made_at_strike.get(node) != self._made):
            self._strikes[node, analysis][step] = now
        self._made_at_strike[node] = self._made
        if trouble.cost >= _BUDGET:
            self._give_up(step)
        elif kind == "program":
            self._doubts[job].append(step)
        else:
            self._resting[step] = now + 2**trouble.tries

    def ended(self, job: str, untouched: Iterable[int], usable: Collection[str], now: float) -> None:
        for step in sorted(untouched, reverse=True):
            if step in self._troubles:
                self._resting[step] = now
            else:
                self._fresh.appendleft(step)
        for step in self._doubts.pop(job, ()):
            if set(usable) - self._troubles[step].nodes:
                self._resting[step] = now
            else:
                self._give_up(step)

    def _give_up(self, step: int) -> None:
        self.failed[step] = trouble = self._troubles[step]
        analysis = self._analysis_of(step)
        self._finals[analysis] += 1
        for node in trouble.nodes:
            self._strikes[node, analysis].pop(step, None)

    def anywhere(self, steps: Iterable[int]) -> None:
        """No other node takes these, so they may go back to where they failed."""
        for step in self._troubles.keys() & set(steps):
            self._troubles[step].nodes.clear()
        self._strikes.clear()

    def due(self, usable: Collection[str], now: float) -> Iterator[tuple[frozenset[str], deque[int]]]:
        """Steps to run, with the nodes that they shun. The caller takes from the left; what it leaves stays."""
        avoided, groups = self.avoided(usable, now), defaultdict[frozenset[str], deque[int]](deque)
        if hopeless := self.hopeless:
            self._shelved += (step for step in (*self._resting, *self._fresh) if self._analysis_of(step) in hopeless)
            self._fresh = deque(step for step in self._fresh if self._analysis_of(step) not in hopeless)
            self._resting = {s: at for s, at in self._resting.items() if self._analysis_of(s) not in hopeless}
        for step in sorted(step for step, until in self._resting.items() if until <= now):
            shunned = avoided | self._troubles[step].nodes
            groups[shunned if set(usable) - shunned else avoided].append(step)
        for shunned, steps in groups.items():
            offered = list(steps)
            yield shunned, steps
            for step in set(offered).difference(steps):
                del self._resting[step]
                self.retries += 1
        if self._fresh:
            yield avoided, self._fresh

"""Tells a host's load from its counters: whose it is, and for how long it has been too high. Plain data."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from batchyard.leases.scene import Limit, Load, limits_of, total
from batchyard.model.sites.policies import Policy
from batchyard.providers.libvirt.load import Counters, Totals, Usage

_STEADY = 3  # readings in a row, for a load to count towards the owner's peak
_NONE = Counters(0, 0, 0)


@dataclass(frozen=True)
class Sample:
    at: float
    totals: Totals
    guests: Mapping[str, Usage]


def _between(before: Counters, after: Counters, seconds: float) -> Load:
    """A counter that has fallen has begun anew."""
    cpu, network = (new - old * (old <= new) for old, new in ((before.cpu, after.cpu), (before.network, after.network)))
    return Load(cpu / seconds, after.memory or before.memory, network / seconds)


class Readings:
    def __init__(self, policies: Sequence[Policy], calm: float) -> None:
        self._policies, self._calm = policies, calm
        self._recent: deque[Load] = deque(maxlen=_STEADY)
        self._steady: deque[tuple[float, Load]] = deque()
        self._began: float | None = None  # the last reading's window
        self.last: Sample | None = None
        self.limits: tuple[Limit, ...] = ()
        self.owner, self.peak = Load(), Load()
        self.guests: dict[str, Load] = {}
        self.since: dict[Limit, float] = {}  # of each violation

    @property
    def is_warm(self) -> bool:
        return len(self._recent) == _STEADY

    @property
    def arriving(self) -> set[str]:
        """Their load is ours, but they cannot be acted on here. The last reading may show an aborted migration."""
        return {node for node, usage in self.last.guests.items() if usage.is_arriving} if self.last else set()

    def interrupt(self) -> None:
        """A reading has failed. The violations go on, as far as is known."""
        self._recent.clear()
        self.last, self.guests = None, {}

    def add(self, sample: Sample) -> None:
        before, self.last = self.last, sample
        self.limits = limits_of(self._policies, sample.totals.cores, sample.totals.memory)
        if before:
            self._share_out(before, sample)
            self._follow_peak(sample.at)
            # It may have begun late in the window before, whose mean stayed below the limit.
            load, onset = total([self.owner, *self.guests.values()]), self._began or before.at
            violated = [limit for limit in self.limits if self.guests and load.of(limit.gauge) > limit.value]
            self.since = {limit: self.since.get(limit, onset) for limit in violated}
        self._began = before.at if before else None

    def _share_out(self, before: Sample, after: Sample) -> None:
        seconds = after.at - before.at
        whole = _between(before.totals.counters, after.totals.counters, seconds)
        guests = {}
        for node, usage in after.guests.items():
            load = _between(before.guests[node].counters if node in before.guests else _NONE, usage.counters, seconds)
            guests[node] = load._replace(memory=load.memory or self.guests.get(node, Load(0, usage.tags.memory)).memory)
        # Traffic between guests never reaches the host's card, and their memory may be shared or swapped out.
        claimed = total(guests.values())
        shares = [min(used / ours, 1) if ours else 1 for used, ours in zip(whole, claimed, strict=True)]
        self.guests = {node: Load(*(a * b for a, b in zip(load, shares, strict=True))) for node, load in guests.items()}
        owner = Load(*(max(used - ours, 0) for used, ours in zip(whole, claimed, strict=True)))
        # What a guest used just before it left is in the host's counters only.
        has_left = self._recent and before.guests.keys() - after.guests.keys()
        self.owner = Load(*map(min, owner, self.owner)) if has_left else owner

    def _follow_peak(self, now: float) -> None:
        self._recent.append(self.owner)
        if self.is_warm:
            self._steady.append((now, Load(*map(min, *self._recent))))
            while self._steady[0][0] < now - self._calm:
                self._steady.popleft()
            self.peak = Load(*map(max, zip(*(load for _, load in self._steady), strict=True)))

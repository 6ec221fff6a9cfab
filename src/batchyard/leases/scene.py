"""The lent hosts of one site at one moment. Plain data, from which all is decided."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Literal, NamedTuple

from batchyard.model.sites.policies import GAUGES, Gauge, Policy, shown
from batchyard.providers.placement import Room
from batchyard.providers.protocol import Shape

_STOP_SECONDS = 2
_FREED_A_SECOND = 4e9  # bytes of a killed guest's memory
_PATIENCE = 1 / 6  # of a limit's time, for which a violation may pass by itself


class Load(NamedTuple):
    cpu: float = 0  # cores
    memory: float = 0  # bytes
    network: float = 0  # bytes a second, in and out together

    def of(self, gauge: Gauge) -> float:
        return self[GAUGES.index(gauge)]


IDLE = Load()


def total(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))


def claim_of(shape: Shape, load: Load = IDLE) -> Load:
    """What a guest may come to use."""
    return Load(max(shape.cpus, load.cpu), max(shape.memory, load.memory), load.network)


class Limit(NamedTuple):
    gauge: Gauge
    value: float
    within: float


def limits_of(policies: Iterable[Policy], cores: int, memory: int) -> tuple[Limit, ...]:
    whole = Load(cores, memory)
    return tuple(
        Limit(gauge, amount.value * (whole.of(gauge) if amount.is_share else 1), policy.within)
        for policy in policies
        for gauge, amount in policy.amounts.items()
    )


def ceiling_of(limits: Sequence[Limit], margin: float) -> Load:
    """Up to which a host takes guests."""
    lowest = (min((limit.value for limit in limits if limit.gauge == gauge), default=inf) for gauge in GAUGES)
    return Load(*(value * (1 - margin) for value in lowest))


@dataclass(frozen=True)
class Guest:
    shape: Shape
    lease: int
    load: Load
    written: int = 0  # bytes of its disk that a migration copies
    image: str = ""
    pinned: str = ""  # why it cannot migrate

    @cached_property
    def claim(self) -> Load:
        return claim_of(self.shape, self.load)


@dataclass(frozen=True)
class Stake:
    """What it costs to take a lease's nodes away, in seconds of a core times the weight of its priority."""

    cores: int
    priority: int = 0
    is_busy: bool = True
    work: float = 0  # seconds of a core that its running jobs have had
    sleepless: str = ""  # why it is never suspended

    @cached_property
    def suspension_cost(self) -> float:
        """As if it lasted ten minutes. An idle lease might have got jobs."""
        return (self.priority + 1) * self.cores * (600 if self.is_busy else 150)

    @cached_property
    def stop_cost(self) -> float:
        return 1.25 * self.suspension_cost + (self.priority + 1) * self.work


@dataclass(frozen=True)
class Host:
    room: Room  # by the site's limits of overcommit, with these guests in it
    limits: tuple[Limit, ...] = ()
    owner: Load = IDLE
    guests: tuple[Guest, ...] = ()
    peak: Load = IDLE  # of the owner, lately
    lasted: Mapping[Limit, float] = field(default_factory=dict)  # the seconds of each violation so far
    closed: str = ""  # why it takes no guest
    lacking: Mapping[str, int] = field(default_factory=dict)  # the bytes of each image that it would have to get
    is_read: bool = True
    backlog: float = 0  # seconds for which earlier actions keep its wire or disk busy

    @property
    def name(self) -> str:
        return self.room.host

    @property
    def why_closed(self) -> str:
        return self.closed or ("is evacuated" if self.room.closed else "")

    @property
    def owner_at_most(self) -> Load:
        return Load(*map(max, self.owner, self.peak))

    @cached_property
    def load(self) -> Load:
        return total([self.owner, *(guest.load for guest in self.guests)])

    @cached_property
    def violated(self) -> list[Limit]:
        """An owner may do as it likes on a host with no guests."""
        return [limit for limit in self.limits if self.guests and self.load.of(limit.gauge) > limit.value]

    @property
    def state(self) -> str:
        if not self.is_read:
            return "unread"
        if any(self.load.of(limit.gauge) > limit.value for limit in self.limits):
            return "violated" if self.guests else "busy"
        return "closed" if self.why_closed else "open"

    @property
    def is_due(self) -> bool:
        return any(self.lasted.get(limit, 0) >= limit.within * _PATIENCE for limit in self.violated)

    def time_left(self, limit: Limit) -> float:
        """Until its guests must be stopped, to be gone in time."""
        reserve = _STOP_SECONDS + limit.within / 20 + (self.load.memory - self.owner.memory) / _FREED_A_SECOND
        return limit.within - self.lasted.get(limit, 0) - reserve

    def spare(self, margin: float) -> Load:
        """With the owner at its peak, and each guest at its full size."""
        taken = total([self.owner_at_most, *(guest.claim for guest in self.guests)])
        return Load(*(most - used for most, used in zip(ceiling_of(self.limits, margin), taken, strict=True)))

    def violation(self, limit: Limit) -> str:
        amounts = self.load.of(limit.gauge), self.owner.of(limit.gauge), limit.value
        load, owner, most = (shown(limit.gauge, amount) for amount in amounts)
        return f"{limit.gauge} on {self.name} is at {load} (the owner's: {owner}), and its limit is {most}"


@dataclass(frozen=True)
class Scene:
    hosts: Mapping[str, Host]
    stakes: Mapping[int, Stake]
    migration_rate: float  # bytes a second, of each host
    suspension_rate: float
    margin: float = 0
    placement: Literal["spread", "pack"] = "spread"
    is_making_way: bool = False  # guests that are on their way out are no longer on their hosts' lists

    @cached_property
    def violated(self) -> list[Host]:
        return [host for host in self.hosts.values() if host.violated]

"""Decides how violations end. It starts with every offender stopped, and improves on that while time allows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from random import Random

from batchyard.leases.draft import SETUP_SECONDS, Draft
from batchyard.leases.scene import Guest, Host, Scene

_MOST_SECONDS = 2
_GOALS_TRIED = 8  # for one guest in one round
_LEASES_A_ROUND = 10
_ROUNDS_IN_VAIN = 150, 25  # after which the search ends: so many, and so many more for each host that loses a lease


@dataclass(frozen=True)
class Step:
    lease: int
    source: str  # a host whose violation it ends
    why: str = ""  # nothing gentler will do
    seconds: float = 0
    goal: str = ""
    rate: float | None = None  # that a limit on the network leaves for it


@dataclass(frozen=True)
class Plan:
    moves: dict[str, Step] = field(default_factory=dict)  # by node
    suspend: dict[int, Step] = field(default_factory=dict)  # by lease
    stop: dict[int, Step] = field(default_factory=dict)
    cost: float = 0


def search_seconds(sources: Sequence[Host]) -> float:
    """A twentieth of the tightest limit, and less of one whose time has run out."""
    times = [limit.within / (20 if host.time_left(limit) > 0 else 50) for host in sources for limit in host.violated]
    return min([_MOST_SECONDS, *times])


def relieve(scene: Scene, sources: Sequence[Host], clock: Callable[[], float] = lambda: 0) -> Plan:
    """End the violations on these hosts. With no clock, the same scene always gives the same plan."""
    end = clock() + (seconds := search_seconds(sources))
    _Search(draft := Draft(scene, sources, seconds), sources, lambda: clock() >= end).run()
    return plan_of(draft)


class _Search:
    """Each round stops the leases of a host or two again, and brings them back in another order."""

    def __init__(self, draft: Draft, sources: Sequence[Host], is_over: Callable[[], bool]) -> None:
        self._draft, self._sources, self._is_over = draft, sources, is_over
        self._random = Random(0)

    def run(self) -> None:
        draft, stakes = self._draft, self._draft.scene.stakes
        for lease in sorted(draft.fates, key=lambda lease: -stakes[lease].stop_cost / len(draft.exposed[lease])):
            if self._is_over():
                return
            self._revive(lease, 0)
        in_vain = 0
        while losing := [host for host in self._sources if any(draft.cost(guest.lease) for guest in host.guests)]:
            for host in losing:
                if self._is_over() or in_vain > _ROUNDS_IN_VAIN[0] + _ROUNDS_IN_VAIN[1] * len(losing):
                    return
                in_vain = 0 if self._try_again(host) else in_vain + 1

    def _try_again(self, host: Host) -> bool:
        draft, random = self._draft, self._random
        hosts = [host, *random.choices(self._sources, k=random.choice((0, 1, 1, 2)))]
        leases = list(dict.fromkeys(guest.lease for each in hosts for guest in each.guests))
        leases = random.sample(leases, min(len(leases), _LEASES_A_ROUND))
        before = {lease: draft.fates[lease] for lease in leases}
        goals = [(guest, draft.goals.get(guest.shape.node)) for lease in leases for guest in draft.exposed[lease]]
        cost = sum(map(draft.cost, leases))
        for lease in leases:
            draft.stop(lease)
        self._revive_all(leases)
        if (gain := cost - sum(map(draft.cost, leases))) < 0:
            draft.fates.update(before)
            for guest, goal in goals:
                draft.send(guest, goal)
        return gain > 0

    def _revive_all(self, leases: list[int]) -> None:
        draft, random = self._draft, self._random
        gauge, power, noise = random.randrange(2), random.choice((0, 1)), random.choice((0.2, 0.6, 2))

        def worth(lease: int) -> float:
            size = sum(guest.claim[gauge] for guest in draft.exposed[lease])
            return float(draft.scene.stakes[lease].stop_cost / size**power * random.lognormvariate(0, noise))

        restless, sleepy = random.choice((0, 0.2, 0.6)), []
        for lease in sorted(leases, key=worth, reverse=True):
            # Asleep for now, it leaves the wire and the room to one that cannot sleep.
            if random.random() < restless and self._suspend(lease):
                sleepy.append(lease)
            else:
                self._revive(lease, restless)
        for lease in sleepy:
            if not self._keep(lease, 0):
                self._suspend(lease)

    def _revive(self, lease: int, restless: float) -> None:
        if not (self._keep(lease, restless) or (restless and self._keep(lease, 0))):
            self._suspend(lease)

    def _settle(self, lease: int) -> bool:
        if not (is_sound := self._draft.is_sound(lease)):
            self._draft.stop(lease)
        return is_sound

    def _suspend(self, lease: int) -> bool:
        if self._draft.scene.stakes[lease].sleepless:
            return False
        self._draft.fates[lease] = "suspend"
        return self._settle(lease)

    def _keep(self, lease: int, restless: float) -> bool:
        """A guest moves if its host is too full or, with the chance `restless`, to leave its place to another."""
        draft = self._draft
        draft.fates[lease] = "keep"
        for guest in self._random.sample(draft.exposed[lease], len(draft.exposed[lease])):
            if self._random.random() < restless or not draft.is_relieved(draft.source_of[guest.shape.node]):
                self._move(guest)
        return self._settle(lease)

    def _move(self, guest: Guest) -> None:
        draft, source = self._draft, self._draft.source_of[guest.shape.node]
        if SETUP_SECONDS + draft.seconds_out(source, guest) > draft.allowed_seconds(source):
            return
        for goal in islice(draft.places_for(guest, self._random.getrandbits(16)), _GOALS_TRIED):
            draft.send(guest, goal)
            if draft.arrive_in_time(goal):
                return
            draft.send(guest, None)


def _why_not_moved(draft: Draft, lease: int) -> str:
    for guest in draft.exposed[lease]:
        if guest.pinned:
            return f"{guest.shape.node} cannot migrate, as {guest.pinned}"
        if not any(draft.places_for(guest)):
            return f"no other host has room for {guest.shape.node}"
    return "a migration would not end in time"


def plan_of(draft: Draft) -> Plan:
    plan = Plan(cost=sum(map(draft.cost, draft.fates)))
    for lease, fate in draft.fates.items():
        sources = draft.sources_of(lease)
        if fate == "suspend":
            seconds = max(map(draft.save_seconds, sources))
            plan.suspend[lease] = Step(lease, sources[0].name, _why_not_moved(draft, lease), seconds)
        elif fate == "stop":
            sleepless = draft.scene.stakes[lease].sleepless or "a suspension would not end in time"
            plan.stop[lease] = Step(lease, sources[0].name, f"{_why_not_moved(draft, lease)}, and {sleepless}")
        for guest in draft.exposed[lease]:
            if goal := draft.goals.get(node := guest.shape.node):
                share = (guest.load.memory + guest.written) / (draft.sending_seconds(guest) or 1)
                rate = share if draft.is_throttled(guest) else None
                plan.moves[node] = Step(lease, draft.source_of[node].name, "", draft.move_seconds(guest), goal, rate)
    return plan

"""A plan in the making: what becomes of each offending lease, and whether that ends each violation in time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import Literal

from batchyard.leases.scene import Guest, Host, Load, Scene, ceiling_of
from batchyard.model.sites.policies import GAUGES

Fate = Literal["keep", "suspend", "stop"]
SETUP_SECONDS = 2  # of a migration or a suspension, before its first byte
CAUTION = 1.25  # an action is chosen only if it could take this much longer
MOVE_COST = 5  # for each core, in the units of a stake


class Draft:
    """It begins with every offender stopped. To stop one more never spoils a sound draft."""

    def __init__(self, scene: Scene, sources: Sequence[Host], search_seconds: float = 0) -> None:
        self.scene = scene
        self.exposed: defaultdict[int, list[Guest]] = defaultdict(list)  # each lease's guests on the sources
        self.source_of = {guest.shape.node: host for host in sources for guest in host.guests}
        for guest in (guest for host in sources for guest in host.guests):
            self.exposed[guest.lease].append(guest)
        self.fates: dict[int, Fate] = dict.fromkeys(self.exposed, "stop")
        self.goals: dict[str, str] = {}
        self._due = {
            host.name: [
                (GAUGES.index(limit.gauge), limit.value, host.time_left(limit) - search_seconds)
                for limit in host.violated
            ]
            for host in sources
        }
        open_hosts = [host for host in scene.hosts.values() if not (host.violated or host.why_closed)]
        self._spare = {host.name: host.spare(scene.margin) for host in open_hosts}
        self._left = dict(self._spare)
        self._arrivals: dict[str, list[Guest]] = {name: [] for name in self._spare}
        # A migration's own traffic must not break a limit.
        self._wire = {
            host.name: ceiling_of(host.limits, scene.margin).network - host.load.network for host in sources
        } | {name: spare.network for name, spare in self._spare.items()}

    def sources_of(self, lease: int) -> list[Host]:
        return list({(host := self.source_of[guest.shape.node]).name: host for guest in self.exposed[lease]}.values())

    def cost(self, lease: int) -> float:
        stake, fate = self.scene.stakes[lease], self.fates[lease]
        if fate == "keep":
            return MOVE_COST * sum(guest.shape.cpus for guest in self.exposed[lease] if guest.shape.node in self.goals)
        return stake.stop_cost if fate == "stop" else stake.suspension_cost

    # Changes

    def stop(self, lease: int) -> None:
        self.fates[lease] = "stop"
        for guest in self.exposed[lease]:
            self.send(guest, None)

    def send(self, guest: Guest, goal: str | None) -> None:
        if former := self.goals.pop(guest.shape.node, None):
            self._arrivals[former] = [other for other in self._arrivals[former] if other is not guest]
        if goal:
            self.goals[guest.shape.node] = goal
            self._arrivals[goal].append(guest)
        for name in filter(None, (former, goal)):
            claims = zip(self._spare[name], *(each.claim for each in self._arrivals[name]), strict=True)
            self._left[name] = Load(*(spare - sum(taken) for spare, *taken in claims))

    # Room

    def places_for(self, guest: Guest, turn: int = 0) -> Iterator[str]:
        """The hosts that have room for it, in an order that `turn` rotates."""
        if guest.pinned:
            return
        cpu, memory, network = guest.claim
        names = [
            name for name, left in self._left.items() if left[0] >= cpu and left[1] >= memory and left[2] >= network
        ]
        turn %= len(names) or 1
        for name in (*names[turn:], *names[:turn]):
            room = (host := self.scene.hosts[name]).room.copy()
            for other in self._arrivals[name]:
                room.give(other.shape)
            # Nothing slows the copy of an image down.
            if not (room.lack(guest.shape) or (guest.image in host.lacking and self._wire[name] < inf)):
                yield name

    # Time

    def _seconds_on_wire(self, host: Host, guests: Sequence[Guest], wire: float) -> float:
        rate = min(self.scene.migration_rate, wire)
        return host.backlog + sum(guest.load.memory + guest.written for guest in guests) / rate if rate > 0 else inf

    def seconds_out(self, source: Host, *more: Guest) -> float:
        """Its migrations share its wire, and end together."""
        leaving = [guest for guest in source.guests if guest.shape.node in self.goals]
        return self._seconds_on_wire(source, [*leaving, *more], self._wire[source.name])

    def sending_seconds(self, guest: Guest) -> float:
        goal = self.scene.hosts[self.goals[guest.shape.node]]
        seconds_in = self._seconds_on_wire(goal, self._arrivals[goal.name], self._left[goal.name].network)
        return max(self.seconds_out(self.source_of[guest.shape.node]), seconds_in)

    def move_seconds(self, guest: Guest) -> float:
        goal = self.scene.hosts[self.goals[guest.shape.node]]
        images = sum(goal.lacking.get(image, 0) for image in {each.image for each in self._arrivals[goal.name]})
        return SETUP_SECONDS + images / self.scene.migration_rate + self.sending_seconds(guest)

    def is_throttled(self, guest: Guest) -> bool:
        return min(self._wire[self.source_of[guest.shape.node].name], self._wire[self.goals[guest.shape.node]]) < inf

    def save_seconds(self, source: Host) -> float:
        sleepers = [guest.load.memory for guest in source.guests if self.fates[guest.lease] == "suspend"]
        return SETUP_SECONDS + source.backlog + sum(sleepers) / self.scene.suspension_rate if sleepers else 0

    def allowed_seconds(self, source: Host) -> float:
        """For its slow actions: the least time of the violations that the stops alone do not end."""
        spared = [guest.load for guest in source.guests if self.fates[guest.lease] != "stop"]
        times = [
            left
            for gauge, value, left in self._due[source.name]
            if spared and source.owner[gauge] + sum(load[gauge] for load in spared) > value
        ]
        return min(times, default=inf) / CAUTION

    # Soundness

    def staying(self, source: Host) -> list[Guest]:
        return [g for g in source.guests if self.fates[g.lease] == "keep" and g.shape.node not in self.goals]

    def is_relieved(self, source: Host) -> bool:
        staying = self.staying(source)
        return not staying or all(
            source.owner[gauge] + sum(guest.load[gauge] for guest in staying) <= value
            for gauge, value, _ in self._due[source.name]
        )

    def is_in_time(self, source: Host) -> bool:
        times = [self.move_seconds(guest) for guest in source.guests if guest.shape.node in self.goals]
        longest = max([self.save_seconds(source), *times])
        return not longest or (longest < inf and longest <= self.allowed_seconds(source))

    def arrive_in_time(self, goal: str) -> bool:
        sources = {(host := self.source_of[guest.shape.node]).name: host for guest in self._arrivals[goal]}
        return all(map(self.is_in_time, sources.values()))

    def is_sound(self, lease: int) -> bool:
        return all(self.is_relieved(host) and self.is_in_time(host) for host in self.sources_of(lease))

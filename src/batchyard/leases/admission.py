"""Serves the queue of leases: by priority, each that fits as a whole. Plain data in, plain data out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf

from batchyard.leases.scene import Host, Load, Scene, ceiling_of, claim_of
from batchyard.model.errors import listed
from batchyard.model.sites.policies import GAUGES, shown
from batchyard.providers.placement import Room, copies, place
from batchyard.providers.protocol import NoRoomError, Shape


@dataclass(frozen=True)
class Want:
    """So many new nodes, or else those that sleep on these hosts."""

    lease: int
    pool: str
    like: Shape
    count: int = 0
    homes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Admission:
    hosts: dict[int, dict[str, str]] = field(default_factory=dict)  # of the nodes of each lease that may run
    waiting: dict[int, str] = field(default_factory=dict)  # and why


def narrowed(room: Room, spare: Load) -> Room:
    return replace(room, cpus=min(room.cpus, spare.cpu), memory=min(room.memory, spare.memory))


def _closed(host: Host, spare: Load) -> str:
    return host.why_closed or ("has no network to spare" if spare.network <= 0 else "")


class _Queue:
    def __init__(self, scene: Scene, slots: Mapping[str, Sequence[str]]) -> None:
        self._scene, self._slots = scene, {pool: list(free) for pool, free in slots.items()}
        spares = {name: host.spare(scene.margin) for name, host in scene.hosts.items()}
        self._closed = {name: why for name, host in scene.hosts.items() if (why := _closed(host, spares[name]))}
        self._rooms = copies([narrowed(host.room, spares[name]) for name, host in scene.hosts.items()])
        self._refused: dict[tuple[str, int], str] = {}  # room only shrinks

    def _fit(self, shapes: Sequence[Shape]) -> dict[str, str] | str:
        rooms, open_hosts = copies(self._rooms), self._scene.hosts.keys() - self._closed.keys()
        allowed = {shape.node: open_hosts & {shape.host} if shape.host else open_hosts for shape in shapes}
        with suppress(NoRoomError):
            chosen = place(shapes, rooms, self._scene.placement, allowed)
            self._rooms = rooms
            return chosen
        homes = {shape.host for shape in shapes}
        lacks = [self._lack(room, shapes) for room in self._rooms if room.host in homes or "" in homes]
        gone = [f"{name} is no longer lent" for name in homes.difference(self._scene.hosts, [""])]
        return listed([*gone, *sorted(filter(None, lacks), key=lambda text: "room for" not in text)], 4, "; ")

    def _lack(self, room: Room, shapes: Sequence[Shape]) -> str:
        if why := self._closed.get(room.host):
            return f"{room.host} {why}"
        room, own = room.copy(), [shape for shape in shapes if shape.host in ("", room.host)]
        for fitting, shape in enumerate(own):
            if lack := room.lack(shape):
                if fitting:
                    return f"{room.host} has room for {fitting}, and then {lack}"
                return f"{room.host} {self._by_policy(room, shape) or lack}"
            room.give(shape)
        return ""

    def _by_policy(self, room: Room, shape: Shape) -> str:
        """Where that is what leaves too little."""
        host, margin = self._scene.hosts[room.host], self._scene.margin
        ceiling, spare = ceiling_of(host.limits, margin), host.spare(margin)
        for gauge, needed in zip(GAUGES, claim_of(shape), strict=True):
            amounts = ceiling.of(gauge), max(spare.of(gauge), 0), host.owner_at_most.of(gauge), needed
            most, left, owner, node = (shown(gauge, amount) if amount < inf else "" for amount in amounts)
            if ceiling.of(gauge) < needed:
                return f"never has a node's {node}, as its policy allows {most}"
            if spare.of(gauge) < needed:
                return f"can spare {left} of a node's {node} (its owner has lately used {owner})"
        return ""

    def start(self, want: Want) -> dict[str, str] | str:
        free = self._slots[want.pool]
        if len(free) < want.count:
            return f"pool {want.pool} has {len(free)} of its slots free"
        if why := self._refused.get((want.pool, want.count)):
            return why
        found = self._fit([replace(want.like, node=node) for node in free[: want.count]])
        if isinstance(found, str):
            return self._refused.setdefault((want.pool, want.count), f"there is no room: {found}")
        del free[: want.count]
        return found

    def resume(self, want: Want) -> dict[str, str] | str:
        """It can go nowhere else, so while it waits, leases that come after it do not get its room."""
        shapes = [replace(want.like, node=node, host=host, disk=0, group="") for node, host in want.homes.items()]
        if not isinstance(found := self._fit(shapes), str):
            return found
        for room in self._rooms:
            for shape in (shape for shape in shapes if shape.host == room.host):
                room.give(shape)
        return f"there is no room to resume: {found}"


def admit(scene: Scene, wants: Sequence[Want], slots: Mapping[str, Sequence[str]]) -> Admission:
    """`wants` are in the queue's order, and `slots` are the free ones of each pool."""
    admission, queue = Admission(), _Queue(scene, slots)
    halt = "admission has stopped while guests make way" if scene.is_making_way else ""
    if violated := [host.name for host in scene.violated]:
        halt = f"admission has stopped for a violation on {listed(violated, 4)}"
    for want in wants:
        found = halt or (queue.start(want) if want.count else queue.resume(want))
        if isinstance(found, str):
            admission.waiting[want.lease] = found
        else:
            admission.hosts[want.lease] = found
    return admission

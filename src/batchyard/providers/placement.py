"""Chooses a hypervisor for each machine. Plain data in, plain data out."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from batchyard.model.errors import listed
from batchyard.model.schema import shown_size
from batchyard.providers.protocol import NoRoomError, Shape


@dataclass
class Room:
    """What a host may still promise, within its limits of overcommit."""

    host: str
    cpus: float
    memory: float
    disk: list[float]  # one number, in a list that hosts with the same storage share
    groups: set[str] = field(default_factory=set)
    gpus: list[str] = field(default_factory=list)  # the PCI addresses of those that no domain has
    closed: bool = False  # it takes only the nodes that name it
    lent: bool = False  # and so does this one

    def lack(self, shape: Shape) -> str:
        """Why the machine does not fit. Empty if it does."""
        if shape.group in self.groups:
            return f'has a node of "{shape.group}", which must stay apart'
        if shape.gpus > len(self.gpus):
            return f"has {len(self.gpus)} GPUs left"
        if shape.memory > self.memory:
            return f"has {shown_size(max(int(self.memory), 0))} of memory left"
        if shape.cpus > max(self.cpus, 0):
            return f"has {max(int(self.cpus), 0)} cores left"
        if disk_of(shape) > max(self.disk[0], 0):
            return f"has {shown_size(max(int(self.disk[0]), 0))} of disk left"
        return ""

    def copy(self) -> "Room":
        return replace(self, disk=list(self.disk), groups=set(self.groups), gpus=list(self.gpus))

    def give(self, shape: Shape) -> None:
        self.cpus -= shape.cpus
        self.memory -= shape.memory
        del self.gpus[: shape.gpus]
        self.disk[0] -= disk_of(shape)
        self.groups.update(filter(None, [shape.group]))


def copies(rooms: Iterable[Room]) -> list[Room]:
    """Those that share their storage still do."""
    stores: dict[int, list[float]] = {}
    return [replace(room.copy(), disk=stores.setdefault(id(room.disk), list(room.disk))) for room in rooms]


def disk_of(shape: Shape) -> int:
    return shape.disk + sum(shape.volumes.values())


def place(
    shapes: Iterable[Shape],
    rooms: Sequence[Room],
    policy: Literal["spread", "pack"],
    allowed: Mapping[str, Collection[str]],
) -> dict[str, str]:
    """A host for each, taken out of the rooms. Those with the least choice go first, then the largest.

    `spread` takes the host with the most free memory, and `pack` that with the least. Hosts with a free GPU are spared.
    """
    chosen, sign = {}, -1 if policy == "spread" else 1
    for shape in sorted(shapes, key=lambda s: (s.node not in allowed, -s.gpus, not s.group, -s.memory, -s.cpus)):
        named = allowed.get(shape.node)
        choices = [room for room in rooms if (not (room.closed or room.lent) if named is None else room.host in named)]
        if not (fitting := [room for room in choices if not room.lack(shape)]):
            size = f"{shape.cpus} core{'s' * (shape.cpus > 1)}, {shown_size(shape.memory)} of memory"
            causes = [f"{room.host} {room.lack(shape)}" for room in choices]
            causes += [f"{room.host} is evacuated" for room in rooms if room.closed and room not in choices]
            if not choices and (lent := [room.host for room in rooms if room.lent and named is None]):
                causes.append(f'only leased nodes go on {listed(lent, 4)}, as they have "policies"')
            lacks = listed(causes, 4) or "no other hypervisor answers"
            raise NoRoomError(
                f"there is no room for {shape.node} ({size}, {shown_size(disk_of(shape))} of disk): {lacks}"
            )
        (room := min(fitting, key=lambda room: (bool(room.gpus), sign * room.memory))).give(shape)
        chosen[shape.node] = room.host
    return chosen

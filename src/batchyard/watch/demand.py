"""Packs queued jobs onto the workers that there are, and names the new ones that the rest would need."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from batchyard.batch.protocol import Demand
from batchyard.watch.world import PoolFacts


@dataclass(eq=False)
class Room:
    node: str
    pool: PoolFacts
    cores: int
    memory: int
    free_memory: int
    is_empty: bool = True
    busy_gpus: int = 0

    @classmethod
    def new(cls, node: str, pool: PoolFacts) -> "Room":
        return cls(node, pool, pool.cores, pool.memory, pool.memory)

    def takes(self, demand: Demand) -> bool:
        return (
            demand.cores <= self.cores
            and demand.memory <= (self.free_memory if demand.holds_memory else self.memory)
            and demand.gpus <= self.pool.gpus - self.busy_gpus
            and (self.pool.queues is None or not demand.queues or not demand.queues.isdisjoint(self.pool.queues))
            and (self.is_empty or not demand.exclusive)
            and demand.flags.isdisjoint(self.pool.lacking)
            and any(needed - {self.node} <= self.pool.features for needed in demand.features)
        )

    def give(self, demand: Demand) -> None:
        self.cores, self.is_empty = 0 if demand.exclusive else self.cores - demand.cores, False
        self.busy_gpus += demand.gpus
        self.free_memory -= demand.memory if demand.holds_memory else 0


def _new_rooms(demand: Demand, pools: Sequence[PoolFacts], free: Mapping[str, Collection[str]]) -> Iterator[Room]:
    named = {word for needed in demand.features for word in needed}
    for pool in pools:
        slots = free[pool.name]
        for node in slots if Room.new("", pool).takes(demand) else sorted(named.intersection(slots)):
            if (room := Room.new(node, pool)).takes(demand):
                yield room


def workers_for(
    demands: Iterable[Demand],
    rooms: Iterable[Room],
    pools: Iterable[PoolFacts],
    free_slots: Mapping[str, Sequence[str]],
) -> list[str]:
    """First fit, in the order of the queue, on the first site's smallest pool that will do. GPUs are spared.

    A job gets all its nodes or none.
    """
    pools = sorted(pools, key=lambda pool: (bool(pool.gpus), pool.rank, pool.cores, pool.memory))
    free = {pool.name: dict.fromkeys(free_slots[pool.name]) for pool in pools}
    open_rooms, started = dict.fromkeys(room for room in rooms if room.cores > 0), []
    for demand, count in Counter(demands).items():
        for _ in range(count):
            chosen = list(islice((room for room in open_rooms if room.takes(demand)), demand.nodes))
            new = list(islice(_new_rooms(demand, pools, free), demand.nodes - len(chosen)))
            if len(chosen) + len(new) < demand.nodes:
                break
            for room in new:
                del free[room.pool.name][room.node]
                started.append(room.node)
            for room in (*chosen, *new):
                room.give(demand)
                open_rooms[room] = None
                if room.cores <= 0:
                    del open_rooms[room]
    return started

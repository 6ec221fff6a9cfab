"""What one cycle knows, and what it remembers for the next. Plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from batchyard.batch.protocol import Job, Worker
from batchyard.lifecycle.vitals import Vitals
from batchyard.providers.protocol import MachineState
from batchyard.recipes.watch import Settings


@dataclass(frozen=True)
class PoolFacts:
    name: str
    least: int
    most: int
    cores: int
    memory: int
    features: frozenset[str]
    settings: Settings
    grows: bool  # an elastic pool of workers that keep no data
    rank: int = 0  # of its site. The head's is filled first.
    gpus: int = 0
    queues: frozenset[str] | None = None  # that it serves. With none, all.
    lacking: frozenset[str] = frozenset()  # of the features that probes give, in lower case


@dataclass(frozen=True)
class NodeFacts:
    name: str
    pool: str
    machine: MachineState
    worker: Worker | None  # as the scheduler lists it
    is_worker: bool = True
    precious: bool = False  # the head, or a node with volumes
    drained: bool = False  # by `batchyard drain`
    leaving: bool = False
    standby: bool = False
    proven: bool = True
    made: float = 0
    cores: int = 1
    memory: int = 0
    vitals: Vitals | None = None  # asked only of a node that looks wrong

    @property
    def held_back(self) -> bool:
        return self.drained or bool(self.worker and self.worker.held_back)

    @property
    def looks_wrong(self) -> bool:
        """One that lacks a file system keeps jobs away by itself, and a new machine would lack it too."""
        if self.machine != "running" or not self.is_worker:
            return self.machine in ("stopped", "absent")
        worker = self.worker
        return not (self.proven and worker and not worker.silent and (worker.state != "down" or worker.is_unfit))


@dataclass(frozen=True)
class World:
    now: float
    pools: Mapping[str, PoolFacts]
    nodes: Sequence[NodeFacts]
    jobs: Sequence[Job]
    dead_share: float
    stale: str = ""
    untidy: bool = False  # a server still lists a node that is gone
    lacking_standby: Sequence[str] = ()
    features: frozenset[str] = frozenset()  # that probes give
    project: str = ""  # its digest


class Trouble(BaseModel):
    since: float | None = None  # None while the node is well
    well_since: float = 0
    last_seen: float | None = None
    jobs: tuple[str, ...] = ()  # that were there when it began
    declared: bool = False
    mended: bool = False
    rebuilds: int = 0
    next_try: float = 0
    given_up: bool = False


class Setback(BaseModel):
    """A pool could not grow, or renew a worker."""

    failures: int = 0
    next_try: float = 0


class Memory(BaseModel):
    format: Literal[1] = 1
    at: float = 0
    idle: dict[str, float] = {}
    troubles: dict[str, Trouble] = {}
    setbacks: dict[str, Setback] = {}
    features: dict[str, frozenset[str]] = {}  # that each pool's last workers had earned
    project: str = ""  # under which they had

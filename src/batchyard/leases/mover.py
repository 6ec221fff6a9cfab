"""Runs migrations side by side under one hold of the cluster's lock, and tells when one must be given up."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf

from batchyard.leases.draft import CAUTION
from batchyard.leases.fleets import fleet_at
from batchyard.leases.lookout import TICK_SECONDS, Lookout
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import BatchyardError, as_ours
from batchyard.tasks import Event, Semaphore, Task

TURNING_SECONDS = 4  # to abort a migration, and to decide again


@dataclass
class Trip:
    node: str
    source: str
    goal: str
    rate: float | None
    is_wanted: bool = True
    began: float | None = None  # once it had the lock
    is_sending: bool = False
    failure: str = ""
    over: Event = field(default_factory=Event)


class Mover:
    """Its view of the site is its own: a look in between would take a running migration for one cut short."""

    def __init__(self, watching: LiveCluster, lookout: Lookout) -> None:
        self._watching, self._lookout = watching, lookout
        self._site, self._hosts = lookout.fleet.site.name, lookout.fleet.hosts.all
        self._gate, self._users, self._held = Semaphore(), 0, ExitStack()

    def _open(self) -> None:
        with ExitStack() as stack:
            live = stack.enter_context(LiveCluster(self._watching.blueprint.cluster, self._watching.progress))
            fleet = fleet_at(live, self._site)
            fleet.hosts.silent.update(self._lookout.fleet.hosts.silent)
            stack.enter_context(live.locked("move leased nodes"))
            stack.callback(fleet.tidy)
            self._live, self._fleet, self._held = live, fleet, stack.pop_all()

    @contextmanager
    def _holding(self) -> Iterator[None]:
        with self._gate:
            if not self._users:
                self._open()
            self._users += 1
        try:
            yield
        finally:
            with self._gate:
                self._users -= 1
                if not self._users:
                    self._held.close()

    def _run(self, trip: Trip) -> None:
        def may_send() -> bool:
            trip.is_sending = trip.is_wanted
            return trip.is_sending

        with self._gate:
            machine = self._live.observation.machines.get(trip.node)
            if not (trip.is_wanted and machine and (machine.state, machine.host) == ("running", trip.source)):
                raise BatchyardError(f"it no longer runs on {trip.source}")
            self._live.lock.check()
            trip.began, migration = time.monotonic(), self._fleet.begin_move(trip.node, trip.goal)
        migration.run(trip.rate, may_send)
        self._live.journal.note("migrated", trip.node, source=trip.source, host=trip.goal)

    def travel(self, trip: Trip) -> None:
        """The trip is over before all is tidy again."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._holding())
                self._run(trip)
            except Exception as error:
                trip.failure = str(as_ours(error))
            trip.over.set()

    def follow(self, trip: Trip, planned: float, patience: float) -> str:
        """Until it is over, or must be given up: then gives the reason. `patience` is what a suspension would take."""
        lookout, began = self._lookout, time.monotonic()
        may_sleep, progress = patience < lookout.time_left([trip.source]), Task(partial(self._seconds_to_go, trip))
        to_go = inf
        while not trip.over.wait(TICK_SECONDS):
            if progress.wait(0):
                to_go, progress = progress.result(), Task(partial(self._seconds_to_go, trip))
            left = lookout.time_left([trip.source])
            if lookout.as_it_is(trip.goal).is_due:
                return f"{trip.goal} got busy too"
            if left <= 0 or (may_sleep and left <= patience and to_go * CAUTION > left):
                return "its migration ran late" if trip.began else "another run held the cluster's lock"
            if time.monotonic() - began > 4 * planned + 60:
                return "its migration did not end"
            may_sleep = may_sleep and left > patience - TURNING_SECONDS
        return ""

    def _seconds_to_go(self, trip: Trip) -> float:
        """At the pace of the next second."""
        with suppress(BatchyardError):
            if (
                trip.is_sending
                and (before := self._hosts[trip.source].transfer(trip.node)[1])
                and not trip.over.wait(1)
            ):
                left = self._hosts[trip.source].transfer(trip.node)[1]
                return left / (before - left) if left < before else inf
        return inf

    def abort(self, trip: Trip) -> None:
        """libvirt may not have begun it yet."""
        while trip.is_sending and not trip.over.is_set():
            with suppress(BatchyardError):
                self._hosts[trip.source].abort(trip.node)
            trip.over.wait(TICK_SECONDS)

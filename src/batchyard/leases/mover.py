"""Migrations that run side by side under one hold of the cluster's lock."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from batchyard.leases.fleets import fleet_at
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import BatchyardError
from batchyard.tasks import Event, Semaphore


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

    def __init__(self, watching: LiveCluster, site: str) -> None:
        self._watching, self._site = watching, site
        self._gate, self._users, self._held = Semaphore(), 0, ExitStack()

    def _open(self) -> None:
        with ExitStack() as stack:
            live = stack.enter_context(LiveCluster(self._watching.blueprint.cluster, self._watching.progress))
            fleet = fleet_at(live, self._site)
            fleet.hosts.silent.update(fleet_at(self._watching, self._site).hosts.silent)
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
                trip.failure = str(error)
            trip.over.set()

"""Shows guests out of their hosts, as a plan says. Whatever runs late gives way to something faster."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from typing import Literal

from batchyard.batch.protocol import jobs_on
from batchyard.leases.book import Book, Rate, Shelf
from batchyard.leases.draft import CAUTION, SETUP_SECONDS
from batchyard.leases.lookout import TICK_SECONDS, Errand, Lookout
from batchyard.leases.mover import TURNING_SECONDS, Mover, Trip
from batchyard.leases.relief import Plan, Step
from batchyard.leases.scene import Scene
from batchyard.lifecycle.drain import stop_admission, write_off
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.errors import BatchyardError, as_ours
from batchyard.tasks import Task, each

MAKE_WAY = "make way for its host's owner"
_TELLING_SECONDS = 0.5  # that a stop waits for the scheduler's drain


@dataclass(frozen=True)
class Deed:
    action: str
    lease: int | None
    nodes: list[str]
    why: str = ""
    seconds: float = 0
    outcome: Outcome | None = None


class Usher:
    def __init__(self, live: LiveCluster, lookout: Lookout, shelf: Shelf, tell: Callable[[Deed], None]) -> None:
        self._live, self._lookout, self._shelf, self._tell = live, lookout, shelf, tell
        self._hosts, self._mover = lookout.fleet.hosts.all, Mover(live, lookout)
        self._trips: dict[str, Trip] = {}
        self._tasks: list[Task[None]] = []

    @property
    def is_idle(self) -> bool:
        self._tasks = [task for task in self._tasks if not task.wait(0)]
        return not self._tasks

    def _begin(self, action: str, nodes: Collection[str], work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                outcome = Outcome(failures=dict.fromkeys(nodes, as_ours(error)))
                self._tell(Deed(action, None, list(nodes), outcome=outcome))

        self._tasks.append(Task(guarded))

    def carry_out(self, plan: Plan, scene: Scene) -> None:
        """Begin it all. From now on, the lookout's scenes leave those guests out."""
        errands, now = self._lookout.errands, time.monotonic()
        places = {guest.shape.node: (guest, host.name) for host in scene.hosts.values() for guest in host.guests}
        places |= {node: (errand.guest, errand.source) for node, errand in errands.items()}
        steps = [*plan.moves.values(), *plan.suspend.values(), *plan.stop.values()]
        causes = {name: (host := scene.hosts[name]).violation(host.violated[0]) for name in {s.source for s in steps}}
        for cause in causes.values():
            self._tell(Deed("violation", None, [], cause))
        for node, step in plan.moves.items():
            errands[node] = errand = Errand("migrate", *places[node], step.goal, now + step.seconds)
            patience = 0 if scene.stakes[step.lease].sleepless else self._sleep_seconds(scene, step.source)
            self._begin("migrate", [node], partial(self._move, errand, step, causes[step.source], patience))
        for number, step in (plan.suspend | plan.stop).items():
            action: Literal["stop", "suspend"] = "stop" if number in plan.stop else "suspend"
            nodes = [node for node, (guest, _) in places.items() if guest.lease == number]
            errands |= (own := {node: Errand(action, *places[node], ends=now + step.seconds) for node in nodes})
            told = replace(step, why=f"{causes[step.source]}; {step.why}")
            self._begin(action, nodes, partial(self._put_away, own, told, action))
        self._begin("close", [], partial(self._edit, partial(self._close, causes)))

    def _edit(self, change: Callable[[Book], None]) -> None:
        self._shelf.edit(self._live.link(self._live.head), change)

    def _close(self, hosts: Collection[str], book: Book) -> None:
        site = self._lookout.fleet.site
        for host in hosts:
            book.notes(site.name).close(host, site.leases.calm, time.time())

    def _learn(self, action: Literal["migrate", "suspend"], planned: float, taken: float) -> None:
        """Half of the way only, since one action says little."""
        rate = Rate(value=self._lookout.rate(action) * min(max(sqrt(planned / taken), 0.5), 2), at=time.time())
        site = self._lookout.fleet.site.name
        self._begin("learn", [], partial(self._edit, lambda book: book.notes(site).rates.update({action: rate})))

    @contextmanager
    def _running(self, errands: Mapping[str, Errand]) -> Iterator[None]:
        try:
            yield
        finally:
            for host in {
                name for errand in errands.values() if errand.is_over for name in (errand.source, errand.goal)
            }:
                if host:
                    self._lookout.meters[host].await_next()
            for node, errand in errands.items():
                if self._lookout.errands.get(node) is errand:
                    del self._lookout.errands[node]

    # Migration

    def _sleep_seconds(self, scene: Scene, source: str) -> float:
        memory = sum(guest.load.memory for guest in scene.hosts[source].guests)
        return CAUTION * (SETUP_SECONDS + memory / scene.suspension_rate) + TURNING_SECONDS

    def _move(self, errand: Errand, step: Step, cause: str, patience: float) -> None:
        node, began = errand.guest.shape.node, time.monotonic()
        self._trips[node] = trip = Trip(node, errand.source, errand.goal, step.rate)
        self._begin("migrate", [node], partial(self._mover.travel, trip))
        with self._running({node: errand}):
            if why := self._mover.follow(trip, step.seconds, patience):
                trip.is_wanted = False
                self._begin("abort", [node], partial(self._mover.abort, trip))
                while trip.is_sending and self._lookout.time_left([trip.source]) > 0 and not trip.over.wait(0.05):
                    pass
            errand.is_over = trip.over.is_set() and not trip.failure
            now = time.monotonic()
            if errand.is_over:
                self._tell(Deed("migrate", step.lease, [node], f"{cause}; it now runs on {trip.goal}", now - began))
            else:
                self._lookout.pinned[node] = why = why or f"its migration failed: {trip.failure}"
                self._tell(Deed("abort", step.lease, [node], why, now - began))
            if trip.began and trip.is_sending and not step.rate and (errand.is_over or now - trip.began > step.seconds):
                self._learn("migrate", step.seconds, now - trip.began)

    # Suspending and stopping

    def _put_away(self, errands: Mapping[str, Errand], step: Step, action: str) -> None:
        began, nodes, saving = time.monotonic(), list(errands), None
        with self._running(errands):
            if action == "suspend":
                saving = Task(partial(self._save, errands, step))
                if not (failure := self._await_save(saving, errands)):
                    self._learn("suspend", step.seconds, seconds := time.monotonic() - began)
                    self._tell(Deed("suspend", step.lease, nodes, step.why, seconds))
                    return
                step = replace(step, why=f"{step.why}, and {failure}")
            outcome = self._cut_power(errands)
            seconds = time.monotonic() - began
            if saving:
                saving.wait()  # or it might pause a job that has started again elsewhere
            with outcome.catching(self._live.head):
                self._edit(partial(_note_stop, step, nodes))
                write_off(self._live, [node for node in nodes if node not in outcome.failures], MAKE_WAY, outcome)
            self._tell(Deed("stop", step.lease, nodes, step.why, seconds, outcome))

    def _save(self, errands: Mapping[str, Errand], step: Step) -> None:
        """The book comes first, so that whoever finds these machines off knows why."""
        live = self._live
        stop_admission(live, errands, MAKE_WAY)
        jobs = tuple(job.id for job in jobs_on(errands, live.scheduler().jobs()))

        def note(book: Book) -> None:
            if not (lease := book.find(step.lease)) or lease.state != "running" or set(lease.nodes) != set(errands):
                raise BatchyardError("not all of its nodes were found running")
            lease.become("suspended", step.why)
            lease.paused = jobs

        def save(node: str) -> None:
            self._hosts[errands[node].source].save(node)
            errands[node].is_over = True
            live.journal.note("suspended", node)

        self._edit(note)
        live.scheduler().pause(jobs)
        each(errands, save)

    def _await_save(self, saving: Task[None], errands: Mapping[str, Errand]) -> str:
        """Gives why it failed."""
        while not saving.wait(TICK_SECONDS):
            if self._lookout.time_left({errand.source for errand in errands.values()}) <= 0:
                return "its suspension ran late"
        try:
            saving.result()
        except BatchyardError as error:
            return f"its suspension failed: {error}"
        return ""

    def _cut_power(self, errands: Mapping[str, Errand]) -> Outcome:
        outcome = Outcome()

        def cut(node: str) -> None:
            errand, trip = errands[node], self._trips.pop(node, None)
            errand.action = "stop"
            if trip:
                trip.is_wanted = False
            with outcome.catching(node):
                for host in dict.fromkeys([errand.source, *([trip.goal] if trip and trip.is_sending else ())]):
                    self._hosts[host].cut_power(node)
                self._live.journal.note("stopped", node)
            errand.is_over = True

        Task(partial(stop_admission, self._live, errands, MAKE_WAY)).wait(_TELLING_SECONDS)
        each(errands, cut)
        return outcome


def _note_stop(step: Step, nodes: Collection[str], book: Book) -> None:
    if (lease := book.find(step.lease)) and not set(lease.nodes).isdisjoint(nodes):
        lease.become("stopped", step.why)

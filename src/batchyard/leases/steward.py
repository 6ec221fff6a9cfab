"""The leases' part in a cycle of `watch`: it clears up, resumes and starts leases, and says why others wait."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from batchyard.leases.admission import Admission
from batchyard.leases.book import Book, Lease
from batchyard.leases.clearing import Chores, chores, clear, reasons
from batchyard.leases.guard import Guard
from batchyard.leases.usher import Deed
from batchyard.leases.wants import admission, shape_in, why_admitted
from batchyard.lifecycle import machines
from batchyard.lifecycle.carry import carry_out
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.tasks import each


class Steward:
    def __init__(self, live: LiveCluster, guard: Guard) -> None:
        self._live, self._guard, self._shelf, self._head = live, guard, guard.shelf, live.link(live.head)

    def _chores(self) -> Chores:
        busy = {node for lookout in self._guard.lookouts.values() for node in lookout.errands}
        return chores(self._live, self._shelf.read(self._head), busy)

    def _admission(self) -> Admission:
        scenes = {site: lookout.scene() for site, lookout in self._guard.lookouts.items()}
        return admission(self._live, self._shelf.last, scenes)

    def serve(self) -> Iterator[Deed]:
        """The lock is taken only for work, and then all is looked at again."""
        self._guard.await_readings()
        if self._chores() or self._admission().hosts:
            with self._live.changing("serve the leases"):
                yield from self._clear()
                self._guard.take_stock()
                yield from self._admit(self._admission())
                yield from self._clear()
            self._guard.take_stock()
        waiting = self._admission().waiting
        if any(lease.why != waiting.get(lease.id, "") for lease in self._shelf.last.leases):
            self._shelf.edit(self._head, partial(_note_reasons, waiting))

    def _clear(self) -> Iterator[Deed]:
        self._live.look()
        if found := self._chores():
            why = "; ".join(f"lease {number}: {cause}" for number, cause in reasons(found, self._shelf.last).items())
            outcome = clear(self._live, self._shelf, found)
            gone = [node for node in (*found.doomed, *found.leaving) if self._live.state(node) == "absent"]
            yield Deed("clear", None, gone, why, outcome=outcome)

    def _admit(self, admitted: Admission) -> Iterator[Deed]:
        """Pool by pool, so that one that fails spoils no other. Resuming is quicker, and goes first."""
        slots, batches = self._live.blueprint.slots, dict[tuple[bool, str], list[Lease]]()
        for lease in self._shelf.last.queue:
            if lease.id in admitted.hosts:
                batches.setdefault((lease.state == "suspended", lease.pool), []).append(lease)
        places = [place for hosts in admitted.hosts.values() for place in hosts.items()]
        shapes = [replace(shape_in(slots[node].pool), node=node, host=host) for node, host in places]
        with ExitStack() as stack:
            for site, lookout in self._guard.lookouts.items():
                stack.enter_context(lookout.expecting(each for each in shapes if slots[each.node].site.name == site))
            for (is_asleep, _), leases in sorted(batches.items(), key=lambda batch: not batch[0][0]):
                began = time.monotonic()
                teams = {lease.id: lease.nodes if is_asleep else tuple(admitted.hosts[lease.id]) for lease in leases}
                outcome = self._resume(leases) if is_asleep else self._start({n: admitted.hosts[n] for n in teams})
                for number, nodes in teams.items():
                    own = {node: error for node, error in outcome.failures.items() if node in (*nodes, self._live.head)}
                    seconds, told = time.monotonic() - began, replace(outcome, failures=own)
                    why = why_admitted(self._live, nodes, admitted.hosts[number])
                    yield Deed("resume" if is_asleep else "start", number, list(nodes), why, seconds, told)
                    outcome = Outcome(failures=outcome.failures)
            for lookout in self._guard.lookouts.values():
                for host in lookout.meters.keys() & {host for _, host in places}:
                    lookout.meters[host].await_next()

    def _fail(self, lease: Lease, cause: str) -> None:
        settings = next(
            each.settings["watch"] for each in self._live.blueprint.profiles if each.pool.name == lease.pool
        )
        lease.failures += 1
        lease.cause, lease.next_try = cause, settings.next_try(time.time(), lease.failures)

    def _start(self, teams: Mapping[int, Mapping[str, str]]) -> Outcome:
        """A lease that runs gets a machine for each that it has lost."""
        live, outcome = self._live, Outcome()

        def begin(book: Book) -> list[int]:
            leases = [lease for lease in book.among(teams, "waiting", "running") if not lease.ending]
            for lease in leases:
                lease.nodes = (*lease.nodes, *teams[lease.id])
                if lease.state == "waiting":
                    lease.become("starting")
            return [lease.id for lease in leases]

        def end(book: Book) -> None:
            for lease in book.among(begun, "starting", "running"):
                errors = [outcome.failures[node] for node in (*teams[lease.id], live.head) if node in outcome.failures]
                if errors:
                    self._fail(lease, f"it did not start: {errors[0]}")
                    lease.nodes = tuple(n for n in lease.nodes if lease.state == "starting" or n not in teams[lease.id])
                else:
                    lease.failures = 0
                if lease.state == "starting":
                    lease.become("stopped" if errors else "running")

        begun = self._shelf.edit(self._head, begin)
        hosts = {node: host for number in begun for node, host in teams[number].items()}
        with outcome.catching(*hosts), live.placing(hosts):
            outcome.add(carry_out(live, decide(live, hosts), teams=[teams[number] for number in begun]))
        self._shelf.edit(self._head, end)
        live.look()
        return outcome

    def _resume(self, leases: Collection[Lease]) -> Outcome:
        live, outcome, nodes = self._live, Outcome(), [node for lease in leases for node in lease.nodes]

        def start(node: str) -> None:
            with outcome.catching(node):
                live.sites.of(node).start(node)
                live.journal.note("started", node)

        def wake(node: str) -> None:
            with outcome.catching(node):
                live.link(node).client(patience=30)
                machines.set_clock(live, node, lead)

        def end(book: Book) -> None:
            for lease in book.among(numbers, "suspended"):
                if errors := [outcome.failures[node] for node in lease.nodes if node in outcome.failures]:
                    self._fail(lease, f"it did not resume: {errors[0]}")
                else:
                    lease.failures, lease.paused = 0, ()
                    lease.become("running")

        numbers, lead = {lease.id for lease in leases}, machines.heads_lead(live)
        live.lock.renew()
        each([node for node in nodes if live.state(node) == "stopped"], start, 8)
        live.look()
        each(nodes, wake)
        awake = {lease.id: lease for lease in leases if outcome.failures.keys().isdisjoint(lease.nodes)}
        # A job may span leases.
        held = {job for lease in self._shelf.last.leases if lease.id not in awake for job in lease.paused}
        live.scheduler().pause({job for lease in awake.values() for job in lease.paused} - held, paused=False)
        self._shelf.edit(self._head, end)
        if staying := [node for lease in awake.values() if not lease.ending for node in lease.nodes]:
            with outcome.catching(*staying):
                outcome.add(carry_out(live, decide(live, staying)))
        return outcome


def _note_reasons(waiting: Mapping[int, str], book: Book) -> None:
    for lease in book.leases:
        lease.why = waiting.get(lease.id, "")

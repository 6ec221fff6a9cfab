"""Takes away the machines of leases that have ended or were stopped, and those that have died or belong to none."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

from batchyard.batch.protocol import OURS, Job
from batchyard.converge.compare import Change
from batchyard.leases.book import Book, Lease, Shelf
from batchyard.leases.fleets import fleet_at
from batchyard.leases.usher import MAKE_WAY
from batchyard.lifecycle import machines
from batchyard.lifecycle.carry import carry_out
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.drain import drain, write_off
from batchyard.lifecycle.elastic import intend
from batchyard.lifecycle.live import AT_ONCE, LiveCluster
from batchyard.lifecycle.outcome import MACHINE, Outcome
from batchyard.model.errors import listed
from batchyard.model.schema import shown_duration
from batchyard.tasks import each

MOST_FAILURES = 3
_END = "end its lease"


@dataclass
class Chores:
    expired: list[int] = field(default_factory=list)
    off: list[int] = field(default_factory=list)
    void: dict[int, str] = field(default_factory=dict)  # leases that lose all their machines, and why
    doomed: list[str] = field(default_factory=list)  # machines that go now
    leaving: list[str] = field(default_factory=list)  # and those that go if they run no job
    unguarded: list[str] = field(default_factory=list)  # asleep, yet open to jobs

    def __bool__(self) -> bool:
        return any(vars(self).values())


def reasons(found: Chores, book: Book) -> dict[int, str]:
    """Why each of these leases loses machines."""
    why, dead, leaving = {}, set(found.doomed), set(found.leaving)
    for lease in book.leases:
        if lease.id in found.void:
            why[lease.id] = found.void[lease.id]
        elif off := [node for node in lease.nodes if node in dead]:
            why[lease.id] = f"{listed(off)} was found off"
        elif lease.id in found.expired or not leaving.isdisjoint(lease.nodes):
            why[lease.id] = "it has ended, and each node goes when its jobs have"
    return why


def _unsaved(live: LiveCluster, book: Book) -> set[str]:
    def is_saved(node: str) -> bool:
        return fleet_at(live, live.sites.site_of(node)).is_saved(node)

    nodes = [node for lease in book.leases if lease.state == "suspended" for node in lease.nodes]
    nodes = [node for node in nodes if live.state(node) == "stopped"]
    return {node for node, saved in zip(nodes, each(nodes, is_saved, AT_ONCE), strict=True) if not saved}


def _why_void(live: LiveCluster, lease: Lease, jobs: Mapping[str, Job], unsaved: Collection[str]) -> str:
    """Of a suspended lease."""
    for node in lease.nodes:
        if live.state(node) == "absent":
            return f"{node} is gone"
        if node in unsaved:
            return f"{node} was not saved"
    # It would go on in the saved machine too.
    if again := [name for name in lease.paused if name in jobs and set(lease.nodes).isdisjoint(jobs[name].nodes)]:
        return f"the scheduler has queued job {again[0]} again"
    if lease.failures >= MOST_FAILURES:
        return lease.cause
    longest = live.sites.of(lease.nodes[0]).site.leases.longest_suspension
    if time.time() - lease.since > longest:
        return f"it was suspended for over {shown_duration(longest)}"
    return "it has ended" if lease.ending and jobs.keys().isdisjoint(lease.paused) else ""


def note_outages(live: LiveCluster, book: Book, busy: Collection[str] = ()) -> list[int]:
    """In this copy of the book. Gives the running leases that have no machine left, as after `down`."""
    running = [lease for lease in book.leases if lease.state == "running" and set(lease.nodes).isdisjoint(busy)]
    off = [lease for lease in running if all(live.state(node) in ("stopped", "absent") for node in lease.nodes)]
    for lease in off:
        lease.note_outage()
    return [lease.id for lease in off]


def chores(live: LiveCluster, book: Book, busy: Collection[str] = ()) -> Chores:
    """The book must be newer than the look at the site. Leases with a node that is `busy` are left alone."""
    found = Chores(off=note_outages(live, book, busy))
    now, leaving = live.monitor.look(max_age=5).fresh(), set(live.record.leaving)
    running, jobs, unsaved = [], {job.id: job for job in now.jobs}, _unsaved(live, book)
    for lease in (lease for lease in book.leases if set(lease.nodes).isdisjoint(busy)):
        known = [node for node in lease.nodes if live.state(node) != "unknown"]
        is_over = lease.duration is not None and lease.has_run(time.time()) >= lease.duration
        found.expired += [lease.id] * (is_over and not lease.ending)
        why = {"starting": "its start was cut short", "stopped": lease.cause}.get(lease.state, "")
        why = "it was cancelled" if lease.ending == "now" else why
        why = why or (_why_void(live, lease, jobs, unsaved) if lease.state == "suspended" else "")
        if why or lease.state == "stopped" or ((lease.ending or is_over) and not lease.nodes):
            if known or not lease.nodes:
                found.void[lease.id] = why
            found.doomed += known
        elif lease.state == "suspended":
            found.unguarded += [n for n in lease.nodes if n in now.workers and now.workers[n].state != "draining"]
        else:
            found.doomed += [node for node in known if live.state(node) != "running"]
            running += [node for node in known if live.state(node) == "running" and (lease.ending or is_over)]
    owned = {node for lease in book.leases for node in lease.nodes}.union(busy)
    for node in live.blueprint.leased.intersection(live.observation.machines).difference(owned):
        (running if live.state(node) == "running" else found.doomed).append(node)
    for node in running:
        worker = now.workers.get(node)
        if not (node in leaving and worker and worker.state == "draining" and worker.has_jobs):
            found.leaving.append(node)
    return found


def _note_ends(found: Chores, book: Book) -> None:
    for lease in book.leases:
        if lease.id in found.off and lease.state == "running":
            lease.note_outage()
        if lease.id in found.expired:
            lease.ending = lease.ending or "drain"
        if lease.id in found.void and lease.nodes:
            lease.failures *= lease.state != "suspended"
            lease.become("stopped", found.void[lease.id])


def _strike(gone: Collection[str], book: Book) -> None:
    for lease in book.leases:
        had, lease.nodes = lease.nodes, tuple(node for node in lease.nodes if node not in gone)
        if not lease.nodes and (had or lease.state == "stopped"):
            lease.paused = ()
            lease.become(
                "failed" if lease.failures >= MOST_FAILURES else "waiting",
                "its machines were found off" if lease.state == "running" else None,
            )
    book.leases = [lease for lease in book.leases if lease.nodes or not lease.ending]


def clear(live: LiveCluster, shelf: Shelf, found: Chores) -> Outcome:
    """For a caller that holds the lock."""
    outcome, head, gone = Outcome(), live.link(live.head), list(found.doomed)
    shelf.edit(head, partial(_note_ends, found))
    live.scheduler().drain(found.unguarded, f"{OURS}to {MAKE_WAY}")
    if found.leaving:
        intend(live, [], found.leaving)
        working = drain(live, found.leaving, _END, 0)
        gone += [node for node in found.leaving if node not in working]
        outcome.notes += [f"{node} takes no new jobs, and goes when its jobs have ended." for node in working]
    for node in gone:
        if live.state(node) != "absent":
            outcome.changes[node].append(Change(MACHINE, "destroy", "no longer leased"))
    machines.remove(live, gone)
    write_off(live, gone, _END, outcome)
    shelf.edit(head, partial(_strike, set(gone)))
    if gone:
        outcome.add(carry_out(live, decide(live, [])))
    return outcome

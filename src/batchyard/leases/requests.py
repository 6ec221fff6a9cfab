"""Requests, lists and cancels leases."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from batchyard.leases.admission import Want, admit
from batchyard.leases.book import Book, Lease, Shelf
from batchyard.leases.clearing import chores, clear, note_outages
from batchyard.leases.fleets import fleet_at
from batchyard.leases.guard import REFRESH_SECONDS
from batchyard.leases.scene import Host, Scene, limits_of
from batchyard.leases.wants import shape_in
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.lock import operator
from batchyard.lifecycle.outcome import Outcome
from batchyard.lifecycle.scale import pool_named
from batchyard.lifecycle.up import Confirm, refuse
from batchyard.model.cluster import Pool
from batchyard.model.errors import InputError, listed
from batchyard.model.schema import shown_duration

MOST_LEASES = 10_000
HIGHEST_PRIORITY = 1000


def _refuse_impossible(live: LiveCluster, pool: Pool, count: int) -> None:
    """By the hosts as they would be with no owner and no other guest. One that is silent might have the room."""
    fleet = fleet_at(live, live.blueprint.slots[pool.slots[0]].site.name)
    if fleet.site.name in live.sites.silent or not fleet.hosts.silent.keys().isdisjoint(fleet.site.lent):
        return
    hosts = {
        room.host: Host(room, limits_of(fleet.site.lent[room.host], capacity.cpus, capacity.memory))
        for room, capacity in fleet.bare_rooms(fleet.site.lent)
    }
    scene = Scene(hosts, {}, 1, 1, fleet.site.leases.margin, fleet.site.placement)
    if why := admit(scene, [Want(0, pool.name, shape_in(pool), count)], {pool.name: pool.slots}).waiting.get(0):
        raise InputError(f"this lease could never start. Even with the lent hosts idle, {why}")


def request(
    live: LiveCluster,
    pool: str,
    count: int,
    *,
    priority: int = 0,
    duration: float | None = None,
    interactive: bool = False,
) -> Lease:
    """Put it in the queue, which `watch` serves. `duration` is in seconds of running."""
    if not (declared := pool_named(live, pool)).leased:
        others = listed(each.name for each in live.blueprint.cluster.pools if each.leased) or "none"
        raise InputError(f"pool {pool} is not leased (the pools with leased=True: {others})")
    if not 1 <= count <= declared.count[1]:
        raise InputError(
            f"a lease of pool {pool} has from 1 to {declared.count[1]} nodes, by its count, and not {count}"
        )
    if not 0 <= priority <= HIGHEST_PRIORITY:
        raise InputError(f"a priority is from 0 to {HIGHEST_PRIORITY}, and not {priority}")
    if duration is not None and not duration > 0:
        raise InputError("a lease needs a duration above 0, or none")
    live.require_made()
    _refuse_impossible(live, declared, count)

    def add(book: Book) -> Lease:
        if len(book.leases) >= MOST_LEASES:
            raise InputError(f"there are {MOST_LEASES:,} leases already, which is the most")
        book.last_id += 1
        terms: dict[str, Any] = {"priority": priority, "duration": duration, "interactive": interactive}
        lease = Lease(
            id=book.last_id, pool=pool, count=count, by=operator(), at=(now := time.time()), since=now, **terms
        )
        book.leases.append(lease)
        return lease

    return Shelf().edit(live.link(live.head), add)


def leases(live: LiveCluster) -> tuple[list[Lease], list[str]]:
    """In the queue's order, and notes."""
    live.require_made()
    book, notes = Shelf().read(live.link(live.head)), []
    note_outages(live, book)
    pools = {pool.name for pool in live.blueprint.cluster.pools if pool.leased}
    for lease in book.leases:
        if lease.pool not in pools:
            notes.append(
                f"Lease {lease.id} is of {lease.pool}, which is no leased pool now. Declare that, or cancel it."
            )
        lease.why = lease.why or "watch has yet to look at it" * (lease.state == "waiting")
    if book.leases and (silence := time.time() - book.watched) > 3 * REFRESH_SECONDS:
        since = f" for {shown_duration(silence)}" if book.watched else ""
        notes.append(f"No watch has run{since}. Until one does, no lease starts and none makes way: batchyard watch")
    return book.queue, notes


def cancel(live: LiveCluster, numbers: Collection[int], *, now: bool = False, confirm: Confirm = refuse) -> Outcome:
    """Their nodes take no more jobs, and go when those have ended or, with `now`, at once."""
    live.require_made()
    book = (shelf := Shelf()).read(head := live.link(live.head))
    if missing := set(numbers) - (known := {lease.id for lease in book.leases}):
        raise InputError(f"there is no lease {min(missing)} (known: {listed(map(str, sorted(known))) or 'none'})")
    if nodes := [node for lease in book.leases if lease.id in numbers for node in lease.nodes]:
        when = "now, and queues their jobs again" if now else "once their jobs have ended"
        confirm(f"This destroys {listed(nodes)} {when}.")

    def mark(book: Book) -> None:
        for lease in (lease for lease in book.leases if lease.id in numbers):
            lease.ending = "now" if now else lease.ending or "drain"
        book.leases = [lease for lease in book.leases if lease.nodes or not lease.ending]

    shelf.edit(head, mark)
    if not any(map(shelf.last.find, numbers)):
        return Outcome()
    with live.changing("cancel a lease"):
        book = shelf.read(head)
        own = {node for lease in book.leases if lease.id in numbers for node in lease.nodes}
        found = chores(live, book, live.blueprint.leased - own)
        outcome = clear(live, shelf, replace(found, expired=[]))
    asleep = [lease.id for lease in shelf.last.leases if lease.id in numbers and lease.state == "suspended"]
    outcome.notes += [f"Lease {n} has suspended jobs, so it first resumes. --now queues them again." for n in asleep]
    return outcome

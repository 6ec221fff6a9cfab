"""Keeps the scene of one site current: from its meters, the book, the jobs, and what is being done already."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Literal

from batchyard.batch.protocol import Demand, Job
from batchyard.leases.book import Lease, Shelf, SiteNotes
from batchyard.leases.fleets import fleet_at
from batchyard.leases.meter import Meter
from batchyard.leases.scene import Guest, Host, Load, Scene, Stake, claim_of, total
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import BatchyardError
from batchyard.model.schema import shown_duration
from batchyard.providers.placement import Room, copies
from batchyard.providers.protocol import Shape
from batchyard.tasks import Task

TICK_SECONDS = 0.2  # between two looks at the scene
_IRREPLACEABLE = 10  # how much more the work of a job counts if it cannot run again


@dataclass
class Errand:
    """What is being done to a node."""

    action: Literal["migrate", "suspend", "stop"]
    guest: Guest
    source: str
    goal: str = ""
    ends: float = 0  # as planned
    is_over: bool = False  # though no reading shows that yet


class Lookout:
    def __init__(self, live: LiveCluster, site: str, shelf: Shelf) -> None:
        self._live, self._shelf, self.fleet = live, shelf, fleet_at(live, site)
        self.meters = {host: Meter(live, site, host, self._is_guest) for host in self.fleet.site.lent}
        self.errands: dict[str, Errand] = {}
        self.pinned: dict[str, str] = {}  # nodes whose migration has failed, and why
        self._coming: dict[str, Shape] = {}
        self._rooms: list[Room] = []
        self._lacking: Mapping[str, Mapping[str, int]] = {}
        self._jobs: dict[str, tuple[Job, float]] = {}  # and when each was first seen
        self._strays: dict[str, int] = {}  # a number in place of a lease's
        self._retries: dict[str, Task[None]] = {}

    def _is_guest(self, node: str) -> bool:
        return node in self._live.blueprint.leased or any(node in lease.nodes for lease in self._shelf.last.leases)

    def close(self) -> None:
        for meter in self.meters.values():
            meter.close()

    def await_readings(self) -> None:
        for meter in self.meters.values():
            meter.has_told.wait()

    def take_stock(self) -> None:
        """By the site as it was last observed."""
        live, hosts = self._live, self.fleet.hosts
        for host in hosts.silent.keys() - self.meters.keys():
            if host not in self._retries or self._retries[host].wait(0):
                self._retries[host] = Task(partial(hosts.try_again, host))
        running = [node for node in live.running if live.observation.machines[node].host in self.meters]
        running = list(filter(self._is_guest, running))
        self._rooms = [room for room in self.fleet.rooms(running) if room.lent]
        with suppress(BatchyardError):  # as while another writer makes a volume
            self._lacking = self.fleet.images_to_copy([live.observation.machines[node].tags for node in running])

    def saw(self, jobs: Iterable[Job]) -> None:
        now, leased = time.monotonic(), self._live.blueprint.leased
        ours = [job for job in jobs if not leased.isdisjoint(job.nodes)]
        self._jobs = {job.id: (job, self._jobs.get(job.id, (job, now))[1]) for job in ours}

    @contextmanager
    def expecting(self, shapes: Iterable[Shape]) -> Iterator[None]:
        """These machines take room on their hosts, though they may not run yet."""
        self._coming = {shape.node: shape for shape in shapes}
        try:
            yield
        finally:
            self._coming = {}

    @property
    def notes(self) -> SiteNotes:
        return self._shelf.last.notes(self.fleet.site.name)

    def rate(self, action: Literal["migrate", "suspend"]) -> float:
        terms = self.fleet.site.leases
        declared = terms.migration_rate if action == "migrate" else terms.suspension_rate
        return self.notes.rate(action, declared, time.time())

    # One host

    def _guests(self, host: str, owners: Mapping[str, Lease]) -> Iterator[Guest]:
        readings, is_shared = self.meters[host].readings, self.fleet.site.shared_storage
        for node, load in readings.guests.items():
            assert readings.last
            usage, lease = readings.last.guests[node], owners.get(node)
            pinned = "it has its host's GPU" if usage.tags.gpus else self.pinned.get(node, "")
            if lease and (lease.state != "running" or node in self._coming):
                pinned = "it is not ready"
            number = lease.id if lease else self._strays.setdefault(node, -1 - len(self._strays))
            shape = replace(self.fleet.shape(usage.tags), gpus=usage.tags.gpus)
            yield Guest(shape, number, load, 0 if is_shared else usage.disk, usage.tags.image, pinned)

    def _measured(self, name: str, owners: Mapping[str, Lease], without: Collection[str]) -> Host:
        readings, now = self.meters[name].readings, time.monotonic()
        guests = tuple(guest for guest in self._guests(name, owners) if guest.shape.node not in without)
        lasted = {limit: now - since for limit, since in readings.since.items()}
        return Host(Room(name, 0, 0, [0]), readings.limits, readings.owner, guests, readings.peak, lasted)

    def as_it_is(self, name: str) -> Host:
        """With the guests that are on their way out, but not those that are as good as gone. It has no room."""
        gone = [node for node, errand in self.errands.items() if errand.action == "stop"]
        gone += [node for node, errand in self.errands.items() if errand.is_over and errand.source == name]
        return self._measured(name, {}, gone)

    def time_left(self, names: Iterable[str]) -> float:
        hosts = [self.as_it_is(name) for name in names if name in self.meters]
        return min((host.time_left(limit) for host in hosts for limit in host.violated), default=inf)

    def _closed(self, name: str) -> str:
        meter, closure = self.meters[name], self.notes.closures.get(name)
        if meter.failure or not meter.readings.is_warm:
            return f"admits nothing, as its load is unknown: {meter.failure or 'it is being measured'}"
        left = closure.until - time.time() if closure else 0
        return f"had to be left, and takes guests again in {shown_duration(left)}" if left > 0 else ""

    def _host(self, name: str, room: Room | None, owners: Mapping[str, Lease]) -> Host:
        away = self.meters[name].readings.arriving.union(self.errands)
        host, now = self._measured(name, owners, away), time.monotonic()
        errands = [errand for errand in self.errands.values() if name in (errand.source, errand.goal)]
        here = self.meters[name].readings.guests
        coming = [(shape, Load()) for shape in self._coming.values() if shape.host == name and shape.node not in here]
        coming += [(errand.guest.shape, errand.guest.load) for errand in errands if errand.goal == name]
        for shape in (*(guest.shape for guest in host.guests), *(shape for shape, _ in coming)):
            if room:  # with its disk, though a move on shared storage takes none
                profile = self._live.blueprint.slots.get(shape.node)
                room.give(replace(shape, disk=profile.pool.disk) if profile else shape)
        return replace(
            host,
            room=room or host.room,
            peak=total([host.owner_at_most, *(claim_of(*each) for each in coming)]),
            closed=self._closed(name) or ("" if room else "does not answer"),
            is_read=not self.meters[name].failure,
            lacking=self._lacking.get(name, {}),
            backlog=max([0, *(errand.ends - now for errand in errands)]),
        )

    # The whole

    def _sleepless(self, lease: Lease) -> str:
        blueprint = self._live.blueprint
        if lease.interactive:
            return "it is interactive"
        if blueprint.joins:
            return "the outside server would give its nodes up"
        if lease.state != "running" or not self._coming.keys().isdisjoint(lease.nodes):
            return "it is not ready"
        if not self.errands.keys().isdisjoint(lease.nodes):
            return "one of its nodes is migrating"
        if not blueprint.leased.issuperset(lease.nodes):
            return "the inventory no longer has its nodes as leased"
        return blueprint.slots[lease.nodes[0]].cannot_sleep

    def _stakes(self, guests: Iterable[Guest], owners: Mapping[str, Lease]) -> dict[int, Stake]:
        now, work = time.monotonic(), defaultdict[int, float](float)
        for job, seen in self._jobs.values():
            done = (job.demand or Demand()).cores * len(job.nodes) * (now - seen + 1)
            for number in {owners[node].id for node in job.nodes if node in owners}:
                work[number] += done * (1 if job.rerunnable else _IRREPLACEABLE)
        stakes = {}
        for guest in (guest for guest in guests if guest.lease not in stakes):
            if lease := owners.get(guest.shape.node):
                cores = guest.shape.cpus * len(lease.nodes)
                stakes[lease.id] = Stake(
                    cores, lease.priority, lease.id in work, work[lease.id], self._sleepless(lease)
                )
            else:
                stakes[guest.lease] = Stake(guest.shape.cpus, sleepless="its lease is unknown")
        return stakes

    def scene(self) -> Scene:
        owners = {node: lease for lease in self._shelf.last.leases for node in lease.nodes}
        rooms, site = {room.host: room for room in copies(self._rooms)}, self.fleet.site
        hosts = {name: self._host(name, rooms.get(name), owners) for name in self.meters}
        stakes = self._stakes((guest for host in hosts.values() for guest in host.guests), owners)
        rates = self.rate("migrate"), self.rate("suspend")
        return Scene(hosts, stakes, *rates, site.leases.margin, site.placement, bool(self.errands))


def _lent(live: LiveCluster) -> dict[str, Collection[str]]:
    return {name: hosts for name, site in live.blueprint.sites.items() if (hosts := getattr(site, "lent", ()))}


def needs_guard(live: LiveCluster) -> bool:
    """A lease's machines make way also after their pool has left the inventory."""
    lent = {host for hosts in _lent(live).values() for host in hosts}
    return bool(live.blueprint.leased) or any(machine.host in lent for machine in live.observation.machines.values())


def lookouts_of(live: LiveCluster, shelf: Shelf) -> dict[str, Lookout]:
    """For each site that has policies. The caller closes them."""
    return {site: Lookout(live, site, shelf) for site in _lent(live)}

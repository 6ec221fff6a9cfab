"""Owners whose load comes in bursts, and leases with jobs. Admission is batchyard's; the decider is the caller's.

The true speed of each action differs from the planned one. One that runs late gives way as it does in `watch`.
"""

import heapq
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from math import inf
from random import Random

from batchyard.leases.admission import Want, admit
from batchyard.leases.draft import CAUTION, SETUP_SECONDS
from batchyard.leases.scene import Guest, Host, Limit, Load, Scene, Stake
from batchyard.providers.placement import Room
from batchyard.providers.protocol import Shape

GIB, HOUR = 1 << 30, 3600
CORES, MEMORY = 16, 64 * GIB
SIZES = {"small": (1, 2 * GIB), "medium": (2, 4 * GIB), "large": (4, 8 * GIB)}
MIGRATION_RATE, SUSPENSION_RATE = 110e6, 250e6  # gigabit Ethernet, and one disk
TIGHTEST = 30
RACK = 16
_LONGEST_SUSPENSION = 12 * HOUR


@dataclass
class Lease:
    number: int
    pool: str
    count: int
    priority: int
    interactive: bool
    job_seconds: float
    left: float  # of its duration
    progress: float = 0  # of its present jobs
    state: str = "waiting"
    since: float = 0
    hosts: dict = field(default_factory=dict)

    @property
    def cores(self):
        return SIZES[self.pool][0] * self.count

    def shape(self, node=""):
        return Shape(node, "", *SIZES[self.pool], 10 * GIB, {})


class World:
    def __init__(self, seed, decider, hosts=224, leases=1000, hours=12):
        self._seed, self._decider, self._end, self._now = seed, decider, hours * HOUR, 0
        self._events, self._order, random = [], count(), Random(seed)
        self.names = [f"hv{number}" for number in range(hosts)]
        self._bursts, self._closed = {name: [] for name in self.names}, dict.fromkeys(self.names, 0)
        self._limits = {}
        for name in self.names:
            within = random.choice((60, 120, 300))
            self._limits[name] = Limit("cpu", 0.8 * CORES, within), Limit("memory", 0.9 * MEMORY, TIGHTEST)
        self._leases, self.tally, self.decisions = {}, Counter(), []
        for number in range(1, leases + 1):
            terms = random.choice(list(SIZES)), random.choice((1, 1, 1, 2, 2, 4)), random.choice((0, 0, 0, 1, 2, 9))
            times = random.uniform(1, 4) * HOUR, random.uniform(2, 8) * HOUR
            lease = Lease(number, *terms, random.random() < 0.2, *times)
            self._at(random.uniform(0, self._end * 0.75), self._leases.__setitem__, number, lease)
        # One host's owner is back every few hours, a rack's now and then, and once that of half the farm.
        groups = [[name] for name in self.names for _ in range(hours // 3)]
        groups += [self.names[at : at + RACK] for at in range(0, hosts, RACK) for _ in range(hours // 6)]
        for group in [*groups, random.sample(self.names, hosts // 2)]:
            load = Load(random.uniform(2, 14), random.uniform(4, 54) * GIB)
            self._at(start := random.uniform(0, self._end), self._burst, group, load)
            self._at(start + random.expovariate(1 / 1200), self._calm, group, load)
        for moment in range(0, self._end, 120):
            self._at(moment, self._serve)

    def _at(self, moment, work, *arguments):
        heapq.heappush(self._events, (moment, next(self._order), work, arguments))

    def run(self):
        while self._events and self._events[0][0] < self._end:
            self._now, _, work, arguments = heapq.heappop(self._events)
            work(*arguments)
        self._advance()
        return self

    def _advance(self):
        for lease in list(self._leases.values()):
            if lease.state == "running":
                ran = min(self._now - lease.since, lease.left)
                lease.left, lease.since = lease.left - ran, self._now
                lease.progress = (lease.progress + ran) % lease.job_seconds
                self.tally["core-hours run"] += lease.cores * ran / HOUR
                if lease.left <= 0:
                    del self._leases[lease.number]
            elif lease.state == "suspended" and self._now - lease.since > _LONGEST_SUSPENSION:
                self._stop(lease)

    def _scene(self):
        guests, stakes = {name: [] for name in self.names}, {}
        for lease in (lease for lease in self._leases.values() if lease.state == "running"):
            sleepless = "it is interactive" * lease.interactive
            stakes[lease.number] = Stake(lease.cores, lease.priority, True, lease.cores * lease.progress, sleepless)
            for node, host in lease.hosts.items():
                shape = lease.shape(node)
                guests[host].append(Guest(shape, lease.number, Load(shape.cpus, 0.8 * shape.memory), GIB // 4))
        hosts = {}
        for name, own in guests.items():
            room, limits = Room(name, 4 * CORES, MEMORY - GIB, [inf], lent=True), self._limits[name]
            for guest in own:
                room.give(guest.shape)
            owner = Load(*map(max, zip(Load(0.5, 2 * GIB), *self._bursts[name], strict=True)))
            lasted = {limit: limit.within / 6 for limit in limits}
            hosts[name] = Host(
                room, limits, owner, tuple(own), owner, lasted, "is closed" * (self._closed[name] > self._now)
            )
        return Scene(hosts, stakes, MIGRATION_RATE, SUSPENSION_RATE, 0.1)

    def admission_seconds(self):
        """With all its leases waiting at once."""
        for _, _, work, arguments in self._events:
            if work == self._leases.__setitem__:
                work(*arguments)
        began = time.process_time()
        self._serve()
        return time.process_time() - began

    def _serve(self):
        self._advance()
        queue = [lease for lease in self._leases.values() if lease.state != "running"]
        queue.sort(key=lambda lease: (-lease.priority, lease.state == "waiting", lease.number))
        wants = [
            Want(each.number, each.pool, each.shape(), 0 if each.hosts else each.count, each.hosts) for each in queue
        ]
        slots = {pool: [f"{pool}{self._now:.0f}-{slot}" for slot in range(4 * len(queue))] for pool in SIZES}
        for number, hosts in admit(self._scene(), wants, slots).hosts.items() if wants else ():
            lease = self._leases[number]
            lease.state, lease.since, lease.hosts = "running", self._now, hosts

    def _calm(self, group, load):
        for name in group:
            self._bursts[name].remove(load)

    def _burst(self, group, load):
        self._advance()
        for name in group:
            self._bursts[name].append(load)
        if sources := (scene := self._scene()).violated:
            began = time.process_time()
            plan = self._decider(scene, sources)
            self.decisions.append(time.process_time() - began)
            self.tally["violations"] += len(sources)
            self._carry_out(scene, plan, self.decisions[-1])
            for host in sources:
                self._closed[host.name] = self._now + 120

    def _stop(self, lease):
        lost = lease.cores * lease.progress / HOUR
        self.tally.update({"stops": 1, "core-hours lost": lost, "weighted by priority": lost * (lease.priority + 1)})
        lease.state, lease.hosts, lease.progress = "waiting", {}, 0

    def _carry_out(self, scene, plan, searched):
        """Note when each guest is really gone, and then judge each limit by that alone."""
        fates = dict.fromkeys(plan.suspend, "suspend") | dict.fromkeys(plan.stop, "stop")
        places = {guest.shape.node: host for host in scene.hosts.values() for guest in host.guests}
        gone = {node: 1 for number in plan.stop for node in self._leases[number].hosts}

        def slowness(host):
            return Random(f"{self._seed} {self._now} {host.name}").lognormvariate(0, 0.2)

        def time_left(host):
            load = [host.owner, *(guest.load for guest in host.guests if gone.get(guest.shape.node) != 1)]
            limits = [limit for limit in host.violated if sum(each.of(limit.gauge) for each in load) > limit.value]
            return min((host.time_left(limit) - searched for limit in limits), default=inf)

        def attempt(number, nodes, ends, host):
            """At the last moment, the power is cut."""
            if ends > time_left(host):
                fates[number], ends, nodes = "stop", max(time_left(host), 0) + 1, self._leases[number].hosts
            gone.update({node: min(ends, gone.get(node, inf)) for node in nodes})

        for node, step in plan.moves.items():
            host = places[node]
            save = SETUP_SECONDS + sum(guest.load.memory for guest in host.guests) / SUSPENSION_RATE
            ends, last_call = step.seconds * slowness(host), time_left(host) - CAUTION * save - 4
            if ends > time_left(host) and last_call > 0 and not scene.stakes[step.lease].sleepless:
                fates.setdefault(step.lease, "suspend")
                attempt(step.lease, self._leases[step.lease].hosts, last_call + 4 + save * slowness(host), host)
            else:
                attempt(step.lease, [node], ends, host)
        for number, step in plan.suspend.items():
            for node, name in self._leases[number].hosts.items():
                attempt(number, [node], step.seconds * slowness(places[node]), scene.hosts[name])
        for host in scene.violated:
            for limit in host.violated:
                left = limit.within - host.lasted[limit] - searched
                staying = [guest.load for guest in host.guests if gone.get(guest.shape.node, inf) > left]
                self.tally["missed limits"] += (
                    bool(staying) and sum(e.of(limit.gauge) for e in (host.owner, *staying)) > limit.value
                )
        for node, step in plan.moves.items():
            if step.lease not in fates:
                self._leases[step.lease].hosts[node] = step.goal
                self.tally["migrations"] += 1
        for number, fate in fates.items():
            if fate == "stop":
                self._stop(self._leases[number])
            else:
                self._leases[number].state = "suspended"
                self.tally["suspensions"] += 1

"""What `watch` would do about the leases now, and why. It changes nothing."""

import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf

from batchyard.leases.book import Shelf
from batchyard.leases.clearing import chores, reasons
from batchyard.leases.lookout import lookouts_of, needs_guard
from batchyard.leases.relief import relieve
from batchyard.leases.scene import Host, Scene, ceiling_of, total
from batchyard.leases.wants import admission, why_admitted
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import InputError
from batchyard.model.sites.policies import GAUGES, Gauge


@dataclass(frozen=True)
class HostReport:
    """Loads are in cores, bytes, and bytes a second."""

    site: str
    name: str
    state: str
    why: str
    nodes: list[str]
    owner: dict[Gauge, float]
    guests: dict[Gauge, float]
    limits: dict[Gauge, float]  # the lowest of each


@dataclass(frozen=True)
class Intent:
    action: str
    lease: int | None
    nodes: list[str]
    why: str
    hosts: list[str]  # where the nodes would run
    seconds: float | None = None


@dataclass(frozen=True)
class Explanation:
    hosts: list[HostReport]
    actions: list[Intent]


def _report(site: str, host: Host) -> HostReport:
    violations = [f"{host.violation(limit)} for at most {limit.within:g} s" for limit in host.violated]
    loads = host.owner, total(guest.load for guest in host.guests), ceiling_of(host.limits, 0)
    amounts = (
        {name: value for name, value in zip(GAUGES, load, strict=True) if host.is_read and value < inf}
        for load in loads
    )
    why = "; ".join(violations) or (host.why_closed and f"{host.name} {host.why_closed}")
    return HostReport(site, host.name, host.state, why, [guest.shape.node for guest in host.guests], *amounts)


def _relief(scene: Scene, moving: Collection[str]) -> Iterator[Intent]:
    plan = relieve(scene, scene.violated, time.monotonic)
    for node, step in plan.moves.items():
        why = f"{step.source} is above its limit" + "; a migration is under way" * (node in moving)
        yield Intent("migrate", step.lease, [node], why, [step.goal], step.seconds)
    for action, steps in (("suspend", plan.suspend), ("stop", plan.stop)):
        for number, step in steps.items():
            nodes = [
                guest.shape.node for host in scene.hosts.values() for guest in host.guests if guest.lease == number
            ]
            why = f"{step.source} is above its limit; {step.why}"
            yield Intent(action, number if number > 0 else None, nodes, why, [], step.seconds or None)


def explain(live: LiveCluster) -> Explanation:
    """It reads the hosts for two seconds, so it takes a violation to have just begun."""
    if not needs_guard(live):
        raise InputError(f"{live.name} has no pool with leased=True")
    live.require_made()
    shelf, scenes, hosts = Shelf(), {}, []
    shelf.read(live.link(live.head))
    with ExitStack() as stack:
        lookouts = lookouts_of(live, shelf)
        for lookout in lookouts.values():
            stack.callback(lookout.close)
        for site, lookout in lookouts.items():
            if site not in live.sites.silent:
                lookout.take_stock()
            lookout.saw(live.monitor.look(max_age=5).jobs)
            lookout.await_readings()
            scenes[site] = scene = lookout.scene()
            hosts += [_report(site, host) for host in scene.hosts.values()]
    actions = [intent for scene in scenes.values() for intent in _relief(scene, live.record.placement.moving)]
    live.look()
    found = chores(live, book := shelf.read(live.link(live.head)))
    admitted, losing = admission(live, book, scenes), reasons(found, book)
    leaving = {intent.lease for intent in actions if intent.action != "migrate"}
    for lease in (lease for lease in book.queue if lease.id not in leaving):
        nodes, places = list(lease.nodes), admitted.hosts.get(lease.id)
        if lease.id in losing:
            actions.append(Intent("clear", lease.id, nodes, losing[lease.id], []))
        elif places is not None:
            action, nodes = ("resume", nodes) if lease.state == "suspended" else ("start", list(places))
            actions.append(Intent(action, lease.id, nodes, why_admitted(live, nodes, places), list(places.values())))
        elif lease.id in admitted.waiting:
            actions.append(Intent("wait", lease.id, nodes, admitted.waiting[lease.id], []))
    return Explanation(hosts, actions)

"""What the book's leases ask of the lent hosts now, and what they would get."""

import time
from collections.abc import Iterable, Mapping

from batchyard.leases.admission import Admission, Want, admit
from batchyard.leases.book import Book
from batchyard.leases.scene import Scene
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.cluster import Pool
from batchyard.model.errors import listed
from batchyard.model.schema import shown_duration
from batchyard.providers.protocol import Shape


def shape_in(pool: Pool) -> Shape:
    return Shape("", "", pool.cpus, pool.memory, pool.disk, {}, pool.group, pool.gpus)


def why_admitted(live: LiveCluster, nodes: Iterable[str], places: Mapping[str, str]) -> str:
    return f"there is room on {listed(sorted({places.get(node) or live.lent_host(node) for node in nodes}))}"


def admission(live: LiveCluster, book: Book, scenes: Mapping[str, Scene]) -> Admission:
    profiles = {profile.pool.name: profile for profile in live.blueprint.profiles if profile.pool.leased}
    found, now, machines = Admission(), time.time(), live.observation.machines
    wants: dict[str, list[Want]] = {site: [] for site in scenes}
    for lease in book.queue:
        lacking = 0 if lease.ending or lease.state not in ("waiting", "running") else lease.count - len(lease.nodes)
        if not (lacking or lease.state == "suspended"):
            continue
        if not (profile := profiles.get(lease.pool)) or profile.site.name not in scenes:
            found.waiting[lease.id] = f"the inventory has no leased pool {lease.pool}"
        elif now < lease.next_try:
            found.waiting[lease.id] = f"its next try is in {shown_duration(lease.next_try - now)}, as {lease.cause}"
        elif away := [node for node in lease.nodes if not lacking and node not in machines]:
            found.waiting[lease.id] = f"{away[0]} is {live.state(away[0])}"
        else:
            asleep = {
                node: machines[node].host for node in lease.nodes if not lacking and live.state(node) == "stopped"
            }
            wants[profile.site.name].append(Want(lease.id, lease.pool, shape_in(profile.pool), lacking, asleep))
    taken = {*machines, *live.observation.unknown, *(node for lease in book.leases for node in lease.nodes)}
    slots = {name: [node for node in profile.pool.slots if node not in taken] for name, profile in profiles.items()}
    for site, scene in scenes.items():
        here = admit(scene, wants[site], slots)
        found.hosts.update(here.hosts)
        found.waiting.update(here.waiting)
    return found

"""What each hypervisor has left, by the site's limits."""

from collections.abc import Collection, Iterable, Mapping

from batchyard.model.layout import pool_of
from batchyard.model.sites.hypervisors import HypervisorSite
from batchyard.providers.libvirt.census import Census, Domain
from batchyard.providers.libvirt.hypervisor import Capacity
from batchyard.providers.libvirt.names import Names
from batchyard.providers.placement import Room
from batchyard.providers.stored import Tags


def free_gpus(site: HypervisorSite, host: str, domains: Iterable[Domain]) -> list[str]:
    """A stopped domain keeps its own."""
    taken = {address for domain in domains for address in domain.definition.devices}
    return [address for address in site.gpus_of(host) if address not in taken]


def rooms(
    site: HypervisorSite,
    found: Census,
    capacities: Mapping[str, Capacity],
    names: Names,
    groups: Mapping[str, str],
    without: Collection[str] = (),
) -> list[Room]:
    """Anybody's running VM counts, and the cluster's stopped ones on its own hosts, but not its nodes `without`.

    Disks are thin, so those of batchyard's machines count with all that they may grow to. A new one must also fit
    in what is really free.
    """
    gone, own = set(map(names.domain, without)), set(map(names.domain, found.machines))
    gone &= own
    records = {record.cluster_id: record for record in (*found.others.values(), found.record) if record}
    stores: dict[str, list[float]] = {}
    result = []
    for host, capacity in capacities.items():
        disk = float("inf") if capacity.free_disk is None else capacity.disk * site.overcommit.disk
        room = Room(
            host,
            capacity.cpus * site.overcommit.cpus,
            (capacity.memory - site.reserved_memory) * site.overcommit.memory,
            stores.setdefault("" if site.shared_storage else host, [disk]),
            closed=host in found.placement.closed,
            lent=host in site.lent,
            gpus=free_gpus(site, host, [each for each in found.domains[host] if each.definition.name not in gone]),
        )
        for domain in found.domains[host]:
            if (definition := domain.definition).name in gone:
                continue
            if domain.running or (definition.name in own and not room.lent):
                room.cpus -= definition.cpus
                room.memory -= definition.memory
            if definition.tags:
                tags = Tags.read(definition.tags, f"the domain {definition.name} on {host}")
                sizes = records[tags.cluster_id].sizes if tags.cluster_id in records else {}
                room.disk[0] -= tags.disk + sum(sizes.get(f"{tags.node}.{name}", 0) for name in tags.volumes)
                if definition.name in own and (group := groups.get(pool_of(tags.node))):
                    room.groups.add(group)
        if capacity.free_disk is not None:
            room.disk[0] = min(room.disk[0], capacity.free_disk * site.overcommit.disk)
        result.append(room)
    return result

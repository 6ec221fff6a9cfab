"""Machines on libvirt hosts. A domain is ours by its tags; a volume or network, because the record names it."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeVar

from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.model.schema import shown_size
from batchyard.model.sites.hypervisors import HypervisorSite
from batchyard.progress import Progress
from batchyard.providers.libvirt import images, xml
from batchyard.providers.libvirt.census import Census, census
from batchyard.providers.libvirt.hosts import Hosts
from batchyard.providers.libvirt.hypervisor import Hypervisor
from batchyard.providers.libvirt.locks import EveryHost
from batchyard.providers.libvirt.names import Names, image_key
from batchyard.providers.libvirt.records import Records
from batchyard.providers.libvirt.room import free_gpus, rooms
from batchyard.providers.placement import Room, place
from batchyard.providers.protocol import (
    Image,
    Machine,
    MachineState,
    Means,
    NoRoomError,
    Observation,
    Provider,
    Shape,
    SiteUnreachableError,
    foreign,
)
from batchyard.providers.seed import Seed
from batchyard.providers.stored import Record, Tags
from batchyard.tasks import each

H = TypeVar("H", bound=HypervisorSite)


class Hypervisors(Provider[H]):
    """All but the way to the hosts, and their network."""

    needs_disk = True
    _plug: tuple[str, str] | None = None  # with none, the cluster has a libvirt network of its own
    _shares_network = False

    def __init__(self, cluster: str, site: H, means: Means, hosts: Hosts, repository: str | None = None) -> None:
        super().__init__(cluster, site, means)
        self.hosts, self.locks, self._names = hosts, EveryHost(hosts), Names(cluster)
        self._records = Records(hosts, shared=site.shared_storage)
        self._carrier = images.Carrier(hosts, repository, means.progress)
        self._repository = repository
        self._seen: Census | None = None
        if site.shared_storage:
            for host in hosts.all.values():
                host.pool_turn = next(iter(hosts.all.values())).pool_turn

    def _take_census(self) -> Census:
        found = census(self._names, self.hosts.ask(lambda host: host.domains()), self.hosts.all)
        if not found.record and 2 * len(found.domains) <= len(self.hosts.all):
            raise SiteUnreachableError(next(iter(self.hosts.silent.values())))
        self._records.read(found)
        self._seen = found
        return found

    @property
    def _found(self) -> Census:
        return self._seen or self._take_census()

    @property
    def _record(self) -> Record:
        assert self._found.record
        return self._found.record

    def _store(self, record: Record | None = None, **placement: object) -> Record:
        """The placement is ours alone, whatever the caller's copy of the record says."""
        found, generation = self._found, self._found.record.generation if self._found.record else 0
        fields = {"placement": found.placement.model_copy(update=placement), "generation": generation}
        found.record = self._records.store((record or self._record).model_copy(update=fields))
        return found.record

    def _host_of(self, node: str) -> Hypervisor:
        return self.hosts[self._found.placement.hosts[node]]

    def _disks(self, node: str) -> list[str]:
        return self._names.disks(node, self._found.placement.lives.get(node, 0))

    def _volumes(self, node: str, names: Collection[str]) -> list[str]:
        return [self._names.volume(node, name) for name in names]

    def observe(self) -> Observation:
        found = self._take_census()
        fenced, others = found.placement.fenced, found.others
        return Observation(
            found.record and self._records.whole(found.record),
            dict(found.machines),
            {} if self._shares_network else {name: other.subnet for name, other in others.items()},
            frozenset(address for other in others.values() for address in other.addresses.values()),
            unknown=found.unknown,
            problems=tuple(why for host, why in self.hosts.silent.items() if host not in fenced),
            untidy=bool(found.strays or found.settled or found.domains.keys() & set(fenced)),
        )

    def rooms(self, without: Collection[str] = ()) -> list[Room]:
        capacities = self.hosts.ask(lambda host: host.capacity(), self._found.domains)
        return rooms(self.site, self._found, capacities, self._names, self.means.groups, without)

    def _place(self, create: Sequence[Shape]) -> dict[str, str]:
        """A node goes where its volumes are. What somebody else has under one of its names is refused."""
        found, shared = self._found, self.site.shared_storage
        files = self.hosts.ask(lambda host: host.files())
        homes = {s.node: found.placement.hosts.get(s.node, "") for s in create if s.volumes and not shared}
        if shared:
            self._refuse_unshared(files)
        allowed = {node: [host] for node, host in homes.items() if host} | {s.node: [s.host] for s in create if s.host}
        needs = [self._needs(shape, homes.get(shape.node, "")) for shape in create]
        chosen = place(needs, self.rooms([shape.node for shape in create]), self.site.placement, allowed)
        names = {domain.definition.name: host for host, domains in found.domains.items() for domain in domains}
        ours = {*found.machines, *(copy.tags.node for copy in found.strays)}
        others = {
            host: files[host].difference(self._records.disks(host), self._records.volumes(host))
            for host in set(chosen.values())
        }
        for shape in create:
            if (name := self._names.domain(shape.node)) in names and shape.node not in ours:
                raise foreign("domain", name, f"on {names[name]}")
            for name in (*self._disks(shape.node), *self._volumes(shape.node, shape.volumes)):
                if name in others[chosen[shape.node]]:
                    raise foreign("volume", name, f"on {chosen[shape.node]}")
        return chosen

    def _needs(self, shape: Shape, home: str) -> Shape:
        """Volumes that exist take no new room, and a lack of cores keeps no node from the host that has its data."""
        made = self._records.volumes(home)
        new = {name: size for name, size in shape.volumes.items() if self._names.volume(shape.node, name) not in made}
        return replace(shape, volumes=new, cpus=0 if home else shape.cpus)

    def _refuse_unshared(self, files: Mapping[str, set[str]]) -> None:
        """A node would otherwise get new, empty volumes on a host that lacks its own."""
        owned = set(self._records.volumes("")).union(self._records.disks("")).intersection(set().union(*files.values()))
        for host, names in files.items():
            if lacking := sorted(owned - names):
                raise InputError(
                    f"{self.site.source.at('shared_storage')}: the pool of {host} lacks {lacking[0]}, "
                    "so it is not shared"
                )

    def check(self, create: Sequence[Shape], start: Collection[str]) -> None:
        found = self._take_census()
        self._records.require_quorum(found.placement.fenced)
        for name, domains in found.domains.items():
            if any(each.definition.name == self._names.record and not each.definition.record for each in domains):
                raise foreign("domain", self._names.record, f"on {name}")
        self._check_network()
        self._place(create)
        for room in self.rooms([shape.node for shape in create]) if start else ():
            if room.memory < 0 and (nodes := [node for node in start if found.machines[node].host == room.host]):
                raise InputError(
                    f"{room.host} lacks {shown_size(int(-room.memory))} of memory to start {listed(nodes, 4)}"
                )

    def _check_network(self) -> None:
        kind, name = self._plug or ("own", self._names.record)
        own = self._found.record and self._found.record.cluster_id
        for host, found in self.hosts.ask(lambda host: host.network_id(name) if kind != "bridge" else None).items():
            if kind == "own" and found and found != own:
                raise foreign("network", name, f"on {host}")
            if kind == "network" and not found:
                raise InputError(f'{self.site.source.at("network")}: {host} has no libvirt network "{name}"')

    def open(self, progress: Progress) -> None:
        self.hosts.ask(lambda host: host.connection())

    def common_cpu(self) -> str:
        """It never gains a feature, since a host that is away may lack it."""
        if len(self.hosts.all) == 1:
            return ""
        models = {host: cpu for host, cpu in self.hosts.ask(lambda host: host.cpu()).items() if cpu}
        if not models:
            return self._found.placement.cpu
        known = list(filter(None, [*models.values(), self._found.placement.cpu]))
        try:
            return self.hosts[next(iter(models))].common_cpu(known)
        except BatchyardError as error:
            raise InputError(f"the hypervisors share no CPU model, so make a site of each kind: {error}") from None

    def claim(self, record: Record, create: Sequence[Shape]) -> Record:
        chosen, before = self._place(create) if create else {}, self._found.placement
        for host in set(chosen.values()):
            shapes = [shape for shape in create if chosen[shape.node] == host]
            disks = [name for shape in shapes for name in self._disks(shape.node)]
            self._records.own(host, record, disks, [name for s in shapes for name in self._volumes(s.node, s.volumes)])
        # The disks of a machine that was undefined by hand
        left = [(node, old) for node, host in chosen.items() if (old := before.hosts.get(node, host)) != host]
        for node, old in () if self.site.shared_storage else left:
            self._records.delete({old: self._disks(node)})
        record = self._store(record, hosts=before.hosts | chosen, cpu=self.common_cpu() if create else before.cpu)
        self._bring_up_network(record)
        return record

    def _router(self, record: Record) -> str | None:
        return self.site.resolver(record.subnet)

    def _bring_up_network(self, record: Record) -> None:
        if not self._plug:
            forward = "nat" if self._router(record) else "open" if self.site.embedded and self.site.routes else None
            mtu = self.site.cards(str(self.site.span(record.subnet).first), record.subnet)[0].mtu
            definition = xml.network(self._names.record, record.cluster_id, record.subnet, forward, mtu)
            self.hosts.ask(lambda host: host.bring_up_network(definition))

    def holds(self, image: Image) -> bool:
        present = self.hosts.ask(lambda host: images.whole(host.files())).values()
        return any(images.files_of(image).keys() <= whole.keys() for whole in present)

    def create(self, shape: Shape, image: Image, admin_keys: Sequence[str]) -> Machine:
        host, placement, files = self._host_of(shape.node), self._found.placement, images.files_of(image)
        seed = Seed(self._record, shape, admin_keys, self._router(self._record), self.site)
        tags = seed.tags(image).model_copy(update={"life": placement.lives.get(shape.node, 0)})
        self._carrier.bring(host, files)
        with host.pool_turn:
            made = host.make_files(shape, tags.life, list(files), seed.archive() if image.kernel else seed.nocloud())
        hardware = host.hardware(placement.cpu, shared=self.site.shared_storage)
        plug = self._plug or ("network", self._names.record)
        with host.gpu_turn if shape.gpus else nullcontext():
            gpus = free_gpus(self.site, host.name, host.domains())[: shape.gpus] if shape.gpus else []
            if len(gpus) < shape.gpus:
                raise NoRoomError(f"another domain has just taken the GPU of {host.name} that {shape.node} was to get")
            hardware = replace(hardware, cards=seed.cards[1:], gpus=gpus)
            host.define(xml.domain(self._names.domain(shape.node), tags, made, plug, hardware))
        self._found.machines[shape.node] = machine = Machine(tags, "running", host.name)
        self.start(shape.node)
        return machine

    def start(self, node: str) -> None:
        self._host_of(node).start(node, is_head=node == self._record.head)

    def state(self, node: str) -> MachineState:
        if node in self._found.unknown:
            return "unknown"
        return self._host_of(node).state(node) if node in self._found.machines else "absent"

    def shut_down(self, node: str) -> None:
        self._host_of(node).shut_down(node)

    def save(self, node: str) -> bool:
        self._host_of(node).save(node)
        return True

    def grow(self, shape: Shape) -> None:
        machine = self._found.machines.get(shape.node)
        host = self._found.placement.hosts.get(shape.node, self.hosts.answering[0])
        with self.hosts[host].pool_turn:
            self.hosts[host].grow(shape, machine.tags if machine else None)

    def keep_disk(self, node: str, label: str) -> str:
        if node not in self._take_census().placement.hosts:
            return ""
        host, disk, name = self._host_of(node), self._disks(node)[0], self._names.file(node, f"kept-{label}.qcow2")
        if disk not in self._records.disks(host.name) or disk not in host.files():
            return ""
        if node in self._found.machines:
            host.cut_power(node)
        self._records.own(host.name, self._record, [], [name])
        self._store()
        with host.pool_turn:
            return host.copy(disk, name)

    def _keeps_volumes(self, node: str, host: str) -> bool:
        """Whether the node must come back on that host."""
        mark = self._names.volume(node, "").removesuffix(".qcow2")
        return not self.site.shared_storage and any(name.startswith(mark) for name in self._records.volumes(host))

    def destroy(self, nodes: Collection[str]) -> None:
        if not (found := self._take_census()).record:
            return
        self._records.require_quorum(found.placement.fenced)
        for node in found.unknown.keys() & set(nodes):
            raise SiteUnreachableError(f"{node} was left alone, as {found.unknown[node]}")
        each([node for node in nodes if node in found.machines], lambda node: self._host_of(node).undefine(node), 8)
        hosts, doomed = dict(found.placement.hosts), dict[str, list[str]]()
        for node in hosts.keys() & set(nodes):
            found.machines.pop(node, None)
            doomed.setdefault(hosts[node], []).extend(self._disks(node))
            if not self._keeps_volumes(node, hosts[node]):
                del hosts[node]
        self._records.delete(doomed)
        self._store(hosts=hosts)

    def console(self, node: str) -> str:
        if node not in self._found.placement.hosts or node in self._found.unknown:
            return ""
        return self._host_of(node).read(self._disks(node)[2]).decode(errors="replace")

    def release(self, *, delete_data: bool) -> None:
        if not (record := self._take_census().record):
            return
        hosts, own = self.hosts.answering, self._records
        own.delete({host: [*own.disks(host), *(own.volumes(host) if delete_data else ())] for host in hosts})
        places = record.placement.hosts.items()
        kept = {node: host for node, host in places if host not in hosts or self._keeps_volumes(node, host)}
        record = self._store(hosts=kept, moving={})
        self.hosts.ask(lambda host: host.remove_network(record.cluster_id))
        if not (record.volumes or kept):
            self.hosts.ask(lambda host: host.forget(record))
            self._seen = None

    def unused_images(self) -> set[str]:
        present = {image_key(name) for names in self.hosts.ask(lambda host: host.files()).values() for name in names}
        definitions = [domain.definition for domains in self._take_census().domains.values() for domain in domains]
        if self.site.shared_storage and self.hosts.silent:
            return set()  # its machines may use any
        tags = [Tags.read(each.tags, f"the domain {each.name}") for each in definitions if each.tags]
        records = [Record.read(each.record, f"the domain {each.name}") for each in definitions if each.record]
        standing = {machine.cluster_id for machine in tags}
        kept = (baked.key for record in records if record.cluster_id in standing for baked in record.kept_images)
        return {key for key in present if key}.difference((machine.image for machine in tags), kept)

    def delete_images(self, keys: Collection[str]) -> None:
        self._carrier = images.Carrier(self.hosts, self._repository, self.means.progress)
        if keys:
            self.hosts.ask(lambda host: host.delete([name for name in host.files() if image_key(name) in keys]))

    def close(self) -> None:
        self.hosts.close()

"""The libvirt provider. A domain is ours by its tags; a volume or network, because the cluster's record names it."""

import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import libvirt
import platformdirs

from batchyard.model.errors import InputError, listed, unknown
from batchyard.model.schema import shown_size
from batchyard.model.site import Site
from batchyard.progress import Progress
from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.connection import Connection, remote
from batchyard.providers.libvirt.locks import LockDomain
from batchyard.providers.libvirt.storage import Storage, found, set_note
from batchyard.providers.protocol import Image, LockStore, Machine, MachineState, Observation, Shape, foreign
from batchyard.providers.seed import Seed
from batchyard.providers.stored import Record, Tags
from batchyard.ssh.gateway import Bastion, Direct, Gateway
from batchyard.tasks import Semaphore, each

_IMAGE = "batchyard-image."
_MACHINE_FILES = ("root.qcow2", "seed", "console")


@dataclass(frozen=True)
class Domain:
    definition: xml.Definition
    running: bool


class Libvirt:
    needs_disk = True

    def __init__(self, cluster: str, site: Site, uri: str, gateway: Gateway, host: str) -> None:
        self.gateway = gateway
        self._cluster = cluster
        self._site = site
        self._host = host
        self._name = f"batchyard.{cluster}"  # of the record's domain and of the network
        self._connection = Connection(uri, host)
        self.locks: LockStore = LockDomain(self._connection, f"{self._name}.lock")
        self._imported: set[Image] = set()
        self._pool_turn = Semaphore()  # a pool cannot be refreshed while a volume is being made

    @classmethod
    def at(cls, cluster: str, site: Site) -> "Libvirt":
        uri = urlsplit(site.uri or "")
        through = site.gateway or (f"ssh://{uri.netloc}" if uri.scheme.endswith(("ssh", "ssh2")) else None)
        gateway = Bastion(through, platformdirs.user_cache_path("batchyard") / "ssh") if through else Direct()
        return cls(cluster, site, site.uri or "", gateway, uri.hostname or "localhost")

    def _domain_name(self, node: str) -> str:
        return f"{self._cluster}-{node}"

    def _disk(self, node: str, kind: str) -> str:
        return f"{self._domain_name(node)}.{kind}"

    def _volume(self, node: str, volume: str) -> str:
        return self._disk(node, f"volume.{volume}.qcow2")

    def _disks(self, node: str) -> list[str]:
        return [self._disk(node, kind) for kind in _MACHINE_FILES]

    # What the lab does otherwise

    @remote
    def _domains(self) -> Iterator[Domain]:
        active = {
            domain.name() for domain in self._connection().listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
        }
        definitions = []
        for domain in self._connection().listAllDomains():
            if text := found(lambda _, domain=domain: domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE), ""):
                definitions.append(xml.parse_domain(text))
        return iter([Domain(definition, definition.name in active) for definition in definitions])

    @remote
    def _foreign_network(self, cluster_id: str | None) -> bool:
        network = found(self._connection().networkLookupByName, self._name)
        return bool(network and network.UUIDString() != cluster_id)

    @remote
    def _volume_names(self) -> Collection[str]:
        pool = found(self._connection().storagePoolLookupByName, self._site.storage_pool)
        if not pool and not self._pool_definition():
            raise InputError(unknown("storage pool", self._site.storage_pool, self._connection().listStoragePools()))
        return Storage(pool, None).names() if pool and pool.isActive() else set()

    @remote
    def _host_memory(self) -> int:
        return int(self._connection().getInfo()[1]) << 20

    def _hardware(self) -> xml.Hardware:
        """Under some hypervisors libvirt offers KVM and guests then hang. The CPU's features tell the truth."""
        connection, expand = self._connection(), libvirt.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES
        cpu = xml.kvm_host_cpu(connection.getCapabilities())
        return xml.Hardware(kvm=cpu is not None and xml.can_virtualise(connection.baselineCPU([cpu], expand)))

    def _pool_definition(self) -> str | None:
        return xml.pool("default", "/var/lib/libvirt/images") if self._site.storage_pool == "default" else None

    def _volume_owner(self) -> tuple[int, int] | None:
        return None

    def _copy_in(self, name: str, file: Path) -> None:
        self._storage().delete(name)
        with file.open("rb") as source:
            self._storage().upload(name, source)

    # The provider's protocol

    def observe(self) -> Observation:
        return self._observed(list(self._domains()))

    def _observed(self, domains: Sequence[Domain]) -> Observation:
        definitions = [domain.definition for domain in domains]
        records = [Record.read(each.record, f"the domain {each.name}") for each in definitions if each.record]
        record = next((record for record in records if record.cluster == self._cluster), None)
        machines = {}
        for domain in domains:
            name, text = domain.definition.name, domain.definition.tags
            if record and text and record.cluster_id in text:
                tags = Tags.read(text, f"the domain {name}")
                if name == self._domain_name(tags.node):  # a clone carries the same tags
                    machines[tags.node] = Machine(tags, "running" if domain.running else "stopped", self._host)
        return Observation(record, machines, {other.cluster: other.subnet for other in records if other is not record})

    def free_subnet(self, taken: Collection[IPv4Network]) -> IPv4Network:
        assert self._site.subnet, "the schema demands one"
        return self._site.subnet

    def check(self, create: Sequence[Shape], start: Collection[str]) -> None:
        domains = list(self._domains())
        seen = self._observed(domains)
        record, names, place = seen.record, {domain.definition.name for domain in domains}, f"on {self._host}"
        replaced = {self._domain_name(shape.node) for shape in create if shape.node in seen.machines}
        names -= replaced
        for name in [self._domain_name(shape.node) for shape in create] + ([] if record else [self._name]):
            if name in names:
                raise foreign("domain", name, place)
        if self._foreign_network(record.cluster_id if record else None):
            raise foreign("network", self._name, place)
        others = set(self._volume_names()).difference((*record.disks, *record.volumes) if record else ())
        for shape in create:
            for name in (*self._disks(shape.node), *(self._volume(shape.node, volume) for volume in shape.volumes)):
                if name in others:
                    raise foreign("volume", name, place)
        needed = sum(shape.memory for shape in create) + sum(seen.machines[node].tags.memory for node in start)
        used = sum(each.definition.memory for each in domains if each.running and each.definition.name in names)
        total = self._host_memory()
        if needed and needed + used > total:
            raise InputError(
                f"the VMs to start need {shown_size(needed)} of memory, but the host has {shown_size(total)}"
                + (f", and running VMs hold {shown_size(used)} of that" if used else "")
                + f" ({listed([*(shape.node for shape in create), *start], 4)})"
            )

    def open(self, progress: Progress) -> None:
        self._connection()

    def _storage(self) -> Storage:
        pool = found(self._connection().storagePoolLookupByName, self._site.storage_pool)
        if not pool:
            pool = self._connection().storagePoolDefineXML(self._pool_definition())
            pool.setAutostart(True)
        if not pool.isActive():
            pool.create(libvirt.VIR_STORAGE_POOL_CREATE_WITH_BUILD if self._pool_definition() else 0)
        return Storage(pool, self._volume_owner())

    def _store(self, record: Record) -> Record:
        self._connection().defineXML(xml.note_domain(self._name, "cluster", record))
        self._record = record
        return record

    @remote
    def claim(self, record: Record, create: Sequence[Shape]) -> Record:
        disks = [name for shape in create for name in self._disks(shape.node)]
        record = self._store(record.owning(disks, [self._volume(s.node, name) for s in create for name in s.volumes]))
        self._storage().names()
        network = found(self._connection().networkLookupByName, self._name)
        if not network:
            definition = xml.network(self._name, record.cluster_id, record.subnet, routed=self._site.routed)
            network = self._connection().networkDefineXML(definition)
        if not network.isActive():
            network.create()
        return record

    def create(self, shape: Shape, image: Image, admin_keys: Sequence[str]) -> Machine:
        seed = Seed(self._record, shape, admin_keys, self._site.routed)
        tags = seed.tags(image)
        with self._pool_turn:
            if image not in self._imported:
                self._import(image)
                self._imported.add(image)
            files = self._make_files(shape, image, seed.archive() if image.kernel else seed.nocloud())
        self._define(tags, files)
        self.start(shape.node)
        return Machine(tags, "running", self._host)

    def _image_files(self, image: Image) -> dict[str, Path]:
        """Named after their disk: one of another size may be from another day's bake, with another kernel."""
        assert image.disk
        stem = f"{_IMAGE}{image.key}.{image.disk.stem}"
        return {
            f"{stem}{file.suffix or f'.{file.name}'}": file for file in (image.disk, image.kernel, image.initrd) if file
        }

    def holds(self, image: Image) -> bool:
        needed = {name + mark for name in self._image_files(image) for mark in ("", ".whole")}
        return needed <= set(self._volume_names())

    @remote
    def _import(self, image: Image) -> None:
        """libvirt cannot rename a volume, so an empty one beside each file says that it arrived whole."""
        storage = self._storage()
        present = storage.names()
        for name, file in self._image_files(image).items():
            if not {name, f"{name}.whole"} <= present:
                storage.delete(f"{name}.whole")
                self._copy_in(name, file)
                storage.create(f"{name}.whole", 0, "raw")
        storage.names()

    @remote
    def _make_files(self, shape: Shape, image: Image, seed: bytes) -> xml.Files:
        storage = self._storage()
        root, seed_name, console = self._disks(shape.node)
        disk, *boot = self._image_files(image)
        for name in (root, seed_name, console):
            storage.delete(name)  # left by a machine that was undefined by hand
        volumes = {}
        for volume, size in shape.volumes.items():
            name = self._volume(shape.node, volume)
            volumes[volume] = storage.path(name) if storage.exists(name) else storage.create(name, size)
        return xml.Files(
            storage.create(root, max(shape.disk, storage.size(disk)), backing=storage.path(disk)),
            storage.upload(seed_name, io.BytesIO(seed)),
            storage.create(console, 0, "raw"),
            volumes,
            *map(storage.path, boot),
        )

    @remote
    def _define(self, tags: Tags, files: xml.Files) -> None:
        self._connection().defineXML(
            xml.domain(self._domain_name(tags.node), tags, files, self._name, self._hardware())
        )

    def _domain(self, node: str) -> Any:
        return found(self._connection().lookupByName, self._domain_name(node))

    @remote
    def start(self, node: str) -> None:
        self._domain(node).create()

    @remote
    def state(self, node: str) -> MachineState:
        domain = self._domain(node)
        return "absent" if not domain else "running" if domain.isActive() else "stopped"

    @remote
    def shut_down(self, node: str) -> None:
        if (domain := self._domain(node)) and domain.isActive():
            domain.shutdown()

    @remote
    def grow(self, shape: Shape) -> None:
        storage, domain = self._storage(), self._domain(shape.node)
        sizes = {self._volume(shape.node, volume): size for volume, size in shape.volumes.items()}
        sizes |= {self._disks(shape.node)[0]: shape.disk} if domain else {}
        for name, size in sizes.items():
            if domain and domain.isActive():
                if domain.blockInfo(storage.path(name))[0] < size:
                    domain.blockResize(storage.path(name), size, libvirt.VIR_DOMAIN_BLOCK_RESIZE_BYTES)
            elif storage.exists(name) and storage.size(name) < size:
                storage.resize(name, size)
        if domain:
            tags = Tags.read(xml.parse_domain(domain.XMLDesc()).tags or "", f"the domain {domain.name()}")
            set_note(domain, "machine", tags.model_copy(update={"disk": shape.disk}))

    def keep_disk(self, node: str, label: str) -> str:
        with self._pool_turn:
            seen, disk = self.observe(), self._disks(node)[0]
            if not (seen.record and disk in seen.record.disks and disk in self._volume_names()):
                return ""
            if node in seen.machines:
                self._cut_power(node)
            return self._copy(seen.record, disk, self._disk(node, f"kept-{label}.qcow2"))

    @remote
    def _copy(self, record: Record, disk: str, name: str) -> str:
        self._store(record.owning([], [name]))
        return f"{self._storage().copy(disk, name)} on {self._host}"

    def destroy(self, nodes: Collection[str]) -> None:
        seen = self.observe()
        if seen.record:
            each([node for node in nodes if node in seen.machines], self._undefine, at_once=8)
            self._drop(seen.record, {name for node in nodes for name in self._disks(node)} & set(seen.record.disks))

    @remote
    def _cut_power(self, node: str) -> None:
        try:
            self._domain(node).destroy()
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_OPERATION_INVALID:  # it was not running
                raise

    @remote
    def _undefine(self, node: str) -> None:
        self._cut_power(node)
        if domain := self._domain(node):  # one that was undefined by hand has gone with its power
            domain.undefineFlags(
                libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE | libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
            )

    @remote
    def _drop(self, record: Record, names: Collection[str]) -> Record:
        storage = self._storage()
        for name in storage.names().intersection(names):
            storage.delete(name)
        return self._store(record.without(names))

    @remote
    def console(self, node: str) -> str:
        return self._storage().download(self._disk(node, "console")).decode(errors="replace")

    def release(self, *, delete_data: bool) -> None:
        if record := self.observe().record:
            self._release(self._drop(record, [*record.disks, *(record.volumes if delete_data else ())]))

    @remote
    def _release(self, record: Record) -> None:
        network = found(self._connection().networkLookupByName, self._name)
        if network and network.UUIDString() == record.cluster_id:
            if network.isActive():
                network.destroy()
            network.undefine()
        if not record.volumes:
            self._connection().lookupByUUIDString(record.cluster_id).undefine()

    def unused_images(self) -> set[str]:
        present = {name.split(".")[1] for name in self._volume_names() if name.startswith(_IMAGE)}
        definitions = [domain.definition for domain in self._domains()]
        tags = [Tags.read(each.tags, f"the domain {each.name}") for each in definitions if each.tags]
        records = [Record.read(each.record, f"the domain {each.name}") for each in definitions if each.record]
        standing = {machine.cluster_id for machine in tags}
        kept = (record.image_keys for record in records if record.cluster_id in standing)
        return present.difference((machine.image for machine in tags), *kept)

    @remote
    def delete_images(self, keys: Collection[str]) -> None:
        self._imported.clear()
        for key in keys:
            storage = self._storage()
            for name in sorted(storage.names(), reverse=True):  # each mark before its file
                if name.startswith(f"{_IMAGE}{key}."):
                    storage.delete(name)

    def close(self) -> None:
        self._connection.close()

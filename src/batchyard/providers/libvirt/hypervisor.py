"""One libvirtd, and what a cluster does on it. It decides nothing."""

import copy
import io
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import libvirt

from batchyard.model.errors import InputError, unknown
from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.census import Domain
from batchyard.providers.libvirt.connection import Connection, remote
from batchyard.providers.libvirt.load import Usage, usage_of
from batchyard.providers.libvirt.locks import LockDomain
from batchyard.providers.libvirt.names import Names, image_key
from batchyard.providers.libvirt.storage import Storage, found, set_note
from batchyard.providers.protocol import MachineState, Shape
from batchyard.providers.stored import Record, Tags
from batchyard.tasks import Semaphore, each

_CALLS_AT_ONCE = 5  # as many as libvirtd takes from one client
_KINDS = (
    libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE,
    libvirt.VIR_CONNECT_LIST_DOMAINS_PAUSED,
    libvirt.VIR_CONNECT_LIST_DOMAINS_TRANSIENT,
)


@dataclass(frozen=True)
class Capacity:
    cpus: int
    memory: int
    free_disk: int | None  # None for a pool that is still to be made
    disk: int = 0


class Hypervisor:
    volume_owner: tuple[int, int] | None = None
    migration_flags = 0

    def __init__(self, connection: Connection, names: Names, pool: str, address: str) -> None:
        self.connection = connection
        self.name = connection.host
        self.names = names
        self.pool = pool
        self.address = address  # at which other hypervisors reach it
        self.lock = LockDomain(connection, f"{names.record}.lock")
        self.pool_turn = Semaphore()  # a pool cannot be refreshed while a volume is being made
        self.gpu_turn = Semaphore()
        self._tags: dict[str, Tags | None] = {}  # by the domain's UUID

    # What the lab does otherwise

    def domains(self) -> list[Domain]:
        """libvirt has no call for all definitions, so several are on their way at once."""
        self.connection()
        everything, *lists = each((0, *_KINDS), self._listed)
        active, paused, transient = ({domain.name() for domain in some} for some in lists)
        lots = [everything[at::_CALLS_AT_ONCE] for at in range(min(_CALLS_AT_ONCE, len(everything)))]
        return [
            Domain(own, own.name in active, own.name in paused, own.name not in transient)
            for lot in each(lots, self._definitions)
            for own in lot
        ]

    @remote
    def network_id(self, name: str) -> str | None:
        network = found(self.connection().networkLookupByName, name)
        return str(network.UUIDString()) if network else None

    @remote
    def _standing_pool(self) -> Any:
        pool = found(self.connection().storagePoolLookupByName, self.pool)
        if not pool and not self._pool_definition():
            pools = [pool.name() for pool in self.connection().listAllStoragePools()]
            raise InputError(f"{self.name}: {unknown('storage pool', self.pool, pools)}")
        return pool if pool and pool.isActive() else None

    @remote
    def _listed_files(self) -> set[str]:
        return Storage(pool, None).names() if (pool := self._standing_pool()) else set()

    def files(self) -> set[str]:
        with self.pool_turn:
            return self._listed_files()

    @remote
    def capacity(self) -> Capacity:
        _, mebibytes, cpus, *_ = self.connection().getInfo()
        _, disk, _, free = pool.info() if (pool := self._standing_pool()) else (0, 0, 0, None)
        return Capacity(cpus, mebibytes << 20, free, disk)

    @remote
    def cpu(self) -> str | None:
        """The best model for guests, or None without KVM.

        Under some hypervisors libvirt offers KVM and guests then hang. The CPU's features tell the truth.
        """
        connection, expand = self.connection(), libvirt.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES
        own = xml.kvm_host_cpu(connection.getCapabilities())
        if own is None or not xml.can_virtualise(connection.baselineCPU([own], expand)):
            return None
        return xml.guest_cpu(connection.getDomainCapabilities(None, "x86_64", "pc", "kvm"))

    def hardware(self, cpu: str, *, shared: bool) -> xml.Hardware:
        return xml.Hardware(kvm=self.cpu() is not None, cpu=cpu, uncached=shared)

    def _pool_definition(self) -> str | None:
        return xml.pool("default", "/var/lib/libvirt/images") if self.pool == "default" else None

    def link_in(self, name: str, file: Path) -> bool:
        """Whether the file could be put in the pool without a copy."""
        return False

    @remote
    def start(self, node: str, *, is_head: bool) -> None:
        self.domain(node).create()

    @remote
    def read(self, name: str) -> bytes:
        data = io.BytesIO()
        if (storage := self.storage()).exists(name):
            storage.download(name, data.write)
        return data.getvalue()

    # The rest

    @remote
    def _listed(self, flags: int) -> list[Any]:
        return list(self.connection().listAllDomains(flags))

    @remote
    def _definitions(self, domains: list[Any]) -> list[xml.Definition]:
        texts = (found(domain.XMLDesc, libvirt.VIR_DOMAIN_XML_INACTIVE) for domain in domains)
        return [xml.parse_domain(text) for text in texts if text]

    @remote
    def common_cpu(self, models: list[str]) -> str:
        flags = libvirt.VIR_CONNECT_BASELINE_CPU_MIGRATABLE
        return str(self.connection().baselineHypervisorCPU(None, "x86_64", "pc", "kvm", models, flags))

    def storage(self, other: str | None = None) -> Storage:
        """Its pool, made and started if need be; or another that it has."""
        pool = found(self.connection().storagePoolLookupByName, other or self.pool)
        if not pool and other:
            raise InputError(f'{self.name} has no storage pool "{other}"')
        if not pool:
            pool = self.connection().storagePoolDefineXML(self._pool_definition())
            pool.setAutostart(True)
        if not pool.isActive():
            pool.create(libvirt.VIR_STORAGE_POOL_CREATE_WITH_BUILD if self._pool_definition() and not other else 0)
        return Storage(pool, self.volume_owner)

    def domain(self, node: str) -> Any:
        return found(self.connection().lookupByName, self.names.domain(node))

    @remote
    def store(self, record: Record) -> None:
        standing = found(self.connection().lookupByName, self.names.record)
        if standing and standing.UUIDString() != record.cluster_id and xml.parse_domain(standing.XMLDesc()).record:
            standing.undefine()  # of a cluster that was deleted while this host was away
        self.connection().defineXML(xml.note_domain(self.names.record, "cluster", record))

    @remote
    def forget(self, record: Record) -> None:
        found(lambda token: self.connection().lookupByUUIDString(token).undefine(), record.cluster_id)

    @remote
    def bring_up_network(self, definition: str) -> None:
        network = found(self.connection().networkLookupByName, self.names.record)
        network = network or self.connection().networkDefineXML(definition)
        if not network.isActive():
            network.create()

    @remote
    def remove_network(self, cluster_id: str) -> None:
        network = found(self.connection().networkLookupByName, self.names.record)
        if network and network.UUIDString() == cluster_id:
            if network.isActive():
                network.destroy()
            network.undefine()

    @remote
    def make_files(self, shape: Shape, life: int, image: list[str], seed: bytes) -> xml.Files:
        """`image` names its disk and, if it has them, its kernel and initrd. Volumes that exist are kept."""
        storage, (disk, *boot) = self.storage(), image
        storage.names()
        root, seed_name, console = self.names.disks(shape.node, life)
        for name in (root, seed_name, console):
            storage.delete(name)  # left by a machine that was undefined by hand
        volumes = {}
        for volume, size in shape.volumes.items():
            name = self.names.volume(shape.node, volume)
            volumes[volume] = storage.path(name) if storage.exists(name) else storage.create(name, size)
        return xml.Files(
            storage.create(root, max(shape.disk, storage.size(disk)), backing=storage.path(disk)),
            storage.upload(seed_name, io.BytesIO(seed)),
            storage.create(console, 0, "raw"),
            volumes,
            *map(storage.path, boot),
        )

    @remote
    def define(self, definition: str) -> None:
        self.connection().defineXML(definition)

    @remote
    def state(self, node: str) -> MachineState:
        domain = self.domain(node)
        return "absent" if not domain else "running" if domain.isActive() else "stopped"

    @remote
    def shut_down(self, node: str) -> None:
        if (domain := self.domain(node)) and domain.isActive():
            domain.shutdown()

    def save(self, node: str) -> None:
        apart = copy.copy(self)
        apart.connection = self.connection.another()
        try:
            apart._save(node)
        finally:
            apart.connection.close()

    @remote
    def _save(self, node: str) -> None:
        self.connection().lookupByName(self.names.domain(node)).managedSave()

    @remote
    def is_saved(self, node: str) -> bool:
        return bool((domain := self.domain(node)) and domain.hasManagedSaveImage())

    @remote
    def transfer(self, node: str) -> tuple[int, int]:
        """The bytes that its migration or save has sent, and those that are left."""
        stats = domain.jobStats() if (domain := self.domain(node)) else {}
        return stats.get("data_processed", 0), stats.get("data_remaining", 0)

    @remote
    def abort(self, node: str) -> None:
        """End its migration or save, if there is one."""
        if domain := self.domain(node):
            with _unless_stopped():
                domain.abortJob()

    @remote
    def guests(self, cluster_id: str) -> dict[str, Usage]:
        """The cluster's domains that run here."""
        kinds = libvirt.VIR_DOMAIN_STATS_BALLOON | libvirt.VIR_DOMAIN_STATS_INTERFACE | libvirt.VIR_DOMAIN_STATS_BLOCK
        domains, usage = self.connection().listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE), {}
        for domain in (one for one in domains if one.name().startswith(self.names.domain(""))):
            with _unless_stopped():
                if (token := domain.UUIDString()) not in self._tags:
                    text = xml.parse_domain(domain.XMLDesc()).tags
                    self._tags[token] = Tags.read(text, f"the domain {domain.name()}") if text else None
                tags = self._tags[token]
                if tags and tags.cluster_id == cluster_id and domain.name() == self.names.domain(tags.node):
                    listed = self.connection().domainListGetStats(
                        [domain], kinds, libvirt.VIR_CONNECT_GET_ALL_DOMAINS_STATS_NOWAIT
                    )
                    # Only this call tells the CPU time of a domain that has no cgroup.
                    state, *_, nanoseconds = domain.info()
                    is_arriving = state == libvirt.VIR_DOMAIN_PAUSED and not domain.isPersistent()
                    stats = listed[0][1] if listed else {}
                    usage[tags.node] = usage_of(tags, nanoseconds, stats, is_arriving=is_arriving)
        return usage

    @remote
    def _image_sizes(self, keys: Collection[str]) -> dict[str, int]:
        sizes, pool = Counter[str](), self._standing_pool()
        for volume in pool.listAllVolumes() if pool else ():
            if (key := image_key(volume.name())) and key in keys:
                sizes[key] += volume.info()[2]
        return sizes

    def image_sizes(self, keys: Collection[str]) -> dict[str, int]:
        with self.pool_turn:
            return self._image_sizes(keys)

    @remote
    def resume(self, node: str) -> None:
        with _unless_stopped():
            self.domain(node).resume()

    @remote
    def grow(self, shape: Shape, tags: Tags | None) -> None:
        storage, domain = self.storage(), self.domain(shape.node) if tags else None
        sizes = {self.names.volume(shape.node, volume): size for volume, size in shape.volumes.items()}
        sizes |= {self.names.disks(shape.node, tags.life)[0]: shape.disk} if tags else {}
        storage.names()
        for name, size in sizes.items():
            if domain and domain.isActive():
                if domain.blockInfo(storage.path(name))[0] < size:
                    domain.blockResize(storage.path(name), size, libvirt.VIR_DOMAIN_BLOCK_RESIZE_BYTES)
            elif storage.exists(name) and storage.size(name) < size:
                storage.resize(name, size)
        if domain and tags:
            set_note(domain, "machine", tags.model_copy(update={"disk": shape.disk}))

    @remote
    def copy(self, name: str, to: str) -> str:
        return f"{self.storage().copy(name, to)} on {self.name}"

    @remote
    def cut_power(self, node: str) -> None:
        if domain := self.domain(node):
            with _unless_stopped():
                domain.destroy()

    @remote
    def undefine(self, node: str) -> None:
        self.cut_power(node)
        if domain := self.domain(node):  # one that was undefined by hand has gone with its power
            domain.undefineFlags(
                libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE | libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
            )

    @remote
    def _delete(self, names: Collection[str]) -> None:
        storage = self.storage()
        for name in sorted(storage.names().intersection(names), reverse=True):  # an image's mark before its file
            storage.delete(name)

    def delete(self, names: Collection[str]) -> None:
        if names:
            with self.pool_turn:
                self._delete(names)


@contextmanager
def _unless_stopped() -> Iterator[None]:
    try:
        yield
    except libvirt.libvirtError as error:
        if error.get_error_code() not in (libvirt.VIR_ERR_OPERATION_INVALID, libvirt.VIR_ERR_NO_DOMAIN):
            raise

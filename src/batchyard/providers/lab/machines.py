"""VMs on the lab's private libvirtd, or on several."""

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Mapping
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import libvirt

from batchyard import folders
from batchyard.model import layout
from batchyard.model.errors import BatchyardError, InputError, last_lines
from batchyard.model.sites.hypervisors import LabSite
from batchyard.progress import Progress
from batchyard.providers import needs
from batchyard.providers.lab.client import LAB_MASKS, Lab, free_lab_subnet
from batchyard.providers.lab.load import LabReader
from batchyard.providers.lab.locks import LockFile
from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.census import Domain
from batchyard.providers.libvirt.connection import Connection
from batchyard.providers.libvirt.fleet import Fleet
from batchyard.providers.libvirt.hosts import Hosts
from batchyard.providers.libvirt.hypervisor import Capacity, Hypervisor
from batchyard.providers.libvirt.names import Names
from batchyard.providers.protocol import Entry, Means, SiteUnreachableError
from batchyard.providers.stored import Record
from batchyard.tasks import each, polls

_SWITCH = "switch"  # the lab's bridge, which each of several hypervisors has a cable to


def has_kvm() -> bool:
    """Under some hypervisors /dev/kvm opens and guests then hang. The CPU's flags tell the truth."""
    return Path("/dev/kvm").exists() and not {"vmx", "svm"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


class LabHypervisor(Hypervisor):
    """One that is stopped is read from its folder. Number 0 is that of a lab with only one."""

    def __init__(self, lab: Lab, cluster: str, site: LabSite, number: int) -> None:
        name = f"hv{number}" if number else "lab"
        self._lab, self._number, self._share = lab, number, site.hypervisors
        self.daemon = f"hypervisors/{name}" if number else "libvirtd"
        self._folder = lab.folder / self.daemon if number else lab.folder
        self._storage_folder = (self._folder.parent if number and site.shared_storage else self._folder) / "storage"
        self._log = self._folder / "libvirt/libvirtd.log"
        uri = f"qemu+unix:///system?socket={lab.sockets / name if number else lab.sockets}/libvirt-sock"
        pool = "shared" if number and site.shared_storage else "default"
        super().__init__(Connection(uri, name, 30 if number else None), Names(cluster), pool, f"192.168.255.{number}")
        self.volume_owner = os.getuid(), os.getgid()
        # libvirt takes only a network file system for shared.
        self.migration_flags = libvirt.VIR_MIGRATE_UNSAFE * site.shared_storage

    @property
    def is_stopped(self) -> bool:
        return self.daemon not in self._lab.running()

    def power_on(self) -> None:
        """One of several that runs is not waited for: it may be silent, which must block nothing else."""
        if self._number and not self.is_stopped:
            return
        if self.is_stopped:
            for folder in (self._log.parent, self._storage_folder):
                folder.mkdir(parents=True, exist_ok=True)
            self._log.write_text("")
            words = ["hypervisor", str(self._number), _SWITCH] if self._number else ["libvirtd"]
            if self._number:
                self._certify()
            self.connection.close()
            self._lab.spawn(self.daemon, str(self._log.relative_to(self._lab.folder)), *words)
        for _ in polls(60, 0.05):
            try:
                self.connection()
                return
            except SiteUnreachableError:
                if self.is_stopped:
                    break
        raise BatchyardError(f"the lab's libvirtd did not start:\n{last_lines(self._log.read_text(errors='replace'))}")

    def _certify(self) -> None:
        from batchyard import certificates

        if not (seed := self._folder.with_name("seed")).exists():
            folders.store(seed, secrets.token_hex(64))
        secret, names, folder = seed.read_text(), [self.address], folders.private(self._folder / "libvirt/pki")
        (folder / "ca-cert.pem").write_text(certificates.authority(secret))
        for side in ("server", "client"):
            (folder / f"{side}-cert.pem").write_text(certificates.host_certificate(secret, names))
            (folder / f"{side}-key.pem").write_text(certificates.host_key(secret, names))

    def domains(self) -> list[Domain]:
        if not self.is_stopped:
            return super().domains()
        files = [file for file in self._folder.glob("libvirt/etc/qemu/*.xml") if os.access(file, os.R_OK)]
        return [Domain(xml.parse_domain(file.read_text()), running=False) for file in files]

    def network_id(self, name: str) -> str | None:
        return None if self.is_stopped else super().network_id(name)

    def files(self) -> set[str]:
        return {file.name for file in self._storage_folder.glob("*")}

    def capacity(self) -> Capacity:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // self._share
        standing = next(folder for folder in self._storage_folder.parents if folder.exists())
        disk = shutil.disk_usage(standing)
        return Capacity(os.cpu_count() or 1, memory, disk.free, disk.total)

    def cpu(self) -> str | None:
        return super().cpu() if has_kvm() and not self.is_stopped else None

    def hardware(self, cpu: str, *, shared: bool) -> xml.Hardware:
        if has_kvm():
            return xml.Hardware(kvm=True, kernel_arguments=LAB_MASKS, cpu=cpu)
        # With random addresses, QEMU translates libc anew for each process, which then starts three times slower.
        return xml.Hardware(kvm=False, kernel_arguments=f"mitigations=off norandmaps {LAB_MASKS}")

    def _pool_definition(self) -> str | None:
        return xml.pool(self.pool, str(self._storage_folder))

    def link_in(self, name: str, file: Path) -> bool:
        if file.stat().st_dev != self._storage_folder.stat().st_dev or not os.access(file, os.W_OK):
            return False
        (target := self._storage_folder / name).unlink(missing_ok=True)
        target.hardlink_to(file)  # as good as a copy, since nothing writes to an image
        return True

    def start(self, node: str, *, is_head: bool) -> None:
        super().start(node, is_head=is_head)
        if not is_head:  # all share a few cores, and all wait for the head
            self._lab.run("yield", f"/run/{self.daemon}" if self._number else "/run/libvirt", self.names.domain(node))

    def read(self, name: str) -> bytes:
        return file.read_bytes() if (file := self._storage_folder / name).exists() else b""


class LabMachines(Fleet[LabSite]):
    def __init__(self, cluster: str, site: LabSite, means: Means) -> None:
        self._lab, self._several = means.lab, site.hypervisors > 1
        numbers = range(1, site.hypervisors + 1) if self._several else [0]
        self._own = [LabHypervisor(means.lab, cluster, site, number) for number in numbers]
        super().__init__(cluster, site, means, Hosts(self._own))
        self.gateway, self.locks = means.lab, LockFile(means.lab.folder / "locks" / f"{cluster}@lab")
        self._plug = ("bridge", "br0") if self._several else None

    @classmethod
    def discover(cls, given: Mapping[str, Any]) -> list[Entry]:
        return [Entry("hypervisors", 3, "Each is a libvirtd in namespaces of its own, on this machine")]

    def examinations(self) -> Mapping[str, Callable[[], str]]:
        def programs() -> str:
            needs.require("lab")
            return "VMs run with KVM" if has_kvm() else "VMs are emulated, as this CPU offers no KVM"

        return {"programs": programs}

    def free_subnet(self, taken: Collection[IPv4Network]) -> IPv4Network:
        return free_lab_subnet("10.192.0.0/10" if self._several else "10.64.0.0/10", taken)

    def _check_network(self) -> None:
        others = "libvirt" if self._several else "hypervisors/*/libvirt"
        if any(self._lab.folder.glob(f"{others}/etc/qemu/{self._names.record}.xml")):
            raise InputError(
                f"{self.site.source.at('hypervisors')}: {self.cluster} has data in the lab of "
                f"{'one hypervisor' if self._several else 'several'}; rename this cluster, or delete that one"
            )
        super()._check_network()

    def open(self, progress: Progress) -> None:
        self._lab.start(progress, "lab")
        if all(host.is_stopped for host in self._own):
            how = "with KVM" if has_kvm() else "by emulation, as this CPU offers no KVM"
            progress.step("lab", f"VMs run {how}", last=True)
            if self._several:
                self._lab.run("bridge", _SWITCH, "192.168.255.254/24")
        each(self._own, LabHypervisor.power_on)

    def _bring_up_network(self, record: Record) -> None:
        if self._several:
            self._lab.run("bridge", _SWITCH, f"{layout.router(record.subnet)}/{record.subnet.prefixlen}")
        for card in self.site.cards(str(self.site.span(record.subnet).first), record.subnet)[1:]:
            self._lab.run("wire", card.bridge, card.mtu or 1500)
        super()._bring_up_network(record)

    def load_reader(self, host: str) -> LabReader:
        return LabReader(
            host, f"batchyard-{self._lab.sockets.name}/hypervisors/{host}", self.hosts.all[host].capacity()
        )

    def tidy(self) -> None:
        self.open(self.means.progress)
        super().tidy()

    def release(self, *, delete_data: bool) -> None:
        super().release(delete_data=delete_data)
        self.delete_images(self.unused_images())

    def unused_images(self) -> set[str]:
        return set() if any(host.is_stopped for host in self._own) else super().unused_images()

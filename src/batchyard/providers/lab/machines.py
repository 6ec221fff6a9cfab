"""VMs on the lab's private libvirtd."""

import os
import shutil
from collections.abc import Collection, Iterator
from ipaddress import IPv4Network
from pathlib import Path

from batchyard.model.errors import BatchyardError, last_lines
from batchyard.model.site import Site
from batchyard.progress import Progress
from batchyard.providers.lab.client import LAB_MASKS, Lab, free_lab_subnet
from batchyard.providers.lab.locks import LockFile
from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.provider import Domain, Libvirt
from batchyard.providers.protocol import SiteUnreachableError
from batchyard.tasks import polls


def has_kvm() -> bool:
    """Under some hypervisors /dev/kvm opens and guests then hang. The CPU's flags tell the truth."""
    return Path("/dev/kvm").exists() and not {"vmx", "svm"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


class LabMachines(Libvirt):
    def __init__(self, cluster: str, site: Site, lab: Lab) -> None:
        super().__init__(cluster, site, f"qemu+unix:///system?socket={lab.sockets}/libvirt-sock", lab, "lab")
        self._lab = lab
        self.locks = LockFile(lab.folder / "locks" / f"{cluster}@lab")
        self._storage_folder = lab.folder / "storage"

    @property
    def _stopped(self) -> bool:
        return "libvirtd" not in self._lab.running()

    def _domains(self) -> Iterator[Domain]:
        if not self._stopped:
            yield from super()._domains()
            return
        for file in self._lab.folder.glob("libvirt/etc/qemu/*.xml"):
            if os.access(file, os.R_OK):
                yield Domain(xml.parse_domain(file.read_text()), running=False)

    def _foreign_network(self, cluster_id: str | None) -> bool:
        return not self._stopped and super()._foreign_network(cluster_id)

    def _volume_names(self) -> Collection[str]:
        return {file.name for file in self._storage_folder.glob("*")}

    def _host_memory(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def free_subnet(self, taken: Collection[IPv4Network]) -> IPv4Network:
        return free_lab_subnet("10.64.0.0/10", taken)

    def open(self, progress: Progress) -> None:
        self._lab.start(progress, "lab")
        if self._stopped:
            for folder in (self._lab.folder / "libvirt", self._storage_folder):
                folder.mkdir(exist_ok=True)
            (self._lab.folder / "libvirt/libvirtd.log").write_text("")
            self._lab.spawn("libvirtd", "libvirt/libvirtd.log", "libvirtd")
            how = "with KVM" if has_kvm() else "by emulation, as this CPU offers no KVM"
            progress.step("lab", f"VMs run {how}", last=True)
        for _ in polls(60, 0.05):
            try:
                self._connection()
                return
            except SiteUnreachableError:
                if self._stopped:
                    break
        log = (self._lab.folder / "libvirt/libvirtd.log").read_text(errors="replace")
        raise BatchyardError(f"the lab's libvirtd did not start:\n{last_lines(log)}")

    def _hardware(self) -> xml.Hardware:
        if has_kvm():
            return xml.Hardware(kvm=True, kernel_arguments=LAB_MASKS)
        # With random addresses, QEMU translates libc anew for each process, which then starts three times slower.
        return xml.Hardware(kvm=False, kernel_arguments=f"mitigations=off norandmaps {LAB_MASKS}")

    def _pool_definition(self) -> str | None:
        return xml.pool(self._site.storage_pool, str(self._storage_folder))

    def _volume_owner(self) -> tuple[int, int] | None:
        return os.getuid(), os.getgid()

    def _copy_in(self, name: str, file: Path) -> None:
        target = self._storage_folder / name
        target.unlink(missing_ok=True)
        if file.stat().st_dev == self._storage_folder.stat().st_dev and os.access(file, os.W_OK):
            target.hardlink_to(file)  # as good as a copy, since nothing writes to an image
        else:
            shutil.copyfile(file, target)

    def start(self, node: str) -> None:
        super().start(node)
        if node != self._record.head:  # all share a few cores, and all wait for the head
            self._lab.run("yield", self._domain_name(node))

    def console(self, node: str) -> str:
        file = self._storage_folder / self._disk(node, "console")
        return file.read_text(errors="replace") if file.exists() else ""

    def release(self, *, delete_data: bool) -> None:
        super().release(delete_data=delete_data)
        self.delete_images(self.unused_images())

    def unused_images(self) -> set[str]:
        return set() if self._stopped else super().unused_images()

"""`provider: libvirt`: the way to a site's own hosts, and what `site check` asks of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import parse_qs, urlsplit

from batchyard.model.errors import InputError
from batchyard.model.schema import shown_size
from batchyard.model.sites.hypervisors import LibvirtSite
from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.connection import Connection
from batchyard.providers.libvirt.fleet import Fleet
from batchyard.providers.libvirt.hosts import Hosts
from batchyard.providers.libvirt.hypervisor import Hypervisor
from batchyard.providers.libvirt.names import Names
from batchyard.providers.protocol import Entry, Means, SiteUnreachableError
from batchyard.ssh.gateway import Bastion


class Libvirt(Fleet[LibvirtSite]):
    def __init__(self, cluster: str, site: LibvirtSite, means: Means) -> None:
        hosts = Hosts(
            Hypervisor(
                Connection(host.uri, host.name, site.timeout),
                Names(cluster),
                host.storage_pool or site.storage_pool,
                host.address,
            )
            for host in site.hosts
        )
        super().__init__(cluster, site, means, hosts, site.image_repository)
        self._plug = ("bridge", site.bridge) if site.bridge else ("network", site.network) if site.network else None
        self._shares_network, self._tls = not site.is_managed, site.migration_tls
        # On a bridge, a hypervisor need have no address of the guests' network, and they are in reach as it is.
        behind = [] if site.bridge else [host.ssh for host in site.hosts if host.ssh]
        if through := [site.gateway] if site.gateway else behind:
            self.gateway = Bastion(*through)

    @classmethod
    def discover(cls, given: Mapping[str, Any]) -> list[Entry]:
        from batchyard.providers.libvirt.discover import discover

        return discover(given)

    def shell_on(self, host: str) -> list[str]:
        found = next(each for each in self.site.hosts if each.name == host)
        if found.ssh:
            keys = parse_qs(urlsplit(found.uri).query).get("keyfile", ())
            return ["ssh", "-T", *(word for key in keys for word in ("-i", key)), "--", found.ssh]
        if urlsplit(found.uri).hostname:
            raise InputError(f"{host} is reached as {found.uri}, and to run a program there takes qemu+ssh")
        return ["sh", "-c"]

    def _examine_host(self, name: str) -> str:
        host = self.hosts.all[name]
        try:
            capacity, cpu = host.capacity(), host.cpu()
        except SiteUnreachableError as error:
            self.hosts.silent[name] = str(error)
            raise SiteUnreachableError(
                f"{error}\nCheck the URI. For a host with no libvirt: batchyard site prepare {self.site.name}"
            ) from None
        disk = (
            "its pool is still to be made"
            if capacity.free_disk is None
            else f"{shown_size(capacity.free_disk)} of disk free"
        )
        how = f"KVM, as {xml.cpu_name(cpu)}" if cpu else "no KVM, so guests are emulated and slow"
        return f"{capacity.cpus} cores, {shown_size(capacity.memory)} of memory, {disk}; {how}"

    def _examine_network(self) -> str:
        self._check_network()
        return f"the {self._plug[0]} {self._plug[1]}" if self._plug else "each cluster gets a libvirt network"

    def examinations(self) -> Mapping[str, Callable[[], str]]:
        def cpu() -> str:
            return f"guests get {xml.cpu_name(model)}" if (model := self.common_cpu()) else "guests get Nehalem"

        hosts: dict[str, Callable[[], str]] = {
            f"hypervisor {name}": partial(self._examine_host, name) for name in self.hosts.all
        }
        return hosts | ({"CPU model": cpu} if len(hosts) > 1 else {}) | {"network": self._examine_network}

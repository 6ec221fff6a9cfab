"""The connections that cross the edge of a cluster's network, for whoever keeps the site's firewall."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from batchyard.model.checks import Port, Reaches
from batchyard.model.errors import listed
from batchyard.model.site import RemoteSite, Site
from batchyard.model.sites.hypervisors import LibvirtSite
from batchyard.model.wanted import Wanted


class Flow(NamedTuple):
    source: str
    target: str
    ports: str
    purpose: str


def _of_the_site(site: Site) -> Iterator[Flow]:
    if not isinstance(site, RemoteSite):
        return
    you = listed(map(str, site.ssh_from)) or "administrators"
    if site.gateway:
        yield Flow("administrators", site.gateway, "22/tcp", "the gateway")
    if isinstance(site, LibvirtSite):
        yield Flow(
            "administrators", listed((host.name for host in site.hosts), 3), "22/tcp", "libvirt, or its own port"
        )
        if len(site.hosts) > 1:
            yield Flow("hypervisors", "hypervisors", "49152-49215/tcp", "live migration")
        if not (site.bridge or site.gateway):  # the nodes are reached through their hypervisor
            return
    yield Flow(site.gateway or you, "all nodes", "22/tcp", "batchyard")


def flows(site: Site, pools: Mapping[str, Wanted]) -> list[Flow]:
    """`pools` has what a node of each wants."""
    inward: dict[tuple[str, str, str], list[str]] = {}
    outward: dict[tuple[str, str, str], list[str]] = {}
    for pool, wanted in pools.items():
        for port in (port for port in wanted.checks_of(Port) if port.guests):
            guests = listed("anybody" if not network.prefixlen else str(network) for network in port.guests)
            inward.setdefault((guests, f"{port.ports}/{port.protocol}", port.purpose), []).append(pool)
        for each in wanted.checks_of(Reaches):
            ports = ", ".join(f"{each.ports}/{protocol}" for protocol in each.protocol.split(", "))
            outward.setdefault((each.host, ports, each.purpose), []).append(pool)

    def nodes(names: list[str]) -> str:
        return "all nodes" if pools.keys() <= set(names) else listed(dict.fromkeys(names))

    return [
        *_of_the_site(site),
        *(Flow(guests, nodes(names), ports, purpose) for (guests, ports, purpose), names in inward.items()),
        *(Flow(nodes(names), host, ports, purpose) for (host, ports, purpose), names in outward.items()),
    ]

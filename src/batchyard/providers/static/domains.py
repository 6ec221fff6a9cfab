"""Finds running libvirt domains by name, and their addresses. It changes nothing there."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv4Network
from itertools import count
from xml.etree import ElementTree

import libvirt

from batchyard.model.errors import InputError
from batchyard.model.layout import mac_address, pool_of
from batchyard.providers.libvirt.connection import Connection, remote

_SOURCES = ("LEASE", "AGENT", "ARP")


class Domains:
    def __init__(self, uri: str, seconds: float) -> None:
        self.connection = Connection(uri, uri, seconds)

    @remote
    def matching(self, patterns: Mapping[str, str], subnet: IPv4Network) -> dict[str, list[str]]:
        """The addresses by pool, in the natural order of the domains' names."""
        found: dict[str, list[str]] = {pool: [] for pool in patterns}
        domains = self.connection().listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_RUNNING)
        for domain in sorted(domains, key=lambda domain: (len(domain.name()), domain.name())):
            pools = [pool for pool, pattern in patterns.items() if fnmatchcase(domain.name(), pattern)]
            if len(pools) > 1:
                raise InputError(f"the domain {domain.name()} matches the patterns of both {pools[0]} and {pools[1]}")
            if pools and (address := _address(domain, subnet)):
                found[pools[0]].append(address)
        return found


def _address(domain: "libvirt.virDomain", subnet: IPv4Network) -> str | None:
    for source in _SOURCES:
        with suppress(libvirt.libvirtError):  # it may have no agent
            interfaces = domain.interfaceAddresses(getattr(libvirt, f"VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_{source}"))
            for entry in (entry for interface in interfaces.values() for entry in interface["addrs"] or ()):
                if entry["type"] == libvirt.VIR_IP_ADDR_TYPE_IPV4 and IPv4Address(entry["addr"]) in subnet:
                    return str(entry["addr"])
    for mac in ElementTree.fromstring(domain.XMLDesc()).iterfind("devices/interface/mac"):
        address = IPv4Address(bytes.fromhex((text := mac.get("address", "")).replace(":", ""))[2:])
        if mac_address(str(address)) == text and address in subnet:
            return str(address)
    return None


def named(found: Mapping[str, Collection[str]], known: Mapping[str, str]) -> dict[str, str]:
    """A machine keeps the node's name that it has. A new one gets its pool's lowest free one."""
    nodes, used = dict(known), set(known.values())
    for pool, addresses in found.items():
        taken = {node for node in known if pool_of(node) == pool}
        free = (node for number in count(1) if (node := f"{pool}-{number}") not in taken)
        nodes |= {next(free): address for address in addresses if address not in used}
    return nodes

"""A new site file for libvirt, from what its hypervisors say."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network
from typing import Any
from xml.etree import ElementTree

import libvirt

from batchyard.model.errors import listed
from batchyard.model.schema import validated
from batchyard.model.sites.hypervisors import Host
from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.connection import Connection, remote
from batchyard.providers.protocol import Entry, SiteUnreachableError
from batchyard.providers.stored import Record
from batchyard.tasks import each

_LOCAL = "qemu:///system"


@dataclass(frozen=True)
class _Offer:
    pools: dict[str, int]  # with their free bytes
    networks: set[str]
    bridges: set[str]
    subnets: list[IPv4Network]


class _Asked:
    def __init__(self, host: Host) -> None:
        self.connection = Connection(host.uri, host.name, 10)

    @remote
    def offer(self) -> _Offer:
        opened = self.connection()
        kinds = ("DIR", "FS", "NETFS")
        of_files = sum(getattr(libvirt, f"VIR_CONNECT_LIST_STORAGE_POOLS_{kind}") for kind in kinds)
        pools = {pool.name(): pool.info()[3] for pool in opened.listAllStoragePools(of_files)}
        networks = {network.name(): ElementTree.fromstring(network.XMLDesc()) for network in opened.listAllNetworks()}
        interfaces = []
        with suppress(libvirt.libvirtError):  # not every libvirtd has that driver
            interfaces = [ElementTree.fromstring(interface.XMLDesc()) for interface in opened.listAllInterfaces()]
        own = {
            bridge.get("name")
            for network in networks.values()
            if network.find("ip") is not None
            for bridge in network.iter("bridge")
        }
        subnets = [
            IPv4Network(f"{ip.get('address')}/{ip.get('prefix') or ip.get('netmask') or 24}", strict=False)
            for part in (*networks.values(), *interfaces)
            for ip in part.iter("ip")
            if "." in ip.get("address", "")
        ]
        notes = (xml.parse_domain(domain.XMLDesc()).record for domain in opened.listAllDomains())
        subnets += [Record.read(text, self.connection.host).subnet for text in notes if text]
        bridges = {each.get("name", "") for each in interfaces if each.get("type") == "bridge"} - own
        return _Offer(pools, {name for name in networks if not name.startswith("batchyard.")}, bridges, subnets)


def _offer_of(uri: str) -> _Offer:
    asked = _Asked(validated(Host, uri, lambda *_: "uri"))
    try:
        return asked.offer()
    finally:
        asked.connection.close()


def discover(given: Mapping[str, Any]) -> list[Entry]:
    named = given.get("hypervisors") or given.get("uri")
    uris = [named] if isinstance(named, str) else named or [_LOCAL]
    try:
        offers = each(uris, _offer_of)
    except SiteUnreachableError:
        if named:
            raise
        uris, offers = [], [_Offer({}, set(), set(), [])]
    pools = sorted(set.intersection(*(set(offer.pools) for offer in offers)), key=lambda pool: -offers[0].pools[pool])
    bridges, networks = (
        sorted(set.intersection(*(getattr(o, key) for o in offers))) for key in ("bridges", "networks")
    )
    pool = "default" if "default" in pools or not pools else pools[0]
    entries = [
        Entry(
            "hypervisors", uris or None, "The hosts, each as a libvirt URI", ["qemu+ssh://admin@hv1.example.org/system"]
        ),
        Entry("storage_pool", pool, f"Found: {listed(pools)}" if pools else "None was found, so this one will be made"),
    ]
    if len(uris) > 1 or {"bridge", "network"} & given.keys():
        found = f"Found: {listed(bridges) or 'none'}. Or name a libvirt network ({listed(networks) or 'none found'})"
        only = bridges[0] if len(bridges) == 1 and "network" not in given else None
        return [
            *entries,
            Entry("bridge", only, f"A bridge that joins all hosts. {found}", "br0"),
            Entry("subnet", None, "Its subnet", "10.10.6.0/24"),
            Entry("addresses", None, "The part of it that nothing else uses", "10.10.6.50-10.10.6.99"),
            Entry("router", None, "The way out, if nodes are to have one", "10.10.6.1"),
        ]
    free = (
        net
        for net in IPv4Network("10.20.0.0/14").subnets(new_prefix=22)
        if not any(map(net.overlaps, offers[0].subnets))
    )
    return [*entries, Entry("subnet", str(next(free)), "The cluster gets a network of its own there, behind NAT")]

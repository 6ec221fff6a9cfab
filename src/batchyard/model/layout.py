"""Decides which nodes a cluster has, and their addresses."""

import re
from collections.abc import Collection, Iterable, Mapping
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator
from pydantic_core import CoreSchema, core_schema

from batchyard.model.cluster import Pool

_ADDRESS = r"\d+(?:\.\d+){3}"


def _network(text: object) -> IPv4Network:
    try:
        interface = IPv4Interface(str(text).strip())
    except ValueError:
        raise ValueError(f"{text!r:.60} is not a network, such as 10.10.6.0/24") from None
    if interface.ip != interface.network.network_address:
        raise ValueError(f"{interface} is one address in a network; write {interface.network}")
    return interface.network


def _subnet(network: IPv4Network) -> IPv4Network:
    if network.prefixlen > 30:
        raise ValueError(f"{network} has no room for a node; give the length of its prefix, as in 10.10.6.0/24")
    return network


Network = Annotated[IPv4Network, BeforeValidator(_network)]
Subnet = Annotated[Network, AfterValidator(_subnet)]


def port_range(text: object) -> str:
    ends = re.fullmatch(r"\s*(\d{1,5})\s*(?:[-:]\s*(\d{1,5})\s*)?", str(text))
    if not ends or not 0 < int(ends[1]) <= int(ends[2] or ends[1]) < 65536:
        raise ValueError(f"{text!r:.60} is neither a port nor a range of ports, such as 8443 or 9000-9100")
    return "-".join(dict.fromkeys(str(int(end)) for end in ends.groups() if end))


Networks = Annotated[
    tuple[Network, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or ())
]


class Span(NamedTuple):
    """A range of addresses, written as FIRST-LAST."""

    first: IPv4Address
    last: IPv4Address

    @classmethod
    def parse(cls, text: object) -> "Span":
        if isinstance(text, Span):
            return text
        if not (ends := re.fullmatch(rf"\s*({_ADDRESS})\s*[-\u2013]\s*({_ADDRESS})\s*", str(text))):
            raise ValueError(f"{text!r:.60} is not a range of addresses, such as 10.10.6.50-10.10.6.99")
        if (span := cls(IPv4Address(ends[1]), IPv4Address(ends[2]))).size == 0:
            raise ValueError(f"the range {span} ends before it begins")
        return span

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.parse)

    @property
    def size(self) -> int:
        return max(int(self.last) - int(self.first) + 1, 0)

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"


def members(pools: Iterable[Pool], existing: Collection[str]) -> list[str]:
    """The nodes that exist in a pool's slots, topped up from the lowest free slot to its least count."""
    names = []
    for pool in pools:
        slots = pool.slots
        lacking = pool.count[0] - sum(slot in existing for slot in slots)
        for slot in slots:
            if slot in existing:
                names.append(slot)
            elif lacking > 0:
                names.append(slot)
                lacking -= 1
    return names


def pool_of(node: str) -> str:
    return node.rpartition("-")[0]


def in_natural_order(nodes: Iterable[str]) -> list[str]:
    """`worker-2` before `worker-10`."""
    return sorted(nodes, key=lambda node: (pool_of(node), len(node), node))


def usable(subnet: IPv4Network) -> Span:
    """All but the network's own address, its router's and its broadcast address."""
    return Span(subnet.network_address + 2, subnet.broadcast_address - 1)


def router(subnet: IPv4Network) -> IPv4Address:
    return subnet[1]


def assign_addresses(
    nodes: Iterable[str], span: Span, held: Mapping[str, str], others: Collection[str] = ()
) -> dict[str, str]:
    """A node keeps the address that it holds. A new one gets the lowest that is free, or is left out if none is."""
    taken = {*held.values(), *others}
    free = (address for index in range(span.size) if (address := str(span.first + index)) not in taken)
    return {node: given for node in nodes if (given := held.get(node) or next(free, None))}


MAC_PREFIX = "02:ff:"


def mac_address(address: str) -> str:
    return MAC_PREFIX + IPv4Address(address).packed.hex(":")

"""Decides which nodes a cluster has, and their addresses."""

from collections.abc import Collection, Iterable, Mapping
from ipaddress import IPv4Address, IPv4Network

from batchyard.model.cluster import Pool

_RESERVED = 3  # the network, its router and its broadcast address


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


def capacity(subnet: IPv4Network) -> int:
    return max(subnet.num_addresses - _RESERVED, 0)


def router(subnet: IPv4Network) -> IPv4Address:
    return subnet[1]


def assign_addresses(nodes: Iterable[str], subnet: IPv4Network, held: Mapping[str, str]) -> dict[str, str]:
    """A node keeps the address that it holds. A new one gets the lowest that is free."""
    taken = set(held.values())
    free = (address for index in range(capacity(subnet)) if (address := str(subnet[2 + index])) not in taken)
    return {node: held.get(node) or next(free) for node in nodes}


def mac_address(address: str) -> str:
    return "02:ff:" + IPv4Address(address).packed.hex(":")

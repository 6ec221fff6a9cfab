"""Gives each site of a cluster its subnet, and each node its address."""

from collections.abc import Collection, Mapping, Sequence
from ipaddress import IPv4Address, IPv4Network
from itertools import combinations
from typing import Any

from batchyard.lifecycle.sites import Sites
from batchyard.model import layout
from batchyard.model.errors import InputError, listed
from batchyard.providers.protocol import NoRoomError, Observation, Provider, SiteUnreachableError
from batchyard.providers.stored import Record


def subnet_at(
    provider: Provider[Any], seen: Observation, recorded: IPv4Network | None, beside: Collection[IPv4Network] = ()
) -> IPv4Network:
    """It stays while the cluster has machines there."""
    if recorded and (seen.machines or seen.unknown):
        return recorded
    declared: IPv4Network | None = provider.site.subnet
    if recorded and provider.site.embedded:
        return declared or recorded
    return declared or provider.free_subnet([*seen.other_subnets.values(), *beside])


def addresses_at(
    provider: Provider[Any], seen: Observation, subnet: IPv4Network, nodes: Sequence[str], recorded: Mapping[str, str]
) -> dict[str, str]:
    site, standing = provider.site, {*seen.machines, *seen.unknown}
    held = {node: machine.tags.address for node, machine in seen.machines.items()}
    held |= {node: recorded[node] for node in seen.unknown if node in recorded}
    if site.borrows:
        given = {**seen.offered, **held}
        if lacking := [node for node in nodes if node not in given]:
            raise NoRoomError(f"{site.source.at('machines')}: the site has no machine for {listed(lacking)}")
        return {node: given[node] for node in nodes}
    span, taken = site.span(subnet), {*seen.taken, *held.values()}
    for node in nodes:
        address = recorded.get(node) if node not in standing else None
        if address and address not in taken and span.first <= IPv4Address(address) <= span.last:
            held[node] = address
    given = layout.assign_addresses(nodes, span, held, seen.taken)
    if len(given) < len(nodes):
        raise NoRoomError(
            f"{site.source.at('addresses' if site.addresses else 'subnet')}: {site.addresses or subnet} is too small "
            f"for {len(nodes)} nodes, counting those to remove{' and those of other clusters' * bool(seen.taken)}"
        )
    return given


def laid_out(sites: Sites, record: Record | None, nodes: Sequence[str]) -> dict[str, Any]:
    """The record's fields for these nodes."""
    groups, home = sites.by_site(nodes), sites.home_name
    before = {home: record.subnet, **record.subnets} if record else {}
    recorded = record.addresses if record else {}
    subnets: dict[str, IPv4Network] = {}
    addresses: dict[str, str] = {}
    for name in dict.fromkeys([home, *sorted(sites.seen), *groups, *before]):
        if seen := sites.seen.get(name):
            subnets[name] = subnet_at(sites.at(name), seen, before.get(name), subnets.values())
            addresses |= addresses_at(sites.at(name), seen, subnets[name], groups.get(name, []), recorded)
        elif name in before and set(groups.get(name, ())) <= recorded.keys():
            subnets[name] = before[name]
            addresses |= {node: recorded[node] for node in groups.get(name, ())}
        elif name in groups:
            raise SiteUnreachableError(sites.silent[name])
    for (one, its), (other, theirs) in combinations(subnets.items(), 2):
        if its.overlaps(theirs):
            raise InputError(
                f'{sites.at(other).site.source.at("subnet")}: {theirs} overlaps {its}, the subnet at "{one}"'
            )
    own = subnets.pop(home)
    return {
        "subnet": own,
        "subnets": subnets,
        "addresses": {node: addresses[node] for node in nodes},
        "away": {node: name for name, group in groups.items() if name != home for node in group},
        "neighbours": tuple(subnet for name, subnet in subnets.items() if not sites.at(name).site.tunnel),
    }

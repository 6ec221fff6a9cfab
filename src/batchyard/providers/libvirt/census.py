"""Makes one picture of a cluster from what each hypervisor lists. Plain data in, plain data out."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from batchyard.model.errors import InputError
from batchyard.providers.libvirt.names import Names
from batchyard.providers.libvirt.xml import Definition
from batchyard.providers.protocol import Machine
from batchyard.providers.stored import Placement, Record, Tags


@dataclass(frozen=True)
class Domain:
    definition: Definition
    running: bool
    paused: bool = False
    persistent: bool = True


class Copy(NamedTuple):
    host: str
    tags: Tags
    domain: Domain


@dataclass
class Census:
    domains: Mapping[str, Sequence[Domain]]  # of each host that answers
    record: Record | None = None  # the newest, with the nodes where they really are
    records: dict[str, Record] = field(default_factory=dict)  # each host's own
    others: dict[str, Record] = field(default_factory=dict)  # of other clusters
    machines: dict[str, Machine] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)
    strays: list[Copy] = field(default_factory=list)  # from before a fencing, or left by a migration
    stalled: list[str] = field(default_factory=list)  # paused by a migration that was cut short
    settled: list[str] = field(default_factory=list)  # whose migration is over, for better or worse

    @property
    def placement(self) -> Placement:
        return self.record.placement if self.record else Placement()


def _renamed(placement: Placement, names: Mapping[str, str]) -> Placement:
    hosts, moving = (
        {node: names.get(host, host) for node, host in each.items()} for each in (placement.hosts, placement.moving)
    )
    return placement.model_copy(update={"hosts": hosts, "moving": moving})


def _read_records(found: Census, names: Names) -> None:
    everywhere = [
        (host, Record.read(text, f"the domain {domain.definition.name} on {host}"))
        for host, domains in found.domains.items()
        for domain in domains
        if (text := domain.definition.record)
    ]
    for host, record in sorted(everywhere, key=lambda pair: pair[1].generation):
        if record.cluster == names.cluster:
            found.record = found.records[host] = record
        else:
            found.others[record.cluster] = record
    if not (newest := found.record):
        return
    for host, record in list(found.records.items()):
        if record.cluster_id != newest.cluster_id:
            if record.disks or record.volumes:
                raise InputError(f"{host} has another cluster named {names.cluster}; take one of the two down first")
            del found.records[host]
    # The site file may call a host by a new name.
    former = {record.here: host for host, record in found.records.items() if record.generation == newest.generation}
    found.record = newest.model_copy(update={"placement": _renamed(newest.placement, former)})


def _copies(found: Census, record: Record, names: Names) -> dict[str, list[Copy]]:
    copies: defaultdict[str, list[Copy]] = defaultdict(list)
    for host, domains in found.domains.items():
        for domain in domains:
            name, text = domain.definition.name, domain.definition.tags
            if text and record.cluster_id in text:
                copy = Copy(host, tags := Tags.read(text, f"the domain {name} on {host}"), domain)
                if name == names.domain(tags.node):  # a clone carries the same tags
                    is_stray = tags.life < record.placement.lives.get(tags.node, 0)
                    (found.strays if is_stray else copies[tags.node]).append(copy)
    return copies


def _silence(host: str, listed: Collection[str], fenced: Collection[str]) -> str:
    if host not in listed:
        return f"it is on {host}, which the site file no longer lists"
    return f"its volumes are on {host}, which is fenced" if host in fenced else f"its hypervisor {host} does not answer"


def census(names: Names, domains: Mapping[str, Sequence[Domain]], listed: Collection[str]) -> Census:
    _read_records(found := Census(domains), names)
    if not (record := found.record):
        return found
    placement, copies = record.placement, _copies(found, record, names)
    hosts, moving = dict(placement.hosts), dict(placement.moving)
    for node in {*hosts, *copies}:
        ends = [host for host in (hosts.get(node), moving.get(node)) if host]
        silent = [host for host in ends if host not in domains]
        # A migration defines the domain at its goal only when all has arrived there.
        ranked = sorted(
            copies.get(node, ()),
            key=lambda copy: (
                copy.domain.running and not copy.domain.paused,
                copy.domain.persistent,
                copy.domain.running,
                copy.host == moving.get(node),
                copy.host == hosts.get(node),
            ),
        )
        best = ranked[-1] if ranked else None
        if silent and not (best and best.domain.running and not best.domain.paused):
            found.unknown[node] = _silence(silent[0], listed, placement.fenced)
            continue
        if best:
            found.machines[node] = Machine(best.tags, "running" if best.domain.running else "stopped", best.host)
            if best.host == moving.get(node):
                moving[node] = hosts[node]
            hosts[node] = best.host
        if node in moving and not silent:
            found.settled.append(node)
            found.strays += [copy for copy in ranked[:-1] if copy.host in ends]
            found.stalled += [node] if best and best.domain.paused else []
    placement = placement.model_copy(update={"hosts": hosts, "moving": moving})
    found.record = record.model_copy(update={"placement": placement})
    return found


def is_quorate(answering: Collection[str], listed: Collection[str], fenced: Collection[str]) -> bool:
    """Most of the hosts, so that one of them has the newest record. Of two, one must do."""
    voters = set(listed).difference(fenced).union(answering)
    return 2 * len(answering) > len(voters) or (len(voters) == 2 and bool(answering))

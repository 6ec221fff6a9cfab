"""Decides which machines to make, start and remove, and refuses what cannot work. It creates nothing."""

from collections.abc import Collection
from dataclasses import dataclass

from batchyard.converge.compare import Change
from batchyard.lifecycle import images, standby
from batchyard.lifecycle.deploys import load_deploys
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import MACHINE
from batchyard.model.errors import InputError, listed
from batchyard.model.layout import in_natural_order
from batchyard.model.schema import shown_size
from batchyard.providers.protocol import Shape
from batchyard.tasks import pause


@dataclass(frozen=True)
class Decision:
    only: Collection[str] | None
    nodes: list[str]  # to converge, each after those that it may wait for
    servers: list[str]  # outside the limit, but with a ledger or lists of members to keep
    create: dict[str, Shape]
    start: list[str]
    grow: dict[str, str]
    remove: list[str]
    notes: list[str]
    unknown: list[str]  # chosen, but left alone
    lacking: list[str]  # files that the site has yet to supply
    outdated: dict[str, str]  # why standby workers are to be removed

    @property
    def refusal(self) -> InputError | None:
        return InputError("\n".join(self.lacking)) if self.lacking else None

    def machine_changes(self, node: str) -> list[Change]:
        grown = [Change(MACHINE, "grow", self.grow[node])] if node in self.grow else []
        if shape := self.create.get(node):
            cores = f"{shape.cpus} core{'s' * (shape.cpus > 1)}"
            return [Change(MACHINE, "create", f"{cores}, {shown_size(shape.memory)}, {shape.address}"), *grown]
        if node in self.remove:
            return [Change(MACHINE, "destroy", self.outdated.get(node, "no longer a member"))]
        return [*grown, Change(MACHINE, "start")] if node in self.start else grown


def decide(
    live: LiveCluster,
    only: Collection[str] | None = None,
    *,
    remove: Collection[str] = (),
    replacing: Collection[str] = (),
) -> Decision:
    """With `only`, it removes just the machines named. With `replacing`, it decides as if those were gone already."""
    _refuse_moves(live)
    members = _in_order(live)
    for node in only or ():
        live.require_known(node)
    chosen = set(members if only is None else only)
    if live.state(live.head) == "unknown":
        raise live.unknown_error(live.head)
    nodes = [node for node in members if node in chosen and live.state(node) != "unknown"]
    if live.head not in chosen and live.state(live.head) != "running":
        raise InputError(
            f"{listed(nodes) or 'workers'} cannot come up without {live.head}, which is {live.state(live.head)}; "
            "run: batchyard up"
        )
    servers = [
        node
        for node in members
        if node not in chosen and live.state(node) == "running" and (node == live.head or has_members(live, node))
    ]
    create = {node: shape_of(live, node) for node in nodes if live.state(node) == "absent" or node in replacing}
    start = [node for node in nodes if live.state(node) == "stopped" and node not in create]
    grow = {node: what for node in nodes if (what := _grows(live, node))}
    for profile in dict.fromkeys(live.blueprint.slots[node] for node in nodes):
        load_deploys(live.blueprint.folder, profile.deploys)
    if create or start:
        live.sites.check(list(create.values()), start)
    lacking = list(live.supplies.lacking)
    vendors = [(live.blueprint.slots[node].vendor_image, node) for node, *_ in images.by_label(live, create).values()]
    for vendor, node in {
        vendor: node for vendor, node in vendors if vendor and images.needs_baking(live, node)
    }.items():
        try:
            images.check_origin(live.sites.of(node), vendor)
        except InputError as error:
            lacking.append(str(error))
    notes = _pending(live, [node for node in nodes if node not in create]) + live.renderer.misspelt_overrides()
    kept = live.blueprint.leased.union(standby.standing_by(live))
    surplus = [node for node in live.surplus if (only is None and node not in kept) or node in remove]
    unknown = [node for node in live.observation.unknown if node in chosen or node in surplus]
    removable = [node for node in surplus if live.state(node) != "unknown"]
    notes += [*live.observation.problems, *crowded(live), *_trespassing(live)]
    return Decision(
        only, nodes, servers, create, start, grow, removable, notes, unknown, lacking, standby.outdated(live)
    )


def crowded(live: LiveCluster) -> list[str]:
    """Machines that were made before their pools were to stay apart. `up` moves none."""
    together: dict[tuple[str, str, str], list[str]] = {}
    for node, machine in live.observation.machines.items():
        profile = live.blueprint.slots.get(node)
        if profile and profile.pool.group and not profile.site.has_containers:
            together.setdefault((profile.site.name, machine.host, profile.pool.group), []).append(node)
    return [
        f"{listed(nodes)} are to stay apart, but share {host}. Move one with: batchyard migrate {nodes[-1]} HOST"
        for (_, host, _), group in together.items()
        if len(nodes := in_natural_order(group)) > 1
    ]


def _trespassing(live: LiveCluster) -> list[str]:
    """Machines that were made before their hosts got policies."""
    return [
        f"{node} is not leased, so it would not make way for the owner of {machine.host}. "
        f"Move it with: batchyard migrate {node} HOST"
        for node, machine in live.observation.machines.items()
        if machine.host in getattr(live.sites.of(node).site, "lent", ()) and node not in live.blueprint.leased
    ]


def has_members(live: LiveCluster, node: str) -> bool:
    """Whether the node keeps a list of other nodes."""
    return any(resource.phase == "join" for resource in live.wanted(node).resources.values())


def shape_of(live: LiveCluster, node: str) -> Shape:
    member = live.topology.nodes[node]
    pool = member.profile.pool
    size = pool.cpus, pool.memory, pool.disk
    return Shape(node, member.address, *size, member.profile.volumes, pool.group, pool.gpus, live.lent_host(node))


def _in_order(live: LiveCluster) -> list[str]:
    """The head, then the other servers, then the rest. This runs every recipe, so their faults show here."""
    needed: set[str] = set()
    for node in live.topology.nodes:
        needed.update(need.node for needs in live.wanted(node).needs.values() for need in needs)
        pause(0)  # for the connections that are being made
    return sorted(live.topology.nodes, key=lambda node: (node != live.head, node not in needed))


def _refuse_moves(live: LiveCluster) -> None:
    seen = live.observation
    if seen.record and seen.record.head != live.head:
        raise InputError(
            f"{live.blueprint.cluster.source.at()}: the homes and secrets of {live.name} are on {seen.record.head}, "
            f"but this inventory makes {live.head} the head.\nKeep the head's pool and its name, or start afresh "
            f"with: batchyard down --delete-data {live.name}"
        )
    for pool in live.blueprint.cluster.pools:
        if (had := live.names.stencils.get(pool.name)) != live.blueprint.stencils.get(pool.name, had):
            raise InputError(
                f"{pool.source.at()}: the machines of pool {pool.name} are named as {had}, and the scheduler "
                "knows them so.\nTo change names.pattern or names.domain, first run: batchyard down"
            )
    for name, here in live.sites.seen.items():
        site, subnet = live.sites.at(name).site, live.topology.subnets[name]
        if site.subnet not in (None, subnet):
            raise InputError(
                f"{site.source.at('subnet')}: {live.name} runs on {subnet}; to change that, first run: batchyard down"
            )
        if any(each.tags.wiring.partition("/")[0] != site.wiring.partition("/")[0] for each in here.machines.values()):
            raise InputError(
                f"{site.source.at('vlan')}: {live.name} runs in another VLAN; to change that, first run: batchyard down"
            )
        for other, taken in here.other_subnets.items():
            if taken.overlaps(subnet):
                raise InputError(
                    f"{site.source.at('subnet')}: the subnet {subnet} overlaps {taken}, which the cluster {other} has"
                )
        for node in here.machines.keys() & live.topology.nodes.keys():
            if (profile := live.blueprint.slots[node]).site.name != name:
                raise InputError(
                    f'{profile.pool.source.at()}: {node} runs at "{name}", and no machine moves between sites.\n'
                    f'For workers at "{profile.site.name}", give the pool a new name.'
                )


def _grows(live: LiveCluster, node: str) -> str:
    """Which of its disks are to be larger. One that is to be smaller is refused."""
    profile, machine, record = live.blueprint.slots[node], live.observation.machines.get(node), live.observation.record
    if profile.site.borrows:
        return ""
    disks = {"system disk": (machine.tags.disk, profile.pool.disk)} if machine else {}
    for name, size in profile.volumes.items():
        disks[f"volume {name}"] = (record.sizes.get(f"{node}.{name}", size) if record else size), size
    for what, (has, wants) in disks.items():
        if wants < has:
            raise InputError(
                f"{profile.pool.source.at()}: the {what} of {node} has {shown_size(has)}, and cannot shrink to "
                f"{shown_size(wants)}: that could lose its data"
            )
    return ", ".join(f"{what} to {shown_size(wants)}" for what, (has, wants) in disks.items() if wants > has)


def _pending(live: LiveCluster, nodes: list[str]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for node, what in images.outdated(live, nodes).items():
        if "volumes" in what:
            raise InputError(
                f"{node} was made without a volume that its pool now has, so its data would land on a disk that does "
                "not last.\nA machine gets its volumes when it is made: run batchyard upgrade"
            )
        groups.setdefault(what, []).append(node)
    return [
        f"An upgrade is pending: a new {what} for {listed(group)}. Roll it out with: batchyard upgrade"
        for what, group in groups.items()
    ]

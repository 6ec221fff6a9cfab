"""Decides which machines to make, start and remove, and refuses what cannot work. It creates nothing."""

from collections.abc import Collection
from dataclasses import dataclass

from batchyard.converge.compare import Change
from batchyard.images.order import Order, check_vendor_image
from batchyard.lifecycle.deploys import load_deploys
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import MACHINE
from batchyard.model.errors import InputError, listed
from batchyard.model.schema import shown_size
from batchyard.providers.protocol import Shape


@dataclass(frozen=True)
class Decision:
    nodes: list[str]  # to converge, each after those that it may wait for
    servers: list[str]  # outside the limit, but with a ledger or lists of members to keep
    create: dict[str, Shape]
    start: list[str]
    remove: list[str]
    notes: list[str]
    lacking: list[str]  # files that the site has yet to supply

    @property
    def refusal(self) -> InputError | None:
        return InputError("\n".join(self.lacking)) if self.lacking else None

    def machine_change(self, node: str) -> Change | None:
        if shape := self.create.get(node):
            cores = f"{shape.cpus} core{'s' * (shape.cpus > 1)}"
            return Change(MACHINE, "create", f"{cores}, {shown_size(shape.memory)}, {shape.address}")
        if node in self.remove:
            return Change(MACHINE, "destroy", "no longer declared")
        return Change(MACHINE, "start") if node in self.start else None


def decide(live: LiveCluster, only: Collection[str] | None = None) -> Decision:
    _refuse_moves(live)
    members = _in_order(live)
    for node in only or ():
        live.require_known(node)
    chosen = set(members if only is None else only)
    nodes = [node for node in members if node in chosen]
    if live.head not in chosen and live.state(live.head) != "running":
        raise InputError(f"{listed(nodes)} cannot come up without {live.head}, which is {live.state(live.head)}")
    servers = [
        node
        for node in members
        if node not in chosen and live.state(node) == "running" and (node == live.head or has_members(live, node))
    ]
    create = {node: shape_of(live, node) for node in nodes if live.state(node) == "absent"}
    start = [node for node in nodes if live.state(node) == "stopped"]
    for profile in dict.fromkeys(live.blueprint.slots[node] for node in nodes):
        load_deploys(live.blueprint.folder, profile.deploys)
    if create or start:
        live.provider.check(list(create.values()), start)
        if not live.blueprint.site.embedded:
            live.login.signer()
    lacking = list(live.renderer.supplies.lacking)
    for vendor in filter(None, {live.blueprint.slots[node].vendor_image for node in create}):
        try:
            check_vendor_image(vendor)
        except InputError as error:
            lacking.append(str(error))
    notes = _pending(live, [node for node in nodes if node not in create]) + live.renderer.misspelt_overrides()
    return Decision(nodes, servers, create, start, live.surplus if only is None else [], notes, lacking)


def has_members(live: LiveCluster, node: str) -> bool:
    """Whether the node keeps a list of other nodes."""
    return any(resource.phase == "join" for resource in live.wanted(node).resources.values())


def shape_of(live: LiveCluster, node: str) -> Shape:
    member = live.topology.nodes[node]
    pool = member.profile.pool
    return Shape(node, member.address, pool.cpus, pool.memory, pool.disk, member.profile.volumes)


def bakes(live: LiveCluster, node: str) -> bool:
    return live.blueprint.site.bake and not live.blueprint.slots[node].vendor_image


def order_of(live: LiveCluster, node: str) -> Order:
    profile = live.blueprint.slots[node]
    label = node if profile.is_head and profile.pool.count[1] > 1 else profile.pool.name
    return Order(
        profile.system, profile.vendor_image, live.wanted(node).install_phase() if bakes(live, node) else None, label
    )


def _in_order(live: LiveCluster) -> list[str]:
    """The head, then the other servers, then the rest. This runs every recipe, so their faults show here."""
    wanted = [live.wanted(node) for node in live.topology.nodes]
    needed = {need.node for each in wanted for needs in each.needs.values() for need in needs}
    return sorted(live.topology.nodes, key=lambda node: (node != live.head, node not in needed))


def _refuse_moves(live: LiveCluster) -> None:
    seen, where = live.observation, live.blueprint.site_source.at("subnet")
    if seen.record and seen.record.head != live.head:
        raise InputError(
            f"{live.blueprint.cluster.source.at()}: the homes and secrets of {live.name} are on {seen.record.head}, "
            f"but this inventory makes {live.head} the head.\nKeep the head's pool and its name, or start afresh "
            f"with: batchyard down --delete-data {live.name}"
        )
    subnet = live.topology.subnet
    if live.blueprint.site.subnet not in (None, subnet):
        raise InputError(f"{where}: {live.name} runs on {subnet}; to change that, first run: batchyard down")
    for other, taken in seen.other_subnets.items():
        if taken.overlaps(subnet):
            raise InputError(f"{where}: the subnet {subnet} overlaps {taken}, which the cluster {other} has")
    for node in live.members:
        machine = seen.machines.get(node)
        if machine and (lacking := set(live.blueprint.slots[node].volumes) - set(machine.tags.volumes)):
            raise InputError(
                f"{node} was made without the volume {listed(sorted(lacking))}, so its data would land on a disk that "
                "does not last.\nA machine gets its volumes when it is made: run batchyard down, then up."
            )


def _pending(live: LiveCluster, nodes: list[str]) -> list[str]:
    def differs(node: str) -> bool:
        tags, pool = live.observation.machines[node].tags, live.blueprint.slots[node].pool
        return (tags.cpus, tags.memory, tags.disk) != (pool.cpus, pool.memory, pool.disk)

    if resized := [node for node in nodes if differs(node)]:
        return [f"{listed(resized)}: the new size applies when the machine is next made, as by down and up."]
    return []

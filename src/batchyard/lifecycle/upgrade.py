"""Rolls a new image or machine size through pools: a canary, then batches. Machines' tags say how far it has got."""

import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from batchyard.batch.protocol import Worker
from batchyard.images import versions
from batchyard.images.bakery import files_of
from batchyard.images.versions import VersionChange
from batchyard.lifecycle import images
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.drain import PATIENT_SECONDS
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.lifecycle.rebuild import Replacement
from batchyard.lifecycle.scale import pool_named
from batchyard.lifecycle.up import Confirm, carry_out, check, refuse
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.model.layout import in_natural_order, pool_of
from batchyard.providers.stored import PoolImages
from batchyard.tasks import blocking

_SAME_DAY = 86400


@dataclass
class Upgraded(Outcome):
    versions: dict[str, list[VersionChange]] = field(default_factory=dict)  # by pool

    def to_json(self) -> dict[str, object]:
        rows = [{"pool": pool, **change._asdict()} for pool, changes in self.versions.items() for change in changes]
        return super().to_json() | {"versions": rows}


def batch_size(max_unavailable: int | str, nodes: int) -> int:
    found = re.fullmatch(r"\s*0*([1-9]\d{0,5})\s*(%?)\s*", str(max_unavailable))
    if not found or (found[2] and int(found[1]) > 100):
        raise InputError(
            f"--max-unavailable takes a number of nodes from 1, or a share such as 25%, not {max_unavailable!r}"
        )
    return max(int(found[1]) * nodes // 100, 1) if found[2] else int(found[1])


def next_batch(pending: Collection[str], out: Collection[str], busy: Collection[str], size: int) -> list[str]:
    """Nodes that are `out` of service count against the size, so they go first. Idle ones come next."""
    ordered = sorted(in_natural_order(pending), key=lambda node: (node not in out, node in busy))
    return ordered[: max(size - len(set(out).difference(pending)), 1)]


def upgrade(
    live: LiveCluster,
    pools: Collection[str] = (),
    *,
    confirm: Confirm = refuse,
    max_unavailable: int | str = 1,
    refresh: bool = False,
    rollback: bool = False,
    timeout: float = PATIENT_SECONDS,
) -> Upgraded:
    """All pools, unless some are named. It stops at the first failure, and goes on from there when it is run again."""
    if refresh and rollback:
        raise InputError("choose one of --refresh and --rollback")
    batch_size(max_unavailable, 1)
    named = {pool_named(live, name).name for name in pools}
    live.require_made()
    with live.changing("upgrade"):
        outcome = Upgraded()
        slots = images.by_label(live, [node for node in live.blueprint.slots if not named or pool_of(node) in named])
        # An empty pool has its image settled too, by the node that it would get first.
        members = set(live.members)
        samples = [next((node for node in group if node in members), group[0]) for group in slots.values()]
        with live.supposing(members=(*members, *samples), leaving=()):
            targets = _rolled_back(live, samples, named) if rollback else _baked(live, samples, refresh, outcome)
        nodes = [node for label in targets for node in slots[label] if node in members]
        with live.supposing(images=live.record.images | targets):
            pending = images.outdated(live, nodes)
            if pending:
                check(live, pending, replacing=pending)
        if pending:
            confirm(_question(live, pending, targets, outcome))
        live.amend(images=live.record.images | targets)
        _roll(live, images.by_label(live, nodes), max_unavailable, timeout, outcome)
        for label in [label for label in targets if not members.intersection(slots[label])]:
            _end_trial(live, label)
        return outcome


def _baked(live: LiveCluster, samples: list[str], refresh: bool, outcome: Upgraded) -> dict[str, PoolImages]:
    edition = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()) if refresh else None
    if refresh and _is_amid_a_refresh(live, samples):
        outcome.notes.append("A refresh of today was unfinished, so this one went on with its images.")
        edition = None
    if vendors := [
        images.label_of(live, node) for node in samples if refresh and live.blueprint.slots[node].vendor_image
    ]:
        outcome.notes.append(
            f"A vendor's image is not baked. For {listed(vendors)}, name a newer one in the site file."
        )
    for node in samples:
        live.declared(node)
    if lacking := live.renderer.supplies.lacking:
        raise InputError("\n".join(lacking))
    targets = images.settle(live, samples, edition)
    for node in samples:
        label, known = images.label_of(live, node), images.recorded(live, node)
        if known and targets[label].current.key != known.current.key:
            targets[label] = targets[label].model_copy(update={"on_trial": True})
            outcome.versions |= _version_changes(live, label, targets[label])
    return targets


def _is_amid_a_refresh(live: LiveCluster, samples: list[str]) -> bool:
    """Past its canary. One that failed there wants a new bake."""
    known = [found for node in samples if (found := images.recorded(live, node)) and found.current.edition]
    recent = [found for found in known if found.previous and time.time() - found.current.at < _SAME_DAY]
    old = {found.previous.key for found in recent if found.previous and found.previous.edition != found.current.edition}
    in_use = {machine.tags.image for machine in live.observation.machines.values()}
    return bool(old & in_use) and any(not found.on_trial and found.current.key in in_use for found in recent)


def _version_changes(live: LiveCluster, label: str, target: PoolImages) -> dict[str, list[VersionChange]]:
    """Against a node that runs the old image or, with none, against that image."""
    if not (target.current.layers and target.previous and target.previous.layers):
        return {}
    new, old = blocking(versions.in_layers, files_of(target.current).layers), None
    machines, slots = live.observation.machines, live.blueprint.slots
    own = [node for node in live.running if node in slots and images.label_of(live, node) == label]
    for node in [node for node in own if machines[node].tags.image == target.previous.key][:3]:
        with suppress(BatchyardError):
            old = old or versions.on_node(live.link(node))
    if not old and all(layer.exists() for layer in files_of(target.previous).layers):
        old = blocking(versions.in_layers, files_of(target.previous).layers)
    if old and not live.blueprint.site.bake:  # the others are installed after the boot
        old = {name: version for name, version in old.items() if name in new}
    return {label: versions.differences(old, new)} if old else {}


def _rolled_back(live: LiveCluster, samples: list[str], named: Collection[str]) -> dict[str, PoolImages]:
    """With no pool named, those whose image changed last. Rolling back twice finishes the first time."""
    known = {node: found for node in samples if (found := images.recorded(live, node))}
    last = max((found.since for found in known.values() if found.previous or found.rolled_back), default=None)
    targets = {}
    for node, found in known.items():
        label = images.label_of(live, node)
        if not (named or found.since == last):
            continue
        if previous := found.previous:
            if not images.are_alike(previous, found.current):
                raise InputError(
                    f"{label} ran {previous.system} before. Name that image in the inventory, and run upgrade"
                )
            if not images.is_at_hand(live, previous):
                raise BatchyardError(
                    f"the previous image of {label}, {previous.key}, is neither at the site nor in the cache"
                )
            declared = images.order_of(live, node, previous.edition).keys[-1]
            rejected = "" if declared == previous.key else declared
            targets[label] = PoolImages(current=previous, rejected=rejected, rolled_back=True, since=found.since)
        elif found.rolled_back:
            targets[label] = found
    if not targets:
        raise InputError(f"{listed(named) or live.name} has had no other image, so there is nothing to roll back to")
    return targets


def _question(
    live: LiveCluster, pending: Mapping[str, str], targets: Mapping[str, PoolImages], outcome: Upgraded
) -> str:
    rows = ["This drains and replaces these machines, each pool's canary first. Volumes stay."]
    for label, nodes in images.by_label(live, pending).items():
        what = " and ".join(dict.fromkeys(word for node in nodes for word in pending[node].split(" and ")))
        rows.append(f"  {listed(nodes)}: new {what} ({targets[label].current.key})")
        if (changes := outcome.versions.get(label)) is not None:
            rows += [f"    {name} {old or '(none)'} -> {new or '(none)'}" for name, old, new in changes]
            rows += [] if changes else ["    No package has another version."]
    return "\n".join(rows)


def _end_trial(live: LiveCluster, label: str) -> None:
    live.amend(images=live.record.images | {label: live.record.images[label].model_copy(update={"on_trial": False})})


def _roll(
    live: LiveCluster, groups: Mapping[str, list[str]], max_unavailable: int | str, timeout: float, outcome: Upgraded
) -> None:
    """Workers are the cheapest canaries, so the head is last. But no worker may have a newer system than it."""
    slots, new_system = live.blueprint.slots, live.topology.head.profile is not live.blueprint.slots[live.head]

    def turn(label: str) -> tuple[bool, bool]:
        profile = slots[groups[label][0]]
        return profile.is_head != new_system, not profile.is_worker

    skipped: dict[str, str] = {}
    for label in sorted(groups, key=turn):
        skipped |= _roll_pool(live, label, groups[label], max_unavailable, timeout, outcome)
        if outcome.failures:
            left = images.outdated(live, [node for nodes in groups.values() for node in nodes])
            still = f", with {listed(left)} still to do" if left else ""
            outcome.notes.append(f"The upgrade stopped{still}. Go on with upgrade, or go back with upgrade --rollback.")
            break
    outcome.notes = [note for note in outcome.notes if not note.startswith("An upgrade is pending")]
    for node, reason in skipped.items():
        outcome.failures[node] = BatchyardError(
            f"{node} is drained ({reason}), so it was left alone. Resume or rebuild it."
        )


def _roll_pool(
    live: LiveCluster, label: str, nodes: list[str], max_unavailable: int | str, timeout: float, outcome: Upgraded
) -> dict[str, str]:
    """Gives the nodes that an administrator has drained, and why."""
    profile, size = live.blueprint.slots[nodes[0]], 1
    # What an earlier run left half done, or failing, comes before any further machine.
    pending = images.outdated(live, nodes)
    if done := [node for node in nodes if node not in pending and node not in live.record.drained]:
        outcome.add(carry_out(live, decide(live, done), upgrading=True))
    while not outcome.failures:
        members = set(live.members).intersection(nodes)
        pending = images.outdated(live, members)
        workers: Mapping[str, Worker] = live.monitor.look().fresh().workers if pending and profile.is_worker else {}
        held = {node: worker.reason for node, worker in workers.items() if worker.held_back} | live.record.drained
        if not (todo := pending.keys() - held.keys()):
            _end_trial(live, label)
            return {node: held[node] for node in pending}
        out = {
            node
            for node in members
            if live.state(node) != "running" or workers.get(node, Worker("idle")).state in ("down", "draining")
        }
        busy = {node for node, worker in workers.items() if worker.has_jobs}
        replacement = Replacement(live, "upgrade it", "run upgrade again.", upgrading=True)
        replacement.replace(next_batch(todo, out, busy, size), timeout)
        outcome.add(replacement.outcome)
        if not outcome.failures:
            _end_trial(live, label)
        # Servers go one by one: two of them may hold the only copies of a file.
        size = batch_size(max_unavailable, len(nodes)) if profile.is_worker else 1
    return {}

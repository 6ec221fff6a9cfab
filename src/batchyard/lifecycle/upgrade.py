"""Rolls a new image or machine size through pools: a canary, then batches. Machines' tags say how far it has got."""

import re
from collections.abc import Collection, Mapping

from batchyard.batch.protocol import Worker
from batchyard.lifecycle import images
from batchyard.lifecycle.carry import carry_out, check
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.drain import PATIENT_SECONDS
from batchyard.lifecycle.editions import Upgraded, baked, rolled_back
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.rebuild import Replacement
from batchyard.lifecycle.scale import pool_named
from batchyard.lifecycle.up import Confirm, refuse
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.model.layout import in_natural_order, pool_of
from batchyard.providers.stored import PoolImages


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
        members = set(live.members if live.observation.machines else ())
        samples = [next((node for node in group if node in members), group[0]) for group in slots.values()]
        with live.supposing(members=(*members, *samples), leaving=()):
            targets = rolled_back(live, samples, named) if rollback else baked(live, samples, refresh, outcome)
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
            known = live.record.images[label]
            rolls_back = known.previous and images.are_alike(known.previous, known.current)
            back = (
                "return to the previous image with upgrade --rollback"
                if rolls_back
                else "undo your edit of the inventory and run that"
            )
            outcome.notes.append(f"The upgrade stopped{still}. Go on with upgrade, or {back}.")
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
            outcome.failures |= {node: live.unknown_error(node) for node in members & live.observation.unknown.keys()}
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

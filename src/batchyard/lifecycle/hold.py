"""An administrator's drains. The record holds them, so they outlast a worker, and `up` and `watch` respect them."""

import time
from collections.abc import Collection
from contextlib import suppress

from batchyard.batch.protocol import OURS, UNFIT, UNMET
from batchyard.converge.compare import Change
from batchyard.lifecycle import proof
from batchyard.lifecycle.carry import carry_out
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.drain import await_any, occupied
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.lock import operator
from batchyard.lifecycle.outcome import Outcome
from batchyard.lifecycle.rebuild import require_members
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.ssh.link import UnreachableError

_MOST_CHARACTERS = 200


def _require_workers(live: LiveCluster, nodes: Collection[str]) -> list[str]:
    nodes = require_members(live, nodes)
    if others := [node for node in nodes if not live.blueprint.slots[node].is_worker]:
        raise InputError(f"only batch workers take jobs, and not {listed(others)}")
    return nodes


def drain(live: LiveCluster, nodes: Collection[str], reason: str = "", *, wait: float = 0) -> Outcome:
    """Start no more jobs there, until `resume`. With `wait`, a node that runs some after so many seconds fails."""
    nodes, outcome = _require_workers(live, nodes), Outcome()
    reason = reason.strip() or f"drained by {operator()}"
    if len(reason) > _MOST_CHARACTERS or not reason.isprintable() or set(reason) & set('"\\'):
        raise InputError(f'a reason is one line of up to {_MOST_CHARACTERS} characters, with no " or \\')
    if reason.startswith((OURS, UNFIT, UNMET)) or reason == "none":
        raise InputError(f'the reason "{reason}" would be taken for one that batchyard or the scheduler gave')
    with live.changing(f"drain {listed(nodes, 3)}"):
        workers = (batch := live.scheduler()).workers()
        live.amend(drained=live.record.drained | dict.fromkeys(nodes, reason))
        batch.drain([node for node in nodes if node in workers], reason)
        with suppress(UnreachableError):
            batch.admit([live.link(node) for node in nodes if live.state(node) == "running"], admitted=False)
        for node in nodes:
            live.journal.note("drained", node, reason=reason)
            outcome.changes[node].append(Change("worker", "drain", reason))
    end, busy = time.monotonic() + wait, [node for node in nodes if node in workers and workers[node].has_jobs]
    while wait and (busy := list(occupied(live, nodes))) and time.monotonic() < end:
        await_any(live, busy, end - time.monotonic())
    if wait:
        outcome.failures = {node: BatchyardError(f"{node} still runs jobs. It takes no new ones.") for node in busy}
    elif busy:
        outcome.notes.append(f"Running jobs go on, on {listed(busy)}.")
    return outcome


def resume(live: LiveCluster, nodes: Collection[str]) -> Outcome:
    """End any drain, and prove that the workers take jobs."""
    nodes = _require_workers(live, nodes)
    with live.changing(f"resume {listed(nodes, 3)}"):
        workers = (batch := live.scheduler()).workers()
        held = [node for node in nodes if node in workers and workers[node].held_back and not workers[node].is_barred]
        drained = [
            node
            for node in nodes
            if node in live.record.drained or (node in workers and workers[node].state == "draining")
        ]
        proof.forget(live, drained)
        live.forget_drains(nodes)
        if live.blueprint.needs_probes:  # no job may start before they have been looked at
            batch.drain(held, f"{OURS}to prove it")
            workers = batch.workers()
        batch.resume([node for node in held if workers[node].held_back])
        outcome = carry_out(live, decide(live, nodes))
        for node in (node for node in drained if node not in outcome.failures):
            live.journal.note("resumed", node)
            if not any(change.action == "resume" for change in outcome.changes[node]):
                outcome.changes[node].append(Change("worker", "resume"))
        return outcome

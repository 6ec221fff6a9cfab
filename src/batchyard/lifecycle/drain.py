"""Empties workers before something that would disturb their jobs."""

from collections.abc import Collection

from batchyard.batch.protocol import OURS
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import BatchyardError
from batchyard.tasks import polls

DRAIN_SECONDS = 10


def drain(live: LiveCluster, nodes: Collection[str], purpose: str) -> dict[str, BatchyardError]:
    """Let the nodes take no more jobs, until a later `up`. Gives an error for each that still runs some."""
    if not (nodes and (batch := live.batch())):
        return {}
    workers = batch.workers()
    batch.drain(
        [node for node in nodes if node in workers and workers[node].state != "draining"], f"{OURS}to {purpose}"
    )
    busy = [node for node in nodes if node in workers and live.state(node) == "running"]
    for node in busy:
        live.progress.step(node, f"draining, to {purpose}")
    for _ in polls(DRAIN_SECONDS, 1):
        workers = batch.workers()
        if not (busy := [node for node in busy if node in workers and workers[node].has_jobs]):
            break
    advice = "It takes no new ones. Run up again when they have ended."
    return {node: BatchyardError(f"{node} still runs jobs, so batchyard did not {purpose}.\n{advice}") for node in busy}

"""Empties a worker before something that would disturb its jobs."""

from batchyard.batch.protocol import OURS
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import BatchyardError
from batchyard.tasks import polls

DRAIN_SECONDS = 20


def drain(live: LiveCluster, node: str, purpose: str) -> None:
    """Return once the node has no job and takes none. A later `up` ends the drain."""
    batch = live.batch()
    if not batch or not (worker := batch.workers().get(node)):
        return
    if worker.state != "draining":
        batch.drain([node], f"{OURS}to {purpose}")
    if live.state(node) != "running":
        return
    live.progress.step(node, f"draining, to {purpose}")
    if all(batch.workers()[node].has_jobs for _ in polls(DRAIN_SECONDS, 1)):
        raise BatchyardError(
            f"{node} still runs jobs, so batchyard did not {purpose}.\n"
            "It takes no new ones. Run up again when they have ended."
        )

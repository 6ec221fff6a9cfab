"""Keeps jobs from harm by a change to their worker, their user or their batch system."""

from collections.abc import Collection

from batchyard.batch.choose import ADAPTERS
from batchyard.batch.protocol import OURS, Batch
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.plan import AT_ONCE
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.tasks import each, polls

DRAIN_SECONDS = 10


def drain(live: LiveCluster, nodes: Collection[str], purpose: str) -> dict[str, BatchyardError]:
    """Let the nodes take no more jobs, until a later `up`. Gives an error for each that still runs some."""
    if not (nodes and (batch := live.batch())):
        return {}
    workers = batch.workers()
    batch.drain(
        [node for node in nodes if node in workers and workers[node].state != "draining"], f"{OURS}to {purpose}"
    )
    busy = [node for node in nodes if live.state(node) == "running"]
    for node in workers.keys() & busy:
        live.progress.step(node, f"draining, to {purpose}")
    for _ in polls(DRAIN_SECONDS, 1):
        workers = batch.workers()
        listed_busy = [node for node in busy if node in workers and workers[node].has_jobs]
        if not (busy := listed_busy + at_work(live, batch, set(busy).difference(listed_busy))):
            break
    advice = "It takes no new ones. Run up again when they have ended."
    problems = dict.fromkeys(busy, f"still runs jobs, so batchyard did not {purpose}.\n{advice}")
    for node in {job.queued_on for job in batch.jobs()}.intersection(nodes):
        problems[node] = f"still has jobs in its queue, so batchyard did not {purpose}.\nRun up again when it is empty."
    return {node: BatchyardError(f"{node} {problem}") for node, problem in problems.items()}


def at_work(live: LiveCluster, batch: Batch, nodes: Collection[str]) -> list[str]:
    """Those that say themselves that they run a job. A server that has just restarted may not know of it."""

    def says_so(node: str) -> bool:
        try:
            (link := live.link(node)).client(patience=3)
            return batch.runs_jobs(link)
        except BatchyardError:
            return False

    return [node for node, busy in zip(nodes, each(nodes, says_so, AT_ONCE), strict=True) if busy]


def requeue_lost_jobs(live: LiveCluster, node: str) -> None:
    """For a worker on a new machine, before it joins. A server that finds jobs missing there might drop them."""
    if (batch := live.batch()) and any(node in job.nodes for job in batch.jobs() if job.state == "running"):
        worker = batch.workers().get(node)
        batch.write_off([node], worker.reason if worker and worker.state == "draining" else f"{OURS}its machine is new")


def hold_jobs_of(live: LiveCluster, users: Collection[str]) -> list[str]:
    """A removed user's queued jobs must not start, and must not be lost either. Gives a note if there are any."""
    if not (users and (batch := live.batch())):
        return []
    try:
        batch.hold(held := [job.id for job in batch.jobs() if job.user in users and job.state == "queued"])
    except BatchyardError:
        return []  # a scheduler that is down must not keep access from being revoked
    return [f"The queued jobs of {listed(users)} are on hold: {listed(held)}."] if held else []


def refuse_to_strand_jobs(live: LiveCluster, former: str) -> None:
    """A batch system goes only when it is empty. On a head that was made anew, its queue stays on the data volume."""
    if former not in ADAPTERS or not (batch := ADAPTERS[former](live.link(live.head))).is_installed():
        return
    advice = "Wait for them or cancel them, then run up again."
    if jobs := [job.id for job in batch.jobs()]:
        raise InputError(f"{former} is no longer declared, but it still has jobs ({listed(jobs)}).\n{advice}")

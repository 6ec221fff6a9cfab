"""Removes a cluster's machines and network. Its volumes stay unless told otherwise."""

from contextlib import suppress

from batchyard.batch.choose import ADAPTERS
from batchyard.batch.protocol import OURS, Batch
from batchyard.lifecycle import machines
from batchyard.lifecycle.access import refresh_known_hosts
from batchyard.lifecycle.drain import at_work
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.plan import AT_ONCE
from batchyard.lifecycle.up import Confirm, refuse
from batchyard.model.errors import BatchyardError, listed
from batchyard.model.layout import in_natural_order
from batchyard.providers.boot import has_panicked
from batchyard.tasks import each, polls

_REASON = f"{OURS}the cluster is down"
_NOW = "Wait for them, or interrupt them with: batchyard down --now"


def down(live: LiveCluster, *, confirm: Confirm = refuse, now: bool = False, delete_data: bool = False) -> list[str]:
    """Gives the nodes that were destroyed. Running jobs stop it, unless `now`."""
    live.look()
    if not live.observation.record:
        return []
    with live.changing():
        record, nodes = live.observation.record, in_natural_order(live.observation.machines)
        if not record or not (nodes or record.disks or delete_data):
            return []
        losses = [f"the machines {listed(nodes)}"] if nodes else []
        losses += [f"all data of {live.name}, /home included ({listed(record.volumes)})"] if delete_data else []
        if losses:
            confirm(f"This destroys {' and '.join(losses)}.")
        reasons = _stop_admission(live, now)
        live.provider.open(live.progress)
        machines.remove(live, [node for node in nodes if node != record.head])
        with suppress(BatchyardError):
            # After the machines are gone, so that no job runs twice at once.
            if reasons and (batch := live.batch()):
                for reason in set(reasons.values()):
                    batch.write_off([node for node in reasons if reasons[node] == reason], reason)
        machines.remove(live, [node for node in nodes if node == record.head])
        live.provider.release(delete_data=delete_data)
        live.look()
        refresh_known_hosts(live)
    return nodes


def _stop_admission(live: LiveCluster, now: bool) -> dict[str, str]:
    """Drain every worker, then look for jobs, so that none slips in between. Gives the reason of each drain."""
    running = {node for node in live.observation.machines if live.state(node) == "running"}
    try:
        if not (batch := live.batch()):
            return {}
        workers = batch.workers()
    except BatchyardError:
        if not now:
            _ask_workers(live, [node for node in running if node != live.head])
        return {}
    drained = [node for node, worker in workers.items() if worker.state != "draining"]
    batch.drain(drained, _REASON)
    if not now:
        _refuse_for_jobs(live, batch, running, drained)
    return {node: worker.reason if worker.state == "draining" else _REASON for node, worker in workers.items()}


def _refuse_for_jobs(live: LiveCluster, batch: Batch, running: set[str], drained: list[str]) -> None:
    try:
        for _ in polls(2, 0.5):  # a job that has just ended is listed for a moment longer
            jobs = [job for job in batch.jobs() if job.state == "running" and running.intersection(job.nodes)]
            if not (busy := {node for job in jobs for node in job.nodes} or set(at_work(live, batch, running))):
                return
        which = listed(job.id for job in jobs) or "the scheduler does not list them"
        raise BatchyardError(f"jobs are running on {listed(sorted(busy))} ({which}), so nothing was destroyed.\n{_NOW}")
    except BaseException:
        batch.resume(drained)
        raise


def _ask_workers(live: LiveCluster, nodes: list[str]) -> None:
    """With no word from the scheduler, each machine must say for itself that it runs no job."""
    assert live.blueprint.batch_system
    adapter = ADAPTERS[live.blueprint.batch_system]

    def may_run_jobs(node: str) -> bool:
        try:
            return adapter(link := live.link(node)).runs_jobs(link)
        except BatchyardError:
            return not has_panicked(live.provider.console(node))

    if busy := [node for node, may in zip(nodes, each(nodes, may_run_jobs, AT_ONCE), strict=True) if may]:
        raise BatchyardError(
            f"the scheduler does not answer, and jobs may be running on {listed(sorted(busy))}, "
            f"so nothing was destroyed.\n{_NOW}"
        )

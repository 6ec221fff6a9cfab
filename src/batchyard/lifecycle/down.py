"""Removes a cluster's machines and network. Its volumes stay unless told otherwise."""

from contextlib import suppress

from batchyard.batch.protocol import OURS, jobs_on
from batchyard.lifecycle import machines
from batchyard.lifecycle.access import refresh_known_hosts
from batchyard.lifecycle.borrowed import end_jobs
from batchyard.lifecycle.drain import write_off
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.lifecycle.snapshots import clear_builders
from batchyard.lifecycle.up import Confirm, refuse
from batchyard.lifecycle.vitals import ask
from batchyard.model.errors import BatchyardError, listed
from batchyard.model.layout import in_natural_order
from batchyard.model.naming import mark_of
from batchyard.providers.cloud.provider import Cloud
from batchyard.tasks import polls

_PURPOSE = "take the cluster down"
_NOW = "Wait for them, or add --now to interrupt them."


def down(live: LiveCluster, *, confirm: Confirm = refuse, now: bool = False, delete_data: bool = False) -> list[str]:
    """Gives the nodes that were destroyed. Running jobs stop it, unless `now`."""
    live.look()
    if not (live.observation.record or any(isinstance(each, Cloud) for each in live.sites.answering)):
        return []
    with live.changing("down"):
        clear_builders(live.sites.answering)
        for node, why in live.observation.unknown.items():
            raise BatchyardError(f"{node} may be running jobs, and {why}, so nothing was destroyed")
        record, nodes = live.observation.record, in_natural_order(live.observation.machines)
        if not record or not (nodes or record.disks or delete_data):
            return []
        made = [node for node in nodes if not live.sites.of(node).site.borrows]
        losses = [f"the machines {listed(made)}"] if made else []
        losses += [f"all data of {live.name}, /home included ({listed(record.volumes)})"] if delete_data else []
        borrowed = [node for node in nodes if live.sites.of(node).site.borrows]
        returns = [f"It takes {live.name} off {listed(borrowed)}, which stay."] if borrowed else []
        if losses or returns:
            confirm(" ".join([f"This destroys {' and '.join(losses)}."] * bool(losses) + returns))
        journal = live.journal
        destroy_machines(live, now=now)
        live.sites.open()
        live.lock.renew()
        live.sites.release(delete_data=delete_data)
        if delete_data:
            journal.discard()
        live.look()
        refresh_known_hosts(live)
    return nodes


def destroy_machines(live: LiveCluster, *, now: bool) -> None:
    nodes, head, outcome = in_natural_order(live.observation.machines), live.record.head, Outcome()
    others = [node for node in {*nodes, *live.record.members} if node != head]
    scheduler_answers = _stop_admission(live, now)
    live.amend(members=(), leaving=())
    machines.remove(live, [node for node in nodes if node != head])
    with suppress(BatchyardError):
        write_off(live, others if scheduler_answers else [], _PURPOSE, outcome)
    if live.blueprint.joins:
        _leave_the_server(live, outcome)
    for note in outcome.notes:
        live.progress.say(note)
    machines.remove(live, [node for node in nodes if node == head])


def _leave_the_server(live: LiveCluster, outcome: Outcome) -> None:
    """The head is a worker too, and the last that can speak to the server."""
    try:
        batch = live.scheduler()
        users = {job.user for job in jobs_on([live.head], batch.jobs())} - {"root"}
        end_jobs(live.link(live.head), users, ["slurmd", "pbs_mom"])
        batch.leave(write_off(live, list(batch.workers()), _PURPOSE, outcome))
    except BatchyardError as error:
        outcome.notes.append(
            f"The outside server may still list nodes with the feature {mark_of(live.name)}; "
            f"have its administrator delete them. {error}"
        )


def _stop_admission(live: LiveCluster, now: bool) -> bool:
    """Drain every worker, then look for jobs, so that none slips in between. Says whether the scheduler answers."""
    if not live.blueprint.batch_system:
        return False
    try:
        workers = (batch := live.scheduler()).workers()
    except BatchyardError:
        if not now:
            _ask_workers(live)
        return False
    drained = [node for node, worker in workers.items() if worker.state != "draining"]
    batch.drain(drained, f"{OURS}to {_PURPOSE}")
    try:
        if not now:
            _refuse_for_jobs(live)
    except BaseException:
        batch.resume(drained)
        raise
    return True


def _refuse_for_jobs(live: LiveCluster) -> None:
    for _ in polls(2, 0.5):  # a job that has just ended is listed for a moment longer
        jobs = jobs_on(live.blueprint.leased.union(live.running), live.scheduler().jobs())  # also the suspended ones
        busy = {node for job in jobs for node in job.nodes}
        if not (busy := busy or {node for node, found in ask(live, live.running).items() if found == "working"}):
            return
    which = listed(job.id for job in jobs) or "the scheduler does not list them"
    raise BatchyardError(f"jobs are running on {listed(sorted(busy))} ({which}), so nothing was destroyed.\n{_NOW}")


def _ask_workers(live: LiveCluster) -> None:
    """With no word from the scheduler, each machine must say for itself that it runs no job."""
    found = ask(live, [node for node in live.running if node != live.head or live.blueprint.joins])
    if busy := [node for node, vitals in found.items() if vitals in ("working", "mute")]:
        raise BatchyardError(
            f"the scheduler does not answer, and jobs may be running on {listed(sorted(busy))}, "
            f"so nothing was destroyed.\n{_NOW}"
        )

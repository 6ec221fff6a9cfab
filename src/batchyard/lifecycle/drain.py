"""Keeps jobs from harm by a change to their worker, their user or their batch system."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from batchyard.batch.choose import ADAPTERS
from batchyard.batch.protocol import OURS, jobs_on
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.lifecycle.vitals import ask, confirm_deaths, may_run_jobs, note_failures
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.tasks import Task, polls

DRAIN_SECONDS = 10  # for `up`, which has other work to finish
PATIENT_SECONDS = 600  # for the commands that are about these very nodes
_ENDING_SECONDS = 2  # a job that has just ended is listed for a moment longer
_JOBS, _QUEUE = "still runs jobs", "still has jobs in its queue"


def occupied(live: LiveCluster, nodes: Collection[str], *, queues: bool = False) -> dict[str, str]:
    """Those that run jobs, by the scheduler's word or their own, or that keep a queue with some. Never stale."""
    asking = Task(lambda: ask(live, nodes))
    now = live.monitor.look().fresh()
    found = confirm_deaths(live, asking.result(), workers := now.workers)
    note_failures(live, found)
    busy = {node: _JOBS for node in nodes if may_run_jobs(found[node], workers.get(node))}
    return busy | {job.queued_on: _QUEUE for job in now.jobs if queues and job.queued_on in nodes}


def stop_admission(live: LiveCluster, nodes: Collection[str], purpose: str) -> None:
    """Until a later `up`. A node that is draining already keeps its reason."""
    workers = (batch := live.scheduler()).workers()
    running = [node for node in nodes if live.state(node) == "running"]  # HTCondor would wait for any other's answer
    open_ones = [node for node in running if node in workers and workers[node].state != "draining"]
    batch.drain(open_ones, f"{OURS}to {purpose}")


def _refusals(busy: dict[str, str], purpose: str, again: str) -> dict[str, BatchyardError]:
    advice = {_JOBS: f"It takes no new ones. When they have ended, {again}", _QUEUE: f"When it is empty, {again}"}
    return {
        node: BatchyardError(f"{node} {why}, so batchyard did not {purpose}.\n{advice[why]}")
        for node, why in busy.items()
    }


def _drain(live: LiveCluster, nodes: Collection[str], purpose: str, seconds: float, queues: bool) -> dict[str, str]:
    if not (nodes and live.blueprint.batch_system):
        return {}
    stop_admission(live, nodes, purpose)
    busy = dict.fromkeys(nodes, _JOBS)
    for waited in polls(seconds, 1):
        if not (busy := occupied(live, busy, queues=queues)):
            break
        for node in () if waited else busy:
            live.progress.step(node, f"draining, to {purpose}")
    return busy


def drain(
    live: LiveCluster, nodes: Collection[str], purpose: str, seconds: float = DRAIN_SECONDS
) -> dict[str, BatchyardError]:
    """Let the nodes take no more jobs, then look again. Gives an error for each that still has some."""
    return _refusals(_drain(live, nodes, purpose, seconds, queues=True), purpose, "run up again.")


def as_they_empty(
    live: LiveCluster, nodes: Collection[str], purpose: str, seconds: float, outcome: Outcome, again: str
) -> Iterator[list[str]]:
    """Drain the nodes, and give those that run no job as they come. The rest fail when the time is up."""
    end, waiting = time.monotonic() + seconds, list(nodes)
    while waiting:
        busy = _drain(live, waiting, purpose, min(_ENDING_SECONDS, seconds), queues=False)
        if empty := [node for node in waiting if node not in busy]:
            yield empty
        elif time.monotonic() >= end:
            outcome.failures |= _refusals(busy, purpose, again)
            return
        else:
            with live.pausing():
                await_any(live, busy, end - time.monotonic())
        waiting = list(busy)


def await_any(live: LiveCluster, busy: Collection[str], seconds: float) -> None:
    """Until one of the nodes runs no job. A scheduler that is away meanwhile only makes the wait longer."""
    for waited in polls(seconds, 2):
        with suppress(BatchyardError):
            live.look()
            if waited and len(occupied(live, busy)) < len(busy):
                return


def write_off(
    live: LiveCluster, nodes: Collection[str], purpose: str, outcome: Outcome, *, hurry: bool = False
) -> list[str]:
    """The machines are gone, so their jobs can run again with no two runs at once. Gives those that were workers."""
    if not (nodes and (batch := live.batch())):
        return []
    now = live.monitor.look().fresh()
    known = {node: now.workers[node] for node in nodes if node in now.workers}
    reasons: dict[str, list[str]] = {}
    for node, worker in known.items():
        reasons.setdefault(worker.reason if worker.state == "draining" else f"{OURS}to {purpose}", []).append(node)
    lost = jobs_on(known, now.jobs)
    # A new machine is kept drained so that its proof goes before the jobs that wait. With none, that only costs time.
    hurry = hurry and not lost and not any(job.state == "queued" for job in now.jobs)
    left = set(known)
    for reason, group in reasons.items():
        left.difference_update(group)
        # A job on several of them goes with the last, so that it cannot start again on another.
        own = [job for job in jobs_on(group, lost) if left.isdisjoint(job.nodes)]
        batch.write_off(group, reason, own, hurry=hurry and reason.startswith(OURS))
    for job in lost:
        node = next(node for node in job.nodes if node in known)
        live.journal.note("job requeued" if job.rerunnable else "job lost", node, job=job.id, user=job.user)
    if again := [job.id for job in lost if job.rerunnable]:
        outcome.notes.append(f"Interrupted jobs are queued again: {listed(again)}.")
    if ended := [job for job in lost if not job.rerunnable]:
        outcome.lost_jobs += [job.id for job in ended]
        which = ", ".join(f"{job.id} ({job.user})" for job in ended)
        outcome.notes.append(
            f"These jobs died with their machine and are not rerunnable, so tell their owners: {which}."
        )
    return list(known)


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
    """A batch system goes only when it is empty. On a head that was made anew, its queue stays on the state volume."""
    if former not in ADAPTERS or not (batch := ADAPTERS[former](live.link(live.head))).is_installed():
        return
    advice = "Wait for them or cancel them, then run up again."
    if jobs := [job.id for job in batch.jobs()]:
        raise InputError(f"{former} is no longer declared, but it still has jobs ({listed(jobs)}).\n{advice}")

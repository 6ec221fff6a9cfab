"""Ready means proven: workers have joined, a user's job ran on them, and servers know their nodes."""

import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress

from batchyard.batch.protocol import OURS, Batch, Submission, Worker
from batchyard.converge import ledger as ledgers
from batchyard.converge.ledger import Ledger, Proven
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.checks import Roster
from batchyard.model.errors import BatchyardError, last_lines
from batchyard.model.view import PROOF_USER
from batchyard.ssh.link import line
from batchyard.tasks import each, polls

JOIN_SECONDS = 60
JOB_SECONDS = 120
ROSTER_SECONDS = 60
_AS_USER = line("setpriv", "--reuid", PROOF_USER, "--regid", PROOF_USER, "--clear-groups")
_BUSY = "busy with other jobs"


def ready(live: LiveCluster, nodes: Collection[str], ledger: Ledger, outcome: Outcome, *, whole: bool) -> None:
    """Add a failure to the outcome for each converged node that does not work."""
    if live.head in outcome.failures:
        return
    sound = [node for node in nodes if node not in outcome.failures]

    def batch_system() -> None:
        if batch := live.batch():
            with outcome.catching(live.head):
                _prove_workers(live, batch, sound, ledger, outcome, whole)

    def servers() -> None:
        for server, roster in rosters(live):
            if server not in outcome.failures:
                with outcome.catching(server):
                    for node in unlisted(live, server, roster, sound, ROSTER_SECONDS):
                        text = f"{roster.name} on {server} has not heard from {node} in {ROSTER_SECONDS} s"
                        outcome.failures.setdefault(node, BatchyardError(text))

    each([batch_system, servers], lambda step: step())


def rosters(live: LiveCluster) -> list[tuple[str, Roster]]:
    running = [node for node in live.topology.nodes if live.state(node) == "running"]
    return [(node, roster) for node in running for roster in live.wanted(node).checks_of(Roster)]


def unlisted(live: LiveCluster, server: str, roster: Roster, nodes: Collection[str], seconds: float) -> list[str]:
    missing = sorted(set(roster.nodes).intersection(nodes))
    for _ in polls(seconds, 1) if missing else ():
        known = set(live.link(server).run(roster.command).text.split())
        if not (missing := [node for node in missing if node not in known]):
            break
    return missing


def _prove_workers(
    live: LiveCluster, batch: Batch, nodes: Collection[str], ledger: Ledger, outcome: Outcome, whole: bool
) -> None:
    tags = {node: live.observation.machines[node].tags for node in nodes if live.blueprint.slots[node].is_worker}
    workers = {node: Proven(tags[node].cpus, tags[node].memory, tags[node].host_key) for node in tags}
    new = {node for node in workers if ledger.proven.get(node) != workers[node]}
    states = batch.workers()
    if whole:
        members = {node for node, member in live.topology.nodes.items() if member.profile.is_worker}
        batch.leave([node for node in (states.keys() & ledger.proven.keys()) - members if node not in outcome.failures])
    resized = [
        node
        for node in new & ledger.proven.keys() & states.keys()
        if ledger.proven[node].size != workers[node].size and not states[node].has_jobs and not _held_back(states[node])
    ]
    if resized:
        batch.rejoin([live.link(node) for node in resized])
        states = batch.workers()
    if ours := [node for node in workers if node in states and states[node].reason.startswith(OURS)]:
        batch.resume(ours)
    for waited in polls(JOIN_SECONDS, 0.3):
        states = batch.workers() if waited or ours else states
        if all(node in states and states[node].state != "down" for node in workers):
            break

    to_try = []
    for node in workers:
        if node not in states or states[node].state == "down" or (states[node].state == "draining" and node in new):
            outcome.failures[node] = explain(live, batch, node, states.get(node))
        elif states[node].state == "draining":
            outcome.notes.append(f"{node} takes no jobs: it is drained ({states[node].reason}).")
        elif node in new or outcome.changes[node] or node in ours or outcome.changes[live.head]:
            to_try.append(node)
    for node in to_try:
        live.progress.step(node, "running a job")
    for node, result in run_jobs(live, batch, to_try, states).items():
        if isinstance(result, BatchyardError):
            outcome.failures[node] = result
        elif not result:
            outcome.proven.append(node)
        live.progress.step(node, "failed" if node in outcome.failures else f"ready, {result or 'ran a job'}", last=True)
    if fresh := {node: workers[node] for node in new if node not in outcome.failures}:
        ledgers.append(live.link(live.head), Ledger(proven=fresh))


def _held_back(worker: Worker) -> bool:
    """By an administrator."""
    return worker.state == "draining" and not worker.reason.startswith(OURS)


def explain(live: LiveCluster, batch: Batch, node: str, state: Worker | None, problem: str = "") -> BatchyardError:
    if not problem:
        problem = f"takes no jobs: it is {state.state}" if state else "never joined the batch system"
    text = f"{node} {problem}" + (f" ({state.reason})" if state and state.reason else "")
    with suppress(BatchyardError):
        if not (state and _held_back(state)) and (log := batch.worker_log(live.link(node))):
            text += f". Its log ends:\n{log}"
    return BatchyardError(text)


def run_jobs(
    live: LiveCluster, batch: Batch, nodes: Collection[str], states: Mapping[str, Worker]
) -> dict[str, BatchyardError | str]:
    """Run a job on each node, as an ordinary user. Gives "" where it ran, why it was skipped, or the error."""
    results: dict[str, BatchyardError | str] = {node: _BUSY for node in nodes if states[node].has_jobs}
    if not (idle := [node for node in nodes if node not in results]):
        return results
    head, stem = live.link(live.head), f"/home/{PROOF_USER}/proof-{secrets.token_hex(4)}"
    # The answer comes back through the shared home, so the job proves that too.
    script = f'#!/bin/sh\nread -r host </proc/sys/kernel/hostname\nid -un >{stem}."$host".ran\n'
    answers = f"grep -lsx {PROOF_USER} {stem}.*.ran || :"
    waiting: dict[str, str] = {}
    try:
        submissions = [Submission(PROOF_USER, node, script, f"{stem}.{node}.log") for node in idle]
        waiting = dict(zip(idle, batch.submit(submissions), strict=True))
        asked = 0.0
        for waited in polls(JOB_SECONDS, 0.15):
            # Workers before jobs before answers: what is seen later settles what was seen earlier.
            if ask := waited - asked > 3:
                asked, states, jobs = waited, batch.workers(), {job.id: job for job in batch.jobs()}
            ran = {name.split(".")[1] for name in head.script(answers, "read the jobs' answers").split()}
            for node, job_id in list(waiting.items()):
                state = states.get(node)
                if node in ran:
                    results[node] = ""
                    del waiting[node]
                elif ask and job_id not in jobs:
                    log = last_lines(head.run(f"{_AS_USER} cat {stem}.{node}.log").text, 3).strip()
                    problem = f"took a job, but its answer did not reach the shared home{f': {log}' if log else ''}"
                    results[node] = explain(live, batch, node, state, problem)
                    del waiting[node]
                elif ask and jobs[job_id].state == "queued" and not (state and state.state == "idle"):
                    results[node] = _BUSY if state and state.has_jobs else explain(live, batch, node, state)
            if len(results) == len(nodes):
                break
        for node in waiting.keys() - results.keys():
            results[node] = explain(live, batch, node, states.get(node), f"did not run a job in {JOB_SECONDS} s")
    finally:
        with suppress(BatchyardError):
            batch.cancel(waiting.values())
            # A batch system may write a job's log only after this, so old ones go too.
            folder, _, name = stem.rpartition("/")
            head.run(f"find {folder} -maxdepth 1 -name 'proof-*' '(' -name '{name}.*' -o -mmin +60 ')' -delete")
    return {node: results[node] for node in nodes}

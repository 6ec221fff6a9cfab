"""Runs a small job on each of some workers, as an ordinary user."""

import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Self

from batchyard.batch.protocol import Submission, Worker
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import BatchyardError, last_lines
from batchyard.model.view import PROOF_USER
from batchyard.ssh.link import line
from batchyard.tasks import polls

JOB_SECONDS = 120
_AS_USER = line("setpriv", "--reuid", PROOF_USER, "--regid", PROOF_USER, "--clear-groups")
_BUSY = "busy with other jobs"
_HOME = f"/home/{PROOF_USER}"


def explain(live: LiveCluster, node: str, state: Worker | None, problem: str = "") -> BatchyardError:
    if not problem:
        problem = f"takes no jobs: it is {state.state}" if state else "never joined the batch system"
    text = f"{node} {problem}" + (f" ({state.reason})" if state and state.reason else "")
    with suppress(BatchyardError):
        if not (state and state.held_back) and (log := live.scheduler().worker_log(live.link(node))):
            text += f". Its log ends:\n{log}"
    return BatchyardError(text)


class Trial:
    """Leaving it cancels the jobs that have not run, and deletes the others' files."""

    def __init__(self, live: LiveCluster) -> None:
        self._live = live
        self._name = f"proof-{secrets.token_hex(4)}"
        self._stem = f"{_HOME}/{self._name}"
        self._waiting: dict[str, str] = {}
        self._used = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._used:
            with suppress(BatchyardError):
                self._live.scheduler().cancel(self._waiting.values())
                # A batch system may write a job's log only after this, so old ones go too.
                stale = f"'(' -name '{self._name}.*' -o -mmin +60 ')'"
                self._live.link(self._live.head).run(f"find {_HOME} -maxdepth 1 -name 'proof-*' {stale} -delete")

    def submit(self, nodes: Collection[str], *, first: bool = False) -> None:
        # The answer comes through the shared home, so the job proves that too. An empty file fits in a full one.
        script = f'#!/bin/sh\nread -r host </proc/sys/kernel/hostname\n: >{self._stem}."$host".ran\n'
        if submissions := [Submission(PROOF_USER, node, script, f"{self._stem}.{node}.log", first) for node in nodes]:
            self._used = True
            self._waiting |= zip(nodes, self._live.monitor.submit(submissions), strict=True)

    def run(self, nodes: Collection[str], states: Mapping[str, Worker]) -> dict[str, BatchyardError | str]:
        """Gives "" where the job ran, why it was skipped, or the error."""
        live, head = self._live, self._live.link(self._live.head)
        others = [node for node in nodes if node not in self._waiting]
        results: dict[str, BatchyardError | str] = {node: _BUSY for node in others if states[node].has_jobs}
        self.submit([node for node in others if node not in results])
        asked, excused = 0.0, set[str]()
        for waited in polls(JOB_SECONDS, 0.15) if len(results) < len(nodes) else ():
            pending = [node for node in nodes if node not in results]
            # The queue before the answers: what is seen later settles what was seen earlier.
            if ask := waited - asked > 3:
                asked, now = waited, live.monitor.look()
                ask, states, jobs = not now.stale, now.workers, {job.id: job for job in now.jobs}
                occupied = {node for job in now.jobs for node in job.nodes}
            answers = head.script(
                f"find {self._stem}.*.ran -user {PROOF_USER} 2>/dev/null || :", "read the jobs' answers"
            )
            ran = {name.split(".")[1] for name in answers.split()}
            for node in pending:
                state = states.get(node)
                if node in ran:
                    results[node] = ""
                    live.monitor.has_ended(self._waiting.pop(node))
                elif ask and not (job := jobs.get(self._waiting[node])):
                    log = last_lines(head.run(f"{_AS_USER} cat {self._stem}.{node}.log").text, 3).strip()
                    problem = f"took a job, but its answer did not reach the shared home{f': {log}' if log else ''}"
                    results[node] = explain(live, node, state, problem)
                    del self._waiting[node]
                elif ask and job and job.state == "queued" and job.demand:
                    if node in occupied:
                        results[node] = _BUSY
                    elif state and state.awaits_us and node not in excused:
                        excused.add(node)  # the scheduler has drained it for another job's fault, which may pass
                    elif not (state and state.state in ("idle", "busy")):
                        results[node] = explain(live, node, state)
            if len(results) == len(nodes):
                break
        for node in set(nodes) - results.keys():
            results[node] = explain(live, node, states.get(node), f"did not run a job in {JOB_SECONDS} s")
        return {node: results[node] for node in nodes}

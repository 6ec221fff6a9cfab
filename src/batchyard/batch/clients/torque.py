"""Torque, as a user asks it and gives it jobs."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from xml.etree.ElementTree import Element

from batchyard.batch.protocol import SILENT, Demand, Job, JobState, Submission, Worker, WorkerState, in_lots
from batchyard.batch.replies import BOARD, elements, node_of
from batchyard.model.errors import BatchyardError
from batchyard.shell import Shell, line

_STATES: dict[str, JobState] = {"R": "running", "E": "running", "S": "running", "C": "ended"}
_STATES_IN_AN_ARRAY: dict[str, JobState] = {"R": "running", "E": "ended", "C": "ended"}


def parse_workers(text: str, mark: str = "") -> dict[str, Worker]:
    """From `pbsnodes -x`. The copy of the jobs in a node's status lags, so only its own list counts."""
    workers = {}
    for node in elements(text, "Node", "pbsnodes"):
        properties = frozenset(filter(None, node.findtext("properties", "").split(",")))
        if mark and mark not in properties:
            continue
        flags, has_jobs = set(node.findtext("state", "").split(",")), bool(node.findtext("jobs"))
        state: WorkerState = "busy" if has_jobs else "idle"
        said = re.search(r"message=ERROR:? (.*?)(,\w+=|$)", node.findtext("status", ""), re.DOTALL)
        reason, silent = "", not said and not flags.isdisjoint({"down", "state-unknown"})
        if "MOM-list-not-sent" in flags:  # a new node is offline by itself, for up to 20 s
            state, reason = "down", "it has not joined yet"
        elif "offline" in flags:
            state, reason = "draining", node.findtext("note") or "it is offline"
        elif not flags <= {"free", "job-exclusive", "job-sharing", "busy", "reserve"}:
            state, reason = "down", said[1].strip() if said else SILENT
        cores = int(node.findtext("np", "1"))
        workers[node.findtext("name", "")] = Worker(state, has_jobs, reason, silent, properties, cores)
    return workers


def _demand(nodes: str, memory: str, queue: str) -> Demand:
    """From a job's resources, as `2:ppn=4:fast+worker-7` and `2gb`. Unlike parts all count as the largest."""
    count, cores, features = 0, 1, []
    for part in nodes.partition("#")[0].split("+"):
        words = part.split(":")
        count += int(words.pop(0)) if words[0].isdigit() else 1
        cores = max([cores, *map(int, re.findall(r"ppn=(\d+)", part))])
        features.append(frozenset(word for word in words if not word.startswith(("ppn=", "gpus="))))
    gpus = max(map(int, re.findall(r"gpus=(\d+)", nodes)), default=0)
    size = re.fullmatch(r"(\d+)([kmgt]?)b?", memory.lower())
    total = int(size[1]) * 1024 ** " kmgt".index(size[2] or " ") if size else 0
    return Demand(
        count, cores, total // max(count, 1), features=tuple(features), gpus=gpus, queues=frozenset(queue.split())
    )


def _job(job: Element, states: dict[str, JobState]) -> Job:
    name, user = job.findtext("Job_Id", ""), job.findtext("Job_Owner", "").partition("@")[0]
    demand = _demand(
        job.findtext("Resource_List/nodes") or "1", job.findtext("Resource_List/mem", ""), job.findtext("queue", "")
    )
    letter = job.findtext("job_state", "")
    places = job.findtext("exec_host", "").split("+") if letter in _STATES else ()
    nodes = tuple(dict.fromkeys(node_of(place.partition("/")[0]) for place in places if place))
    helped = letter in _STATES or (letter == "Q" and not re.search("limit|not started", job.findtext("comment", "")))
    again = job.findtext("Rerunable") != "False"
    return Job(name, user, states.get(letter, "queued"), nodes, "", again, demand if helped else None)


def parse_jobs(text: str) -> list[Job]:
    """From `qstat -x -t`."""
    return [job for each in elements(text, "Job", "qstat") if (job := _job(each, _STATES)).state != "ended"]


class TorqueClient:
    command, can_avoid = "pbsnodes", False

    def __init__(self, head: Shell, mark: str = "") -> None:
        self._head, self._mark = head, mark
        self._listed: dict[str, str] = {}

    def workers(self, jobs: Sequence[Job] | None = None) -> dict[str, Worker]:
        reply = self._head.run("pbsnodes -x")
        if reply.status and not re.search(b"node list is empty|No nodes found", reply.err):
            said = reply.complaint(2)
            raise BatchyardError(f"{self._head.name} could not list Torque's nodes:\n{said}")
        workers = {} if reply.status else parse_workers(reply.text, self._mark)
        self._listed = {name.removesuffix(BOARD): name for name in workers}
        return {node: workers[name] for node, name in self._listed.items()}

    def _names(self, nodes: Collection[str]) -> list[str]:
        """As Torque lists them. pbsnodes would take an unknown one without a word."""
        if not self._listed.keys() >= set(nodes):
            self.workers()
        if strangers := set(nodes) - self._listed.keys():
            raise BatchyardError(f"Torque has no node {min(strangers)}")
        return [self._listed[node] for node in nodes]

    def _for_all(self, names: Collection[str], doing: str, *command: str, or_else: str = "") -> None:
        if names:
            calls = [line(*command, *lot) + or_else for lot in in_lots(names)]
            self._head.script("\n".join(calls), doing, seconds=120 + 10 * len(names))

    def _qstat(self) -> str:
        return self._head.script("qstat -x -t", "list Torque's jobs")

    def jobs(self) -> list[Job]:
        return parse_jobs(self._qstat())

    def elements(self, prefix: str) -> dict[str, Job]:
        found = {}
        for each in elements(self._qstat(), "Job", "qstat"):
            if (name := each.findtext("Job_Name", "")).startswith(prefix):
                job = _job(each, _STATES_IN_AN_ARRAY)
                found[name] = job._replace(why=each.findtext("comment", "") if job.state == "queued" else "")
        return found

    def most_jobs(self) -> int | None:
        return None

    def submit(self, submissions: Sequence[Submission]) -> list[str]:
        calls, known = [], 'index=$PBS_ARRAYID node=$(sed 1q "$PBS_NODEFILE")'
        for job in submissions:
            options = [*(["-l", f"walltime={60 + 60 * job.minutes}"] if job.minutes else []), *job.options]
            options += ["-N", job.name, "-r", "n", "-m", "n", "-j", "oe", "-S", "/bin/sh", "-o", job.log]
            options += ["-l", f"nodes={self._names([job.node])[0]}:ppn=1"] if job.node else []
            options += ["-t", f"0-{job.size - 1}"] if job.size else []
            calls.append(job.piped_into("qsub", *options, in_an_array=known))
        return self._head.script("\n".join(["cd /", *calls]), "submit a job", 120 + len(calls)).split()

    def cancel(self, jobs: Collection[str]) -> None:
        # A job that has ended is an unknown one, or in the wrong state.
        self._for_all(jobs, "cancel jobs", "qdel", or_else=" || qstat -B >/dev/null")

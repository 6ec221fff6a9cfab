"""Job arrays, as their owner drives them on a submit node. It runs there, with Python 3.9 and no libraries."""

from __future__ import annotations

import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from batchyard.batch.replies import BOARD, CONDOR_SUBMIT, ads, elements, short_name
from batchyard.model.errors import BatchyardError, last_lines

State = Literal["waiting", "running", "ended"]  # a suspended job waits

_AT_A_LIMIT = "MaxSubmit|temporarily unable|Maximum number of jobs|MAX_JOBS_|Quota"


class QueueFullError(BatchyardError):
    """The scheduler will take the jobs once others have ended."""


class Element(NamedTuple):
    id: str
    state: State
    node: str = ""
    why: str = ""  # it waits or has ended


class Host(NamedTuple):
    name: str  # as the scheduler lists it
    cores: int
    takes_jobs: bool


class Array(NamedTuple):
    """One-core jobs that are never run again by the scheduler, where it can promise that."""

    name: str
    size: int
    script: str  # shell, with $index and $node
    options: Sequence[str] = ()
    avoid: Collection[str] = ()
    pinned: str = ""  # one of the other hosts, for a scheduler that cannot avoid any


def _call(*words: str, stdin: str = "", seconds: float = 60) -> str:
    # Users set these to filter what they see.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    try:
        done = subprocess.run(words, input=stdin.encode(), capture_output=True, timeout=seconds, env=environment)
    except OSError as error:
        raise BatchyardError(f"{words[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:  # as sbatch does while Slurm's table of jobs is full
        raise QueueFullError(f"{words[0]} gave no answer in {seconds:.0f} s") from None
    if done.returncode:
        said = last_lines(done.stderr.decode(errors="replace"), 3).strip() or f"{words[0]} failed"
        raise (QueueFullError if re.search(_AT_A_LIMIT, said) else BatchyardError)(said)
    return done.stdout.decode(errors="replace")


class Arrays(ABC):
    """A query that fails raises an error. It never gives an empty answer."""

    command: str  # by which the system is found
    pins = False

    @abstractmethod
    def hosts(self) -> list[Host]: ...

    @abstractmethod
    def elements(self, prefix: str) -> dict[str, Element]:
        """Of the arrays whose names begin so, each as `NAME-INDEX`. Those that ended lately are among them."""

    @abstractmethod
    def submit(self, array: Array) -> None: ...

    @abstractmethod
    def cancel(self, ids: Sequence[str]) -> None: ...

    def most(self) -> int | None:
        """How many jobs to keep queued, if the scheduler would hang rather than refuse more."""
        return None


class SlurmArrays(Arrays):
    command = "sbatch"
    _ENDED = "COMPLETED COMPLETING CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE OUT_OF_MEMORY"

    def hosts(self) -> list[Host]:
        rows = re.findall(r"^(\S+)\|(\d+)\|(\S+)$", _call("sinfo", "-h", "-N", "-o", "%N|%c|%T"), re.MULTILINE)
        usable = r"(idle|mixed|allocated|completing|planned)[^*]?"
        return list({Host(name, int(cores), bool(re.fullmatch(usable, state))) for name, cores, state in rows})

    def elements(self, prefix: str) -> dict[str, Element]:
        text = _call("squeue", "-h", "-a", "-r", "-u", str(os.getuid()), "-t", "all", "-o", "%j-%K|%i|%T|%N|%r")
        found = {}
        for name, number, word, node, why in (row.split("|", 4) for row in text.split("\n") if row.startswith(prefix)):
            if word in self._ENDED.split():
                found[name] = Element(number, "ended", node, "" if word.startswith("COMPLET") else word)
            else:
                found[name] = Element(number, "running" if word == "RUNNING" else "waiting", node, why)
        return found

    def submit(self, array: Array) -> None:
        options = [f"-J{array.name}", f"-a0-{array.size - 1}", "--no-requeue", "-D/", "-o/dev/null", "-e/dev/null"]
        options += [f"--exclude={','.join(array.avoid)}"] if array.avoid else []
        script = f"#!/bin/sh\nindex=$SLURM_ARRAY_TASK_ID node=$SLURMD_NODENAME\n{array.script}"
        _call("sbatch", *array.options, *options, stdin=script)

    def cancel(self, ids: Sequence[str]) -> None:
        _call("scancel", "--quiet", *ids)

    def most(self) -> int | None:
        """Half of Slurm's table of jobs is left to others."""
        limits = dict(re.findall(r"^(MaxJobCount|MaxArraySize) *= (\d+)", _call("scontrol", "show", "config"), re.M))
        return max(1, min(int(limits.get("MaxJobCount", 2000)) // 2, int(limits.get("MaxArraySize", 1000))))


class TorqueArrays(Arrays):
    command, pins = "pbsnodes", True

    def hosts(self) -> list[Host]:
        try:
            nodes = elements(_call("pbsnodes", "-x"), "Node", "pbsnodes")
        except BatchyardError as error:
            if re.search("node list is empty|No nodes found", str(error)):
                return []
            raise
        unusable = "down|offline|unknown"
        return [
            Host(node.findtext("name", ""), int(node.findtext("np", "1")), not re.search(unusable, state))
            for node in nodes
            if (state := node.findtext("state", ""))
        ]

    def elements(self, prefix: str) -> dict[str, Element]:
        states: dict[str, State] = {"R": "running", "E": "ended", "C": "ended"}
        found = {}
        for job in elements(_call("qstat", "-x", "-t"), "Job", "qstat"):
            if (name := job.findtext("Job_Name", "")).startswith(prefix):
                state = states.get(job.findtext("job_state", ""), "waiting")
                why = job.findtext("comment", "") if state == "waiting" else ""
                node = job.findtext("exec_host", "").partition("/")[0]
                found[name] = Element(job.findtext("Job_Id", ""), state, node, why)
        return found

    def submit(self, array: Array) -> None:
        options = ["-N", array.name, "-t", f"0-{array.size - 1}", "-r", "n", "-m", "n", "-S", "/bin/sh"]
        options += ["-j", "oe", "-o", "/dev/null", *(["-l", f"nodes={array.pinned}"] if array.pinned else [])]
        script = f'#!/bin/sh\nindex=$PBS_ARRAYID node=$(sed 1q "$PBS_NODEFILE")\n{array.script}'
        _call("qsub", *array.options, *options, stdin=script)

    def cancel(self, ids: Sequence[str]) -> None:
        _call("qdel", *ids, seconds=15)  # it hangs for a job whose worker is dead


class HTCondorArrays(Arrays):
    command = "condor_submit"
    _FIELDS = "JobBatchName,ClusterId,ProcId,JobStatus,RemoteHost,LastRemoteHost,HoldReason,HoldReasonCode"
    _BY_A_PERSON = 1
    # Its own default is too little for ROOT, so a job gets one core's share, as under Slurm.
    _MEMORY = "request_memory=max({128, int(TARGET.TotalMemory / TARGET.TotalCpus / 128) * 128})"

    def hosts(self) -> list[Host]:
        text = _call("condor_status", "-json", "-attributes", "Machine,TotalCpus,Draining")
        found = {ad["Machine"]: ad for ad in ads(text, "condor_status")}
        return [Host(name, int(ad.get("TotalCpus", 1)), not ad.get("Draining")) for name, ad in found.items()]

    def elements(self, prefix: str) -> dict[str, Element]:
        asked = ("-json", "-attributes", self._FIELDS, "-constraint", f'regexp("^{prefix}", JobBatchName)')
        queue = _call("condor_q", *asked)
        found = {}
        for ad in ads(_call("condor_history", "-scanlimit", "1000", *asked) + queue, "condor_q"):
            status, is_held_by_a_fault = ad["JobStatus"], ad.get("HoldReasonCode", 0) > self._BY_A_PERSON
            state: State = "running" if status == 2 else "ended" if status in (3, 4) else "waiting"
            if status == 5 and is_held_by_a_fault:
                self.cancel([f"{ad['ClusterId']}.{ad['ProcId']}"])
                state = "ended"
            node = ad.get("RemoteHost") or ad.get("LastRemoteHost", "")
            element = Element(f"{ad['ClusterId']}.{ad['ProcId']}", state, node, ad.get("HoldReason", ""))
            found[f"{ad['JobBatchName']}-{ad['ProcId']}"] = element
        return found

    def submit(self, array: Array) -> None:
        own = [word for word in array.options if re.match(r"\s*requirements\s*=", word, re.IGNORECASE)]
        terms = [f"({word.partition('=')[2]})" for word in own]
        terms += [f'!stringListMember(Machine, "{",".join(array.avoid)}")'] if array.avoid else []
        options = ["initialdir=/", "should_transfer_files=NO", self._MEMORY, *array.options, f"batch_name={array.name}"]
        options += [f"requirements={' && '.join(terms)}"] if terms else []
        script = f"""index=$1 node=$(sed -n 's/^Machine = "\\(.*\\)"$/\\1/p' "$_CONDOR_MACHINE_AD")\n{array.script}"""
        _call("sh", "-c", CONDOR_SUBMIT, "/dev/null", *options, "-queue", str(array.size), stdin=script)

    def cancel(self, ids: Sequence[str]) -> None:
        _call("condor_rm", *ids)


# Slurm's own wrappers include a pbsnodes, so it comes first.
ARRAYS: dict[str, type[Arrays]] = {"slurm": SlurmArrays, "torque": TorqueArrays, "htcondor": HTCondorArrays}


def node_of(host: str) -> str:
    """One name for a machine, however a scheduler spells it."""
    return short_name(host).removesuffix(BOARD)

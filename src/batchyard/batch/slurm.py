"""Slurm, through its commands on the head. Workers join by themselves, as dynamic nodes."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from batchyard.batch.protocol import (
    OURS,
    SILENT,
    UNFIT,
    Demand,
    Job,
    Submission,
    Worker,
    WorkerState,
    in_lots,
    is_enabled,
)
from batchyard.model.errors import BatchyardError, last_lines
from batchyard.model.view import STATE
from batchyard.ssh.link import Link, Shell, line
from batchyard.tasks import each

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
# Why a job waits, when more workers could help. A requeued one has no reason yet.
_FOR_WORKERS = re.compile(r"None|Resources|Priority|ReqNodeNotAvail.*|Node.*|PartitionConfig|PartitionNodeLimit")
_WAS_AWAY = ("Not responding", "Node unexpectedly rebooted")
_DOWN_BY_SLURM = ("none", *_WAS_AWAY, OURS, UNFIT)
# Slurm drains a node for these by itself, and would wait for a person.
_FAULTS = (
    "SlurmdSpoolDir is full",
    "Kill task failed",
    "Batch job complete failure",
    "Prolog error",
    "Epilog error",
    "Duplicate jobid",
)
_JOB_FIELDS = (
    *("JobArrayID", "UserName", "State", "NodeList", "Requeue", "Reason", "PriorityLong", "NumNodes", "NumCPUs"),
    *("MinMemory", "OverSubscribe", "ReqNodes", "Partition", "tres-alloc", "tres-per-node", "tres-per-job", "Feature"),
)
_TOP_PRIORITY = 2**32 - 3


def parse_workers(text: str, occupied: Callable[[], Collection[str]]) -> dict[str, Worker]:
    """From sinfo's `%N|%T|%C|%E`. A state may end in a flag, of which `*` means that the node does not answer."""
    workers = {}
    for row in text.splitlines():
        if not (found := re.fullmatch(r"([\w.-]+)\|([a-z_]+)(\S*)\|(\d+)/\d+/\d+/\d+\|(.*)", row)):
            continue  # an empty partition has a row with no node; a reason may have several lines
        name, word, flags, allocated, reason = found.groups()
        has_jobs = int(allocated) > 0
        if not has_jobs and word in ("allocated", "mixed", "completing", "draining"):
            # Its job may be suspended or ending. But after a reconfigure, Slurm 22.05 also keeps these states for ever.
            has_jobs = name in occupied()
        state: WorkerState = "down"
        if reason.lower().startswith(tuple(map(str.lower, _FAULTS))):
            reason = f"{OURS}Slurm drained it: {reason}"
        elif word in ("drained", "draining", "fail", "failing", "maint", "reserved"):
            state = "down" if reason.startswith(UNFIT) else "draining"
            reason = f"it is {word}" if reason == "none" else reason
        elif word == "down" and not reason.startswith(_DOWN_BY_SLURM):
            state = "draining"  # an administrator set it down
        elif "*" not in flags and word in ("idle", "planned", "allocated", "mixed", "completing"):
            state = "busy" if has_jobs else "idle"
        elif reason == "none":
            reason = SILENT if "*" in flags else f"its state is {word}"
        workers[name] = Worker(state, has_jobs, "" if reason == "none" else reason, silent="*" in flags)
    return workers


def expand_hosts(text: str) -> tuple[str, ...]:
    """The names in a host list such as `worker-[1-3,7],gpu-1`."""
    names = []
    for prefix, ranges in re.findall(r"([^,\[\]]+)(?:\[([\d,-]+)\])?", text):
        for span in ranges.split(","):
            first, _, last = span.partition("-")
            names += (
                [f"{prefix}{n:0{len(first)}}" for n in range(int(first), int(last or first) + 1)] if span else [prefix]
            )
    return tuple(names)


def _bytes(size: str) -> int:
    return int(float(size.rstrip("KMGTP")) * 1024 ** "BKMGTP".index(size[-1] if size[-1].isalpha() else "M"))


def _gpus(text: str) -> int:
    """From `gres:gpu`, `gres/gpu:2` or `gres/gpu:a100=2`, as versions spell it."""
    found = re.search(r"\bgpu\b(?:[^,]*[:=](\d+)(?:,|$))?", text)
    return int(found[1] or 1) if found else 0


def _demand(
    nodes: str,
    cores: str,
    memory: str,
    sharing: str,
    hosts: str,
    queues: str,
    total: str,
    per_node: str,
    per_job: str,
    constraint: str,
    *,
    holds_memory: bool,
) -> Demand:
    """For a job that names only its tasks, the number of nodes is Slurm's estimate."""
    count = int(nodes.partition("-")[0]) or 1
    # squeue does not say whether the least memory is for a core or for a node.
    whole = re.search(r"\bmem=([\d.]+[KMGTP]?)", total) if holds_memory else None
    size = _bytes(whole[1]) // count if whole else _bytes(memory)
    gpus = max(_gpus(per_node), -(-_gpus(per_job) // count))
    choices = (
        [] if constraint == "(null)" else [re.findall(r"(?<![*\w])[\w.-]+", part) for part in constraint.split("|")]
    )
    named = expand_hosts(hosts)
    features = [[host] for host in named] if len(named) >= count else choices or [[]]
    wanted = tuple(map(frozenset, features))
    return Demand(
        count, -(-int(cores) // count), size, holds_memory, sharing == "NO", wanted, gpus, frozenset(queues.split(","))
    )


def parse_jobs(text: str, *, holds_memory: bool = False) -> list[Job]:
    """From squeue's `_JOB_FIELDS`. Only the last of them can hold a bar."""
    jobs, demand = [], cache(_demand)
    for row in text.splitlines():
        try:
            name, user, state, nodes, requeue, reason, priority, *asked = row.split("|", len(_JOB_FIELDS) - 1)
            wants = demand(*asked, holds_memory=holds_memory)
        except (ValueError, TypeError, IndexError):
            raise BatchyardError(f"cannot read this line of squeue: {row!r:.100}") from None
        if state in _WAITING:
            helped = priority != "0" and _FOR_WORKERS.fullmatch(reason)
            jobs.append(Job(name, user, "queued", rerunnable=requeue == "1", demand=wants if helped else None))
        else:
            jobs.append(Job(name, user, "running", expand_hosts(nodes), rerunnable=requeue == "1", demand=wants))
    return jobs


class Slurm:
    def __init__(self, head: Shell, mark: str = "") -> None:
        self._head, self._mark = head, mark

    def is_installed(self) -> bool:
        return is_enabled(self._head, "slurmctld")

    def bars_another_system(self) -> str:
        """Slurm reads the state of the two releases before it, and systems are further apart than that."""
        if self._head.run(f"test -e {STATE}/slurm/job_state").status:
            return ""
        return (
            "its Slurm could not read the stored queue. When that is empty, give it up, with its job numbers:\n"
            f"batchyard exec {self._head.name} -- 'systemctl stop slurmctld; mv {STATE}/slurm {STATE}/slurm.old'"
        )

    def workers(self, jobs: Sequence[Job] | None = None) -> dict[str, Worker]:
        text = self._head.script("sinfo --noheader --all --Node -o '%f|%N|%T|%C|%E'", "list Slurm's nodes")
        rows = (row.partition("|") for row in text.splitlines())
        own = {rest: frozenset(named.split(",")) - {"(null)"} for named, _, rest in rows}
        own = {row: named for row, named in own.items() if not self._mark or self._mark in named}
        features = {row.partition("|")[0]: named for row, named in own.items()}
        occupied = cache(lambda: {n for job in (self.jobs() if jobs is None else jobs) for n in job.nodes})
        found = parse_workers("\n".join(own), occupied)
        workers = {name: replace(worker, features=features[name]) for name, worker in found.items()}
        # An outside server may not take a node back by itself. And 22.05 drops the reason of a node that joins drained.
        reasons = ("it is drained", *(_WAS_AWAY if self._mark else ()))
        back = [name for name, worker in workers.items() if not worker.silent and worker.reason in reasons]
        return workers | {name: replace(workers[name], reason=f"{OURS}{workers[name].reason}") for name in back}

    def jobs(self) -> list[Job]:
        query = line("squeue", "--noheader", "--all", "--array", "-O", ":|,".join(_JOB_FIELDS) + ":")
        files = "/etc/slurm/slurm.conf /run/slurm/conf/slurm.conf"
        ask = f"grep -ihs '^SelectTypeParameters=.*Memory' {files} | tr -d '\\n'; echo"
        memory, _, text = self._head.script(f"{ask}\n{query}", "list Slurm's jobs").partition("\n")
        return parse_jobs(text, holds_memory=bool(memory))

    def submit(self, submissions: Sequence[Submission]) -> list[str]:
        calls = []
        for job in submissions:
            options = ["--parsable", "--no-requeue", f"-t{job.minutes}", "-D/", "-Jbatchyard"]
            options += ["-w", job.node, "-o", job.log]
            calls += [f"job=$({job.piped_into('sbatch', *options, *job.options)})", 'echo "${job%;*}"']
            # Only root may raise a priority. The job may have started already.
            calls += [f'scontrol update JobId="${{job%;*}}" Priority={_TOP_PRIORITY} || :'] if job.first else []
        return self._head.script("\n".join(calls), "submit a job", 120 + len(submissions)).split()

    def _for_all(self, template: str, names: Collection[str], doing: str, *words: str) -> None:
        if lists := [",".join(lot) for lot in in_lots(names)]:
            calls = [line(*call.format(some).split(), *words) for some in lists for call in template.splitlines()]
            self._head.script("\n".join(calls), doing)

    def cancel(self, jobs: Collection[str]) -> None:
        self._for_all("scancel --quiet {}", jobs, "cancel jobs")

    def hold(self, jobs: Collection[str]) -> None:
        self._for_all("scontrol hold {}", jobs, "hold jobs")

    def pause(self, jobs: Collection[str], *, paused: bool = True) -> None:
        verb = "suspend" if paused else "resume"
        if calls := [line("scontrol", verb, job) + " || scontrol ping | grep -qw UP" for job in jobs]:
            self._head.script("\n".join(calls), f"{verb} jobs")

    def drain(self, nodes: Collection[str], reason: str) -> None:
        self._for_all("scontrol update NodeName={} State=DRAIN", nodes, "drain workers", f"Reason={reason}")

    def resume(self, nodes: Collection[str]) -> None:
        call = "scontrol update NodeName={} State=RESUME"
        try:
            self._for_all(call, nodes, "resume workers")
        except BatchyardError:  # Slurm refuses for one that has just come back by itself
            back = {name for name, worker in self.workers().items() if worker.state in ("idle", "busy")}
            self._for_all(call, set(nodes) - back, "resume workers")

    def admit(self, workers: Collection[Link], admitted: bool = True) -> None:
        """A drain outlasts the machine, so `resume` does this."""

    def set_features(self, workers: Mapping[Link, Mapping[str, bool]]) -> None:
        listed, groups = self.workers(), dict[str, list[str]]()
        for link, named in workers.items():
            if worker := listed.get(link.host):
                names = sorted(name for name in worker.features.union(named) if named.get(name, True))
                groups.setdefault(",".join(names), []).append(link.host)
        for text, hosts in groups.items():
            settings = f"AvailableFeatures={text}", f"ActiveFeatures={text}"
            self._for_all("scontrol update NodeName={}", hosts, "set features", *settings)

    def write_off(self, nodes: Collection[str], reason: str, lost: Sequence[Job], *, hurry: bool = False) -> None:
        """A node that is only down returns by itself. One that is resumed waits for a ping, which takes a second."""
        states = ("DRAIN", "RESUME", "DOWN") if hurry else ("DRAIN", "DOWN")
        calls = "\n".join(f"scontrol update NodeName={{}} State={state}" for state in states)
        self._for_all(calls, nodes, "mark workers as down", f"Reason={reason}")
        # Slurm would hold them back for two minutes, for the sake of nodes that have seen the old run.
        again = [job.id for job in lost if job.rerunnable and set(job.nodes) <= set(nodes)]
        with suppress(BatchyardError):
            self._for_all("scontrol update JobId={} StartTime=now", again, "start lost jobs again")

    def leave(self, nodes: Collection[str]) -> None:
        self.write_off(nodes, f"{OURS}removed", [])  # Slurm deletes no node that it calls allocated
        self._for_all("scontrol delete NodeName={}", nodes, "remove workers from Slurm")

    def rejoin(self, workers: Collection[Link]) -> None:
        self.leave(self.workers().keys() & {worker.host for worker in workers})
        each(workers, lambda worker: worker.script("systemctl restart slurmd", "join Slurm again"), 64)

    def runs_jobs(self, worker: Link) -> bool:
        """One slurmstepd has no job: it only keeps their cgroup alive."""
        rows = worker.script("pgrep -ax slurmstepd || [ $? = 1 ]", "list its jobs").splitlines()
        return any(not row.endswith(" infinity") for row in rows)

    def worker_log(self, worker: Link) -> str:
        return last_lines(worker.run("journalctl --no-pager --quiet -o cat -n 8 -u slurmd").text)

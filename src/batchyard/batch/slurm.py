"""Slurm, through its commands on the head. Workers join by themselves, as dynamic nodes."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Literal

from batchyard.batch.protocol import OURS, UNFIT, Job, Submission, Worker, WorkerState, in_lots, is_enabled
from batchyard.model.errors import BatchyardError, last_lines
from batchyard.ssh.link import Link, line
from batchyard.tasks import each

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")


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
        if word in ("drained", "draining", "fail", "failing", "maint", "reserved"):
            state = "down" if reason.startswith(UNFIT) else "draining"
            reason = f"it is {word}" if reason == "none" else reason
        elif "*" not in flags and word in ("idle", "planned", "allocated", "mixed", "completing"):
            state = "busy" if has_jobs else "idle"
        elif reason == "none":
            reason = "it does not answer the server" if "*" in flags else f"its state is {word}"
        workers[name] = Worker(state, has_jobs, "" if reason == "none" else reason)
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


def parse_jobs(text: str) -> list[Job]:
    """From squeue's `%A|%u|%T|%N`."""
    jobs = []
    for row in text.splitlines():
        if not (found := re.fullmatch(r"(\d+)\|([^|]+)\|(\w+)\|(.*)", row)):
            raise BatchyardError(f"cannot read this line of squeue: {row!r:.100}")
        state: Literal["queued", "running"] = "queued" if found[3] in _WAITING else "running"
        jobs.append(Job(found[1], found[2], state, expand_hosts(found[4])))
    return jobs


class Slurm:
    def __init__(self, head: Link) -> None:
        self._head = head

    def is_installed(self) -> bool:
        return is_enabled(self._head, "slurmctld")

    def workers(self) -> dict[str, Worker]:
        text = self._head.script("sinfo --noheader --all --Node -o '%N|%T|%C|%E'", "list Slurm's nodes")
        return parse_workers(text, cache(lambda: {node for job in self.jobs() for node in job.nodes}))

    def jobs(self) -> list[Job]:
        query = "squeue --noheader --all -o '%A|%u|%T|%N'"
        return parse_jobs(self._head.script(query, "list Slurm's jobs"))

    def submit(self, submissions: Sequence[Submission]) -> list[str]:
        calls = [
            job.piped_into(
                "sbatch", "--parsable", "--no-requeue", "-t1", "-D/", "-Jbatchyard", "-w", job.node, "-o", job.log
            )
            for job in submissions
        ]
        return [row.partition(";")[0] for row in self._head.script("\n".join(calls), "submit a job").split()]

    def _for_all(self, template: str, names: Collection[str], doing: str, *words: str) -> None:
        if lists := [",".join(lot) for lot in in_lots(names)]:
            self._head.script("\n".join(line(*template.format(some).split(), *words) for some in lists), doing)

    def cancel(self, jobs: Collection[str]) -> None:
        self._for_all("scancel --quiet {}", jobs, "cancel jobs")

    def hold(self, jobs: Collection[str]) -> None:
        self._for_all("scontrol hold {}", jobs, "hold jobs")

    def drain(self, nodes: Collection[str], reason: str) -> None:
        self._for_all("scontrol update NodeName={} State=DRAIN", nodes, "drain workers", f"Reason={reason}")

    def resume(self, nodes: Collection[str]) -> None:
        self._for_all("scontrol update NodeName={} State=RESUME", nodes, "resume workers")

    def write_off(self, nodes: Collection[str], reason: str) -> None:
        self._for_all("scontrol update NodeName={} State=DOWN", nodes, "mark workers as down", f"Reason={reason}")

    def leave(self, nodes: Collection[str]) -> None:
        self.write_off(nodes, f"{OURS}removed")  # Slurm deletes no node that it calls allocated
        self._for_all("scontrol delete NodeName={}", nodes, "remove workers from Slurm")

    def rejoin(self, workers: Collection[Link]) -> None:
        self.leave([worker.name for worker in workers])
        each(workers, lambda worker: worker.script("systemctl restart slurmd", "join Slurm again"))

    def runs_jobs(self, worker: Link) -> bool:
        return bool(worker.script("pgrep -x slurmstepd || [ $? = 1 ]", "list its jobs").strip())

    def worker_log(self, worker: Link) -> str:
        return last_lines(worker.run("journalctl --no-pager --quiet -o cat -n 8 -u slurmd").text)

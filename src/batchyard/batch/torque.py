"""Torque, through its commands on the head. The server's recipe makes workers known to it."""

import re
from collections.abc import Collection, Mapping, Sequence

from batchyard.batch.protocol import OURS, SILENT, Demand, Job, Submission, Worker, WorkerState, in_lots, is_enabled
from batchyard.batch.replies import BOARD, elements
from batchyard.model.errors import BatchyardError, last_lines
from batchyard.ssh.link import Link, Shell, line

_RUNNING = ("R", "E", "S")
_HOME = "/run/torque-home"
# A job that forbids a second run is purged, as nothing else ends it while its worker is away.
_RERUN = """qrerun -f "$0" || { qstat -f "$0" | grep -q 'Rerunable = False' && qdel -p "$0"; }"""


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
        workers[node.findtext("name", "")] = Worker(state, has_jobs, reason, silent, properties)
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


def parse_jobs(text: str) -> list[Job]:
    """From `qstat -x -t`."""
    jobs = []
    for job in elements(text, "Job", "qstat"):
        name, user = job.findtext("Job_Id", ""), job.findtext("Job_Owner", "").partition("@")[0]
        demand = _demand(
            job.findtext("Resource_List/nodes") or "1", job.findtext("Resource_List/mem", ""), job.findtext("queue", "")
        )
        again = job.findtext("Rerunable") != "False"
        if (state := job.findtext("job_state")) in _RUNNING:
            hosts = [
                slots.partition("/")[0].partition(".")[0].removesuffix(BOARD)
                for slots in job.findtext("exec_host", "").split("+")
            ]
            jobs.append(Job(name, user, "running", tuple(dict.fromkeys(filter(None, hosts))), "", again, demand))
        elif state != "C":
            helped = state == "Q" and not re.search("limit|not started", job.findtext("comment", ""))
            jobs.append(Job(name, user, "queued", rerunnable=again, demand=demand if helped else None))
    return jobs


class Torque:
    def __init__(self, head: Shell, mark: str = "") -> None:
        self._head, self._mark = head, mark
        self._listed: dict[str, str] = {}

    def is_installed(self) -> bool:
        return is_enabled(self._head, "pbs_server")

    def bars_another_system(self) -> str:
        return ""

    def workers(self, jobs: Sequence[Job] | None = None) -> dict[str, Worker]:
        reply = self._head.run("pbsnodes -x")
        if reply.status and not re.search(b"node list is empty|No nodes found", reply.err):
            said = last_lines(reply.err.decode(errors="replace"), 2)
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

    def jobs(self) -> list[Job]:
        return parse_jobs(self._head.script("qstat -x -t", "list Torque's jobs"))

    def submit(self, submissions: Sequence[Submission]) -> list[str]:
        options = ("-N", "batchyard", "-r", "n", "-m", "n", "-j", "oe", "-S", "/bin/sh")
        calls = [
            job.piped_into(
                "qsub",
                *options,
                "-l",
                f"nodes={name}:ppn=1,walltime={60 + 60 * job.minutes}",
                "-o",
                job.log,
                *job.options,
            )
            for job, name in zip(submissions, self._names([job.node for job in submissions]), strict=True)
        ]
        return self._head.script("\n".join(["cd /", *calls]), "submit a job", 120 + len(calls)).split()

    def cancel(self, jobs: Collection[str]) -> None:
        # A job that has ended is an unknown one, or in the wrong state.
        self._for_all(jobs, "cancel jobs", "qdel", or_else=" || qstat -B >/dev/null")

    def hold(self, jobs: Collection[str]) -> None:
        self._for_all(jobs, "hold jobs", "qhold", "-h", "o")

    def pause(self, jobs: Collection[str], *, paused: bool = True) -> None:
        verb = "suspend" if paused else "resume"
        self._for_all(jobs, f"{verb} jobs", "qsig", "-s", verb, or_else=" || qstat -B >/dev/null")

    def drain(self, nodes: Collection[str], reason: str) -> None:
        self._for_all(self._names(nodes), "drain workers", "pbsnodes", "-o", "-N", reason)

    def resume(self, nodes: Collection[str]) -> None:
        self._for_all(self._names(nodes), "resume workers", "pbsnodes", "-c", "-N", "")

    def admit(self, workers: Collection[Link], admitted: bool = True) -> None:
        """A drain outlasts the machine, so `resume` does this."""

    def set_features(self, workers: Mapping[Link, Mapping[str, bool]]) -> None:
        listed = self.workers()
        rows = [
            f"set node {link.host} properties {'+=' if wanted else '-='} {name}"
            for link, named in workers.items()
            for name, wanted in named.items()
            if link.host in listed and wanted != (name in listed[link.host].features)
        ]
        self._head.script(line("printf", "%s\\n", *rows) + " | qmgr -a", "set properties", 120 + len(rows))

    def write_off(self, nodes: Collection[str], reason: str, lost: Sequence[Job], *, hurry: bool = False) -> None:
        self.drain(nodes, reason)
        if lost:  # side by side, as the server tries to reach the worker for each
            call = (
                line("printf", "%s\\n", *(job.id for job in lost))
                + " | "
                + line("xargs", "-P16", "-n1", "sh", "-c", _RERUN)
            )
            self._head.script(call, "queue lost jobs again", seconds=120 + 5 * len(lost))

    def leave(self, nodes: Collection[str]) -> None:
        self.drain(nodes, f"{OURS}removed")  # deleting a node that is not offline may hang
        if nodes:
            calls = [line("qmgr", "-c", f"delete node {','.join(lot)}") for lot in in_lots(nodes)]
            self._head.script("\n".join(calls), "remove workers from Torque", seconds=120 + 10 * len(nodes))

    def rejoin(self, workers: Collection[Link]) -> None:
        """The server's recipe has set their sizes already. If their lost jobs were still there, it left a mark."""
        mark, answers = "/run/torque-miscounts", "timeout 60 sh -c 'until qstat -B; do sleep 0.3; done'"
        script = f"[ ! -e {mark} ] || {{ systemctl restart pbs_server; rm {mark}; {answers}; }}"
        self._head.script(script, "have Torque count its cores again")

    def runs_jobs(self, worker: Link) -> bool:
        return ".JB" in worker.script(f"[ ! -e {_HOME} ] || ls {_HOME}/mom_priv/jobs", "list its jobs")

    def worker_log(self, worker: Link) -> str:
        logs = f"journalctl --no-pager --quiet -o cat -n 4 -u pbs_mom; cat {_HOME}/mom_logs/* | tail -n 6"
        return last_lines(worker.run(logs).text)

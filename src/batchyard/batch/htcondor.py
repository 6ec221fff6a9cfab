"""HTCondor, through its commands on the head. Workers join by themselves, and each submit node has its own queue."""

import re
from collections.abc import Collection, Mapping, Sequence

from batchyard.batch.protocol import SILENT, Demand, Job, Submission, Worker, WorkerState, in_lots, is_enabled
from batchyard.batch.replies import CONDOR_SUBMIT, Ad, ads, short_name
from batchyard.model.errors import BatchyardError, last_lines
from batchyard.model.schema import MIB
from batchyard.recipes.htcondor import DOMAIN
from batchyard.ssh.link import Link, Shell, line
from batchyard.tasks import each, polls

_SILENT_SECONDS = 70  # three of a worker's reports
_SETTLE_SECONDS = 60
_QUEUED, _ON_A_WORKER = (1, 5), (2, 6, 7)  # idle, held; running, sending output, suspended
_HELD, _ON_THE_SUBMIT_NODE = 5, (7, 9, 12)  # the universes scheduler, grid and local
_SLOTS = (
    "condor_status -json -attributes "
    "Machine,SlotType,Draining,DrainReason,Unfit,LastHeardFrom,ClientMachine,Activity,Pool,BatchyardFeatures"
)
_FEATURES = "/var/lib/condor/features"
# An attribute that stands alone between two conjunctions, or is compared with true.
_FLAG = re.compile(r"(?:^|&&)[( ]*(?:target\.)?([a-z]\w*)(?: *(?:==|=\?=|is) *true)?[) ]*(?=&&|$)")
# The head's own queue is asked directly, since the collector learns of it only some time after it starts.
_JOBS = """fields=GlobalJobId,Owner,JobStatus,RemoteHost,JobUniverse,Requirements,RequestCpus,RequestMemory,RequestGPUs
ask() { condor_q -allusers -json -attributes $fields "$@"; }
head=$(condor_config_val FULL_HOSTNAME)
ask
others=$(condor_status -schedd -constraint "Machine != \\"$head\\"" -af Name)
for name in $others; do ask -name "$name"; done"""
_TELL = 'for node; do :; done; timeout 20 condor_drain "$@" >&2 && echo "$node"; :'


def _demand(ad: Ad) -> Demand | None:
    """Of its requirements, only a pool, a machine and flags are read. A formula counts as the least request."""
    if ad["JobStatus"] == _HELD or ad.get("JobUniverse") in _ON_THE_SUBMIT_NODE:
        return None
    cores, memory = (value if isinstance(value := ad.get(key), int) else 1 for key in ("RequestCpus", "RequestMemory"))
    gpus = value if isinstance(value := ad.get("RequestGPUs", 0), int) else 1
    named = re.findall(r'\b(?:Pool|Machine) *(?:==|=\?=|is) *"([\w-]+)', str(ad.get("Requirements")), re.IGNORECASE)
    features = tuple(frozenset([name.lower()]) for name in named) or (frozenset(),)
    asked = str(ad.get("Requirements", "")).lower().removeprefix("/expr(").removesuffix(")/")
    flags = frozenset(_FLAG.findall(asked))
    return Demand(cores=cores, memory=memory * MIB, holds_memory=True, features=features, gpus=gpus, flags=flags)


def parse_jobs(text: str, head: str) -> list[Job]:
    """A job's id is its number and its submit node, as in `12.0@head-1`."""
    jobs = []
    for ad in ads(text, "condor_q"):
        host, number, _ = ad["GlobalJobId"].split("#")
        queue = short_name(host)
        job = Job(
            f"{number}@{queue}", ad["Owner"], "queued", queued_on="" if queue == head else queue, demand=_demand(ad)
        )
        if ad["JobStatus"] in _QUEUED:
            jobs.append(job)
        elif "RemoteHost" in ad or ad["JobStatus"] in _ON_A_WORKER:  # one that was removed may still be ending
            nodes = (short_name(ad["RemoteHost"]),) if "RemoteHost" in ad else ()
            jobs.append(job._replace(state="running", nodes=nodes))
    return jobs


def parse_workers(text: str, now: int, jobs: Sequence[Job], head: str) -> dict[str, Worker]:
    """The collector's view lags, so the queues tell who has jobs. It adds those of a queue that it has yet to list."""
    slots = list(ads(text, "condor_status"))
    occupied = {node for job in jobs for node in job.nodes}
    occupied |= {
        short_name(ad["Machine"])
        for ad in slots
        if ad.get("Activity") != "Idle" and short_name(ad.get("ClientMachine", head)) != head
    }
    workers = dict.fromkeys(occupied, Worker("down", has_jobs=True, reason=SILENT, silent=True))
    for ad in slots:
        if ad.get("SlotType") == "Dynamic":
            continue
        has_jobs = short_name(ad["Machine"]) in occupied
        state: WorkerState = "busy" if has_jobs else "idle"
        reason = ""
        if now - ad["LastHeardFrom"] > _SILENT_SECONDS:
            state, reason = "down", SILENT
        elif ad.get("Draining"):
            state, reason = "draining", ad.get("DrainReason", "it is draining")
        elif ad.get("Unfit") != "":
            state, reason = "down", ad.get("Unfit", "it has not checked its file systems yet")
        features = frozenset(f"{ad.get('Pool', '')} {ad.get('BatchyardFeatures', '')}".split())
        workers[short_name(ad["Machine"])] = Worker(state, has_jobs, reason, reason == SILENT, features)
    return workers


class HTCondor:
    def __init__(self, head: Shell, mark: str = "") -> None:
        self._head = head

    def is_installed(self) -> bool:
        return is_enabled(self._head, "condor")

    def bars_another_system(self) -> str:
        return ""

    def _view(self, jobs: Sequence[Job] = ()) -> dict[str, Worker]:
        now, _, slots = self._head.script(f"date +%s\n{_SLOTS}", "list HTCondor's machines").partition("\n")
        return parse_workers(slots, int(now), jobs, self._head.host)

    def workers(self, jobs: Sequence[Job] | None = None) -> dict[str, Worker]:
        return self._view(self.jobs() if jobs is None else jobs)

    def jobs(self) -> list[Job]:
        return parse_jobs(self._head.script(_JOBS, "list HTCondor's jobs"), self._head.host)

    def submit(self, submissions: Sequence[Submission]) -> list[str]:
        options = ("initialdir=/", "should_transfer_files=NO", "request_memory=16", "request_disk=16")
        calls = [
            job.piped_into(
                "sh",
                "-c",
                CONDOR_SUBMIT,
                job.log,
                f"error={job.log}",
                f'requirements=Machine=="{job.node}.{DOMAIN}"'
                if job.user
                else f'requirements=split(Machine, ".")[0]=="{job.node}"',
                *options,
                *job.options,
                *("-queue", "1"),
            )
            for job in submissions
        ]
        rows = self._head.script("\n".join(["cd /", *calls]), "submit a job", 120 + len(calls)).splitlines()
        return [f"{row.split()[0]}@{self._head.host}" for row in rows if row.strip()]

    def _for_jobs(self, jobs: Collection[str], doing: str, *command: str) -> None:
        """A job that has ended meanwhile makes the command fail, so only a queue that does not answer is an error."""
        numbers: dict[str, list[str]] = {}
        for number, _, queue in (job.partition("@") for job in jobs):
            numbers.setdefault(queue, []).append(number)
        calls = []
        for queue, own in numbers.items():
            where = () if queue == self._head.host else ("-name", queue)
            calls += [
                f"{line(*command, *where, *lot)} || {line('condor_q', *where, '-totals')}" for lot in in_lots(own)
            ]
        if calls:
            self._head.script("\n".join(calls), doing)

    def cancel(self, jobs: Collection[str]) -> None:
        self._for_jobs(jobs, "cancel jobs", "condor_rm")

    def hold(self, jobs: Collection[str]) -> None:
        self._for_jobs(jobs, "hold jobs", "condor_hold")

    def pause(self, jobs: Collection[str], *, paused: bool = True) -> None:
        verb = "suspend" if paused else "continue"
        self._for_jobs(jobs, f"{verb} jobs", f"condor_{verb}")

    def _set_draining(self, nodes: Collection[str], wanted: bool, *options: str) -> None:
        """Only a worker itself can drain. One that cannot be told is forgotten, until it reports again."""
        if not nodes:
            return
        view = self._view()
        pending = [node for node in nodes if node in view and (view[node].state == "draining") != wanted]
        if not pending:
            return
        names = line("printf", "%s\\n", *(f"{node}.{DOMAIN}" for node in pending))
        tell = line("xargs", "-P16", "-n1", "sh", "-c", _TELL, "-", *options)
        told = set(
            map(short_name, self._head.script(f"{names} | {tell}", "drain workers", 120 + 2 * len(pending)).split())
        )
        for _ in polls(_SETTLE_SECONDS, 0.3):
            view = self._view()
            if all(node not in view or (view[node].state == "draining") == wanted for node in told):
                break
        if deaf := [node for node in pending if node not in told and node in view and view[node].state != "down"]:
            self._forget(deaf)

    def drain(self, nodes: Collection[str], reason: str) -> None:
        self._set_draining(nodes, True, "-graceful", "-reason", reason)

    def resume(self, nodes: Collection[str]) -> None:
        self._set_draining(nodes, False, "-cancel")

    def _forget(self, nodes: Collection[str]) -> None:
        for lot in in_lots(nodes):
            machines = ",".join(f"{node}.{DOMAIN}" for node in lot)
            among = f'stringListMember(Machine, "{machines}")'
            query = f'MyType = "Query"\nTargetType = "Machine"\nRequirements = {among}\n'
            self._head.script(
                f"{line('printf', '%s', query)} | condor_advertise INVALIDATE_STARTD_ADS -", "forget workers"
            )

    def admit(self, workers: Collection[Link], admitted: bool = True) -> None:
        """A drain ends when its worker restarts, so a worker without this file keeps users' jobs away by itself."""
        call = "touch" if admitted else "rm -f"
        each(workers, lambda worker: worker.script(f"{call} /var/lib/condor/admitted", "admit users' jobs"), 64)

    def set_features(self, workers: Mapping[Link, Mapping[str, bool]]) -> None:
        """A worker reads its file every few seconds, and then tells the collector."""

        def write(link: Link) -> None:
            rows = [f"{name} = {str(has).lower()}" for name, has in workers[link].items()]
            rows.append(f'BatchyardFeatures = "{" ".join(name for name, has in workers[link].items() if has)}"')
            text = line("printf", "%s\\n", *rows)
            link.script(f"umask 022; {text} >{_FEATURES}.new; mv {_FEATURES}.new {_FEATURES}", "take its features")

        each(workers, write, 64)
        for _ in polls(_SETTLE_SECONDS, 0.5):
            view = self._view()
            pairs = ((view[link.host], named) for link, named in workers.items() if link.host in view)
            if all((name in seen.features) == has for seen, named in pairs for name, has in named.items()):
                return
        raise BatchyardError(f"HTCondor does not show the workers' new features after {_SETTLE_SECONDS} s")

    def write_off(self, nodes: Collection[str], reason: str, lost: Sequence[Job], *, hurry: bool = False) -> None:
        """HTCondor keeps no list of workers, so these are forgotten. The end of a job's shadow is what queues it.

        Another submit node does that for its own jobs, once their worker is back or their lease has ended.
        """
        self._forget(nodes)
        for lot in in_lots([job.id.partition("@")[0].replace(".", "[.]") for job in lost if not job.queued_on]):
            kill = line("pkill", "-KILL", "-f", f"^condor_shadow (-f )?({'|'.join(lot)}) ")
            self._head.script(f"{kill} || [ $? = 1 ]", "queue lost jobs again")

    def leave(self, nodes: Collection[str]) -> None:
        self._forget(nodes)

    def rejoin(self, workers: Collection[Link]) -> None:
        """A worker's own report has its size."""

    def runs_jobs(self, worker: Link) -> bool:
        return bool(worker.script("pgrep -x condor_starter || [ $? = 1 ]", "list its jobs").strip())

    def worker_log(self, worker: Link) -> str:
        return last_lines(worker.run("tail -qn 5 /var/log/condor/MasterLog /var/log/condor/StartLog").text)

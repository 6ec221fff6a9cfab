"""Torque, with its own scheduler. The server's settings and its list of workers are kept through qmgr."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from batchyard.model.checks import Listening, Succeeds
from batchyard.model.errors import unknown
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Build, Command, Directory, File, Package, Service, Template
from batchyard.model.schema import MIB, Line, Size, matching
from batchyard.model.view import PROOF_USER, STATE, NodeView
from batchyard.recipes.fence import fence
from batchyard.recipes.torque_software import Software, software
from batchyard.recipes.users import UserName

SERVER_PORT, MOM_PORT, SCHEDULER_PORT = 15001, 15002, 15004
_ETC, _RUN, _QMGR = "/etc/batchyard/torque", "/usr/local/sbin/batchyard-torque", "/usr/local/sbin/batchyard-qmgr"

Word = Annotated[str, matching(r"[A-Za-z][\w-]{0,14}", "a name of up to 15 letters, digits, - and _")]
Time = Annotated[
    str,
    matching(r"\d{1,5}:[0-5]\d:[0-5]\d", 'a time such as "48:00:00"'),
    AfterValidator(lambda text: text.lstrip("0").zfill(8)),
]


class Queue(Attributes):
    max_walltime: Time | None = Field(
        default=None, description="As `48:00:00`. Longer jobs are refused, and overrunning ones ended."
    )
    default_walltime: Time | None = Field(default=None, description="For a job that names none. With none, the most.")
    max_memory: Size | None = Field(default=None, description="The most that a job may ask for.")
    max_nodes: int | None = Field(default=None, ge=1, description="The most that a job may ask for.")
    max_running: int | None = Field(default=None, ge=1, description="Jobs that run at once.")
    max_running_per_user: int | None = Field(default=None, ge=1, description="The same, for each user.")
    priority: int | None = Field(default=None, ge=-1024, le=1022, description="Higher queues are served first.")
    users: tuple[UserName, ...] = Field(default=(), description="Who may submit. With none, everybody.")

    @model_validator(mode="after")
    def _default_fits(self) -> Self:
        default, most = self.default_walltime, self.max_walltime
        if default and most and (len(default), default) > (len(most), most):
            raise ValueError(f"default_walltime {default} is longer than max_walltime {most}")
        return self

    @property
    def in_qmgr(self) -> dict[str, object]:
        """By qmgr's names, and spelt as it prints them."""
        values = {
            "resources_max.walltime": self.max_walltime,
            "resources_default.walltime": self.default_walltime,
            "resources_max.mem": self.max_memory and f"{self.max_memory // MIB}mb",
            "resources_max.nodect": self.max_nodes,
            "max_running": self.max_running,
            "max_user_run": self.max_running_per_user,
            "Priority": self.priority,
            "acl_user_enable": bool(self.users) or None,
        }
        return {key: value for key, value in values.items() if value is not None}


class Settings(Software):
    queues: dict[Word, Queue] = Field(default={"batch": {}}, min_length=1, description="By name.")  # type: ignore[dict-item]
    default_queue: Word | None = Field(default=None, description="With none, the first.")
    properties: tuple[Word, ...] = Field(default=(), description="A worker's properties, beside its pool's name.")
    keep_completed: int = Field(default=3600, ge=1, description="Seconds for which `qstat` shows a job that has ended.")
    mom: dict[Annotated[str, matching(r"[a-z_]+", "a pbs_mom parameter, without $")], Line] = Field(
        default_factory=dict, description="More parameters for pbs_mom, such as `tmpdir: /scratch`."
    )

    @model_validator(mode="after")
    def _known_default(self) -> Self:
        if self.default_queue and self.default_queue not in self.queues:
            raise ValueError(unknown("queue", self.default_queue, self.queues))
        if PROOF_USER in self.queues:
            raise ValueError(f'the queue "{PROOF_USER}" is for the jobs that prove a worker')
        return self


def _unit(daemon: str) -> Template:
    return Template(f"/etc/systemd/system/{daemon}.service", f"torque/{daemon}.service.j2", phase="install")


@recipe("torque.client", Settings)
def client(node: NodeView, settings: Settings) -> Yields:
    server = node.cluster.one(recipe="torque.server")
    node.require_same(server, "torque", settings.model_fields_set & {"queues", "default_queue", "keep_completed"})
    name, unit = File(f"{_ETC}/server_name", f"{server.name}\n"), _unit("trqauthd")
    yield from software(node, settings, "client")
    yield from (Template(_RUN, "torque/run.sh.j2", mode=0o755, phase="install"), name, unit)
    yield Service("trqauthd", restart_on=[name, unit])
    yield Succeeds("Torque's server answers", "qstat -B")


@recipe("torque.server", Settings, batch_server="torque")
def server(node: NodeView, settings: Settings) -> Yields:
    yield from software(node, settings, "server")
    yield from (Directory(f"{STATE}/torque"), Template(_QMGR, "torque/qmgr.sh.j2", mode=0o755, phase="install"))
    yield from fence(node, "torque", f"{SERVER_PORT}, {SCHEDULER_PORT}", ["pbs_server"])
    yield (unit := _unit("pbs_server"))
    yield Service("pbs_server", restart_on=[unit])
    yield Listening(SERVER_PORT)
    elastic = node.cluster.elastic_pools(recipe="torque.worker")
    policy = Template(f"{_ETC}/settings", "torque/settings.j2", settings=settings, elastic=elastic)
    members = Template(
        f"{_ETC}/members",
        "torque/members.j2",
        workers=node.cluster.all(recipe="torque.worker"),
        clients=node.cluster.admitted(recipe="torque.client"),
        phase="join",
    )
    for file, what in ((policy, "settings"), (members, "members")):
        run, unless = f"{_QMGR} apply {what}", f"{_QMGR} check {what}"
        yield file
        yield Command(
            f"give Torque its {what}",
            run=run,
            unless=unless,
            on_change=[file],
            phase="join" if file is members else "configure",
        )


@recipe("torque.scheduler", Settings)
def scheduler(node: NodeView, settings: Settings) -> Yields:
    yield from software(node, settings, "scheduler")
    source = Template("/var/tmp/keep-jobs.c", "torque/keep-jobs.c.j2")
    keeper = Build(
        "/opt/batchyard/torque-keep-jobs",
        run=f'gcc -shared -fPIC -nostdlib -o "$PREFIX/keep-jobs.so" {source.name}',
        makes="keep-jobs.so",
        using=[Package("gcc"), source],
    )
    config, unit = Template(f"{_ETC}/sched_config", "torque/sched_config.j2"), _unit("pbs_sched")
    yield from (keeper, config, unit)
    yield Service("pbs_sched", restart_on=[config, unit])
    yield Listening(SCHEDULER_PORT)
    yield Succeeds("Torque's scheduler cannot delete jobs", 'grep -q keep-jobs.so "/proc/$(pgrep -xn pbs_sched)/maps"')


@recipe("torque.worker", Settings, batch_worker="torque")
def worker(node: NodeView, settings: Settings) -> Yields:
    server = node.cluster.one(recipe="torque.server")
    yield from software(node, settings, "mom")
    for part in ("deliver", "health", "start-job"):
        yield Template(f"/usr/local/libexec/torque-{part}", f"torque/{part}.sh.j2", mode=0o755, phase="install")
    config = Template(f"{_ETC}/mom_config", "torque/mom_config.j2", server=server, more=settings.mom)
    yield from (config, unit := _unit("pbs_mom"))
    yield Command(
        "reload pbs_mom", run="! systemctl -q is-active pbs_mom || systemctl reload pbs_mom", on_change=[config]
    )
    # A new pbs_mom cannot learn the exit status of the jobs that the old one started.
    yield Service("pbs_mom", restart_on=[unit], disruptive=True)
    yield Listening(MOM_PORT)

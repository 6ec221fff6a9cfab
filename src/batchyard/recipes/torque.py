"""Torque, with its own scheduler. The server's settings and its list of workers are kept through qmgr."""

from ipaddress import IPv4Network
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from batchyard.model.accounts import PROOF_USER
from batchyard.model.checks import Listening, Port, Reaches, Reserved, Succeeds
from batchyard.model.errors import unknown
from batchyard.model.naming import UNTRIED, mark_of
from batchyard.model.recipe import Yields, recipe
from batchyard.model.resources import Build, Command, Directory, File, Package, Service, Template
from batchyard.model.schema import MIB, HostName, Line, Size, matching
from batchyard.model.view import STATE, NodeView
from batchyard.recipes import home, jobs
from batchyard.recipes.firewall import HIGH_PORTS, behind_firewall
from batchyard.recipes.torque_software import Software, software
from batchyard.recipes.users import UserName

SERVER_PORT, MOM_PORT, SCHEDULER_PORT = 15001, 15002, 15004
_ETC, _RUN, _QMGR = "/etc/batchyard/torque", "/usr/local/sbin/batchyard-torque", "/usr/local/sbin/batchyard-qmgr"

_OF_THE_SERVER = {"queues", "default_queue", "keep_completed", "config"}

Word = Annotated[str, matching(r"[A-Za-z][\w-]{0,14}", "a name of up to 15 letters, digits, - and _")]
Attribute = Annotated[str, matching(r"[A-Za-z][\w.]*", "the name of an attribute in qmgr")]
Value = Annotated[
    Line,
    matching(r"[\w.:@*/=+-]+", "one word, spelt as qmgr prints it"),
    AfterValidator(lambda text: text.title() if text in ("true", "false") else text),
]
# pbs_mom ends a line at a #, and reads it in pieces of 118 characters.
MomValue = Annotated[Line, matching(r"[^#]{1,85}", "a value of up to 85 characters, with no #")]
Values = Annotated[
    tuple[Value, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
]


class Queue(jobs.Queue):
    max_memory: Size | None = Field(default=None, description="The most that a job may ask for.")
    max_nodes: int | None = Field(default=None, ge=1, description="The most that a job may ask for.")
    max_running: int | None = Field(default=None, ge=1, description="Jobs that run at once.")
    max_running_per_user: int | None = Field(default=None, ge=1, description="The same, for each user.")
    priority: int | None = Field(default=None, ge=-1024, le=1022, description="Higher queues are served first.")
    users: tuple[UserName, ...] = Field(default=(), description="Who may submit. With none, everybody.")
    config: dict[Attribute, Values] = Field(default_factory=dict, description="More of its attributes in qmgr.")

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


class Join(jobs.Join):
    name: HostName = Field(description="The server's own name, which its `server_name` file holds.")


class Settings(Software):
    queues: dict[Word, Queue] = Field(default={"batch": {}}, min_length=1, description="By name.")  # type: ignore[dict-item]
    default_queue: Word | None = Field(default=None, description="With none, the first.")
    properties: tuple[Word, ...] = Field(default=(), description="A worker's properties, beside its pool's name.")
    keep_completed: int = Field(default=3600, ge=1, description="Seconds for which `qstat` shows a job that has ended.")
    mom: dict[Annotated[str, matching(r"[a-z_]+", "a pbs_mom parameter, without $")], MomValue] = Field(
        default_factory=dict, description="More parameters for pbs_mom, such as `max_load: 8`."
    )
    config: dict[Attribute, Values] = Field(
        default_factory=dict, description="More of the server's attributes. They win."
    )
    join: Join | None = Field(default=None, description="An outside server that the workers serve.")

    @model_validator(mode="after")
    def _known_default(self) -> Self:
        if self.default_queue and self.default_queue not in self.queues:
            raise ValueError(unknown("queue", self.default_queue, self.queues))
        if PROOF_USER in self.queues:
            raise ValueError(f'the queue "{PROOF_USER}" is for the jobs that prove a worker')
        for key in filter(self.config.__contains__, ("operators", "submit_hosts")):
            raise ValueError(f'batchyard keeps {key} in step with the members, so "config" cannot set it')
        if "authorized_users" in self.config:
            raise ValueError("with authorized_users, a Torque that uses munge lets one user act as another")
        if self.join and (theirs := sorted(self.model_fields_set & _OF_THE_SERVER)):
            raise ValueError(f'"{theirs[0]}" is the server\'s setting, and that of "join" is somebody else\'s')
        return self

    @property
    def trial_options(self) -> tuple[str, ...]:
        return () if self.join else ("-q", PROOF_USER)

    def queues_of(self, pool: str) -> frozenset[str] | None:
        return frozenset(self.join.queues if self.join else ()) or None


def _unit(daemon: str, **values: object) -> Template:
    return Template(f"/etc/systemd/system/{daemon}.service", f"torque/{daemon}.service.j2", phase="install", **values)


def _server_name(node: NodeView, settings: Settings) -> str:
    if join := node.cluster.joins:
        return str(join.name)
    server = node.cluster.one(recipe="torque.server")
    node.require_same(server, "torque", settings.model_fields_set & _OF_THE_SERVER)
    return node.cluster.names.full(server.name)


def _through_qmgr(file: Template, what: str) -> Yields:
    run, unless = f"{_QMGR} apply {what}", f"{_QMGR} check {what}"
    yield from (Directory(f"{STATE}/torque"), Template(_QMGR, "torque/qmgr.sh.j2", mode=0o755, phase="install"), file)
    yield Command(f"give Torque its {what}", run=run, unless=unless, on_change=[file], phase=file.phase)


def _members(node: NodeView) -> Yields:
    members = Template(
        f"{_ETC}/members",
        "torque/members.j2",
        workers=node.cluster.all(recipe="torque.worker"),
        clients=node.cluster.admitted(recipe="torque.client"),
        names=node.cluster.names,
        mark=mark_of(node.cluster.name) if node.cluster.joins else "",
        untried=UNTRIED if node.cluster.starts_drained else "",
        features=node.cluster.features,
        phase="join",
    )
    return _through_qmgr(members, "members")


@recipe("torque.client", Settings)
def client(node: NodeView, settings: Settings) -> Yields:
    name, unit = File(f"{_ETC}/server_name", f"{_server_name(node, settings)}\n"), _unit("trqauthd")
    yield HIGH_PORTS[0]  # for qsub -I
    yield from software(node, settings, "client")
    yield from (Template(_RUN, "torque/run.sh.j2", mode=0o755, phase="install"), name, unit)
    yield Service("trqauthd", restart_on=[name, unit])
    yield Succeeds("Torque's server answers", "qstat -B")


@recipe("torque.server", Settings, batch_server="torque")
def server(node: NodeView, settings: Settings) -> Yields:
    yield from software(node, settings, "server")
    yield from (Port(SERVER_PORT, exact=True), Port(SCHEDULER_PORT, exact=True), *behind_firewall("pbs_server"))
    yield (unit := _unit("pbs_server"))
    yield Service("pbs_server", restart_on=[unit])
    yield from (Listening(SERVER_PORT), Reserved(SERVER_PORT))
    elastic = node.cluster.elastic_pools(recipe="torque.worker") or node.cluster.features
    prover = node.settings["verify"].account or PROOF_USER
    policy = Template(f"{_ETC}/settings", "torque/settings.j2", settings=settings, elastic=elastic, prover=prover)
    yield from (*_through_qmgr(policy, "settings"), *_members(node))


@recipe("torque.joiner", Settings)
def joiner(node: NodeView, settings: Settings) -> Yields:
    """The first worker tells an outside server of all of them."""
    return _members(node) if settings.join and node.is_head else ()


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
    yield from (Listening(SCHEDULER_PORT), Reserved(SCHEDULER_PORT))
    yield Succeeds("Torque's scheduler cannot delete jobs", 'grep -q keep-jobs.so "/proc/$(pgrep -xn pbs_sched)/maps"')


@recipe("torque.worker", Settings, batch_worker="torque")
def worker(node: NodeView, settings: Settings) -> Yields:
    server = _server_name(node, settings)
    if join := settings.join:
        yield Reaches(str(join.address), SERVER_PORT, "the outside pbs_server")
        yield Port(f"{MOM_PORT}-{MOM_PORT + 1}", guests=(IPv4Network(join.address),), purpose="the outside pbs_server")
    yield from software(node, settings, "mom")
    for part in ("deliver", "health", "start-job", "prologue", "epilogue"):
        yield Template(f"/usr/local/libexec/torque-{part}", f"torque/{part}.sh.j2", mode=0o755, phase="install")
    config = Template(f"{_ETC}/mom_config", "torque/mom_config.j2", server=server, more=settings.mom)
    yield from (config, unit := _unit("pbs_mom", own_home=home.is_ours(node)))
    yield Command(
        "reload pbs_mom", run="! systemctl -q is-active pbs_mom || systemctl reload pbs_mom", on_change=[config]
    )
    # A new pbs_mom cannot learn the exit status of the jobs that the old one started.
    yield Service("pbs_mom", restart_on=[unit], disruptive=True)
    yield from (Listening(MOM_PORT), Reserved(MOM_PORT))

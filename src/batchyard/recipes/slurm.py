"""Slurm. Workers are dynamic and configless: they join by themselves and fetch the server's settings."""

from typing import Annotated

from pydantic import Field

from batchyard.model.checks import Listening, Succeeds
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, Directory, File, Package, Service, Template
from batchyard.model.schema import MIB, matching
from batchyard.model.view import STATE, NodeView
from batchyard.recipes.builds import environment
from batchyard.recipes.volumes import needs_volume

_STATE = f"{STATE}/slurm"
SERVER_PORT, WORKER_PORT = 6817, 6818
# Each query costs by the size of Slurm's table of nodes, and another size needs a restart. Hence a few wide steps.
_TABLE_SIZES = (1024, 4096, 16384)
_CHECK = "/usr/local/sbin/check-slurm-conf"


class Settings(Attributes):
    partition: Annotated[str, matching(r"[A-Za-z][\w-]{0,30}", "a partition's name")] = Field(
        default="batch", description="The name of the one partition, which is also the queue for qsub."
    )
    worker_timeout: int = Field(
        default=300,
        ge=10,
        le=65533,
        description="Seconds of silence after which a worker is down and its jobs requeue.",
    )


@recipe("slurm.client", Settings)
def client(node: NodeView, settings: Settings) -> Yields:
    yield Package(debian="slurm-client", el="slurm")
    yield Package(debian="slurm-wlm-torque", el="slurm-torque")
    yield Template("/usr/local/bin/qsub", "slurm/qsub.sh.j2", mode=0o755, phase="install")
    if node.os.family == "el":  # EPEL makes no account. Its uid must be the same on every node; this is Debian's.
        add = "useradd --system --uid 64030 --user-group --shell /sbin/nologin --home-dir /var/lib/slurm slurm"
        yield Command("add the account slurm", run=add, unless="id slurm", phase="install")
        yield from (Directory(path, owner="slurm", group="slurm") for path in ("/var/lib/slurm", "/var/log/slurm"))
    if {"slurm.server", "slurm.worker"}.isdisjoint(node.recipes):
        yield environment(0, "slurm", server=node.cluster.one(recipe="slurm.server"))
        yield Succeeds("slurmctld answers", "sh -lc 'scontrol ping' | grep -w UP")


@recipe("slurm.server", Settings, batch_server="slurm")
def server(node: NodeView, settings: Settings) -> Yields:
    config = Template(
        "/etc/slurm/slurm.conf",
        "slurm/slurm.conf.j2",
        validate=f'{_CHECK} "$1" {_STATE}',
        system=node.os.name,
        cluster=node.cluster.name,
        head=node.cluster.head,
        state=_STATE,
        elastic=node.cluster.elastic_pools(recipe="slurm.worker"),
        most_nodes=next((size for size in _TABLE_SIZES if size >= 2 * node.cluster.most_nodes), _TABLE_SIZES[-1]),
        settings=settings,
    )
    cgroup = Template("/etc/slurm/cgroup.conf", "slurm/cgroup.conf.j2")
    unit = needs_volume("slurmctld", STATE)
    state = Directory(_STATE, owner="slurm", group="slurm", mode=0o700, recursive=True)
    yield Template(_CHECK, "slurm/check-conf.sh.j2", mode=0o755, phase="install")
    yield from (Package(debian="slurmctld", el="slurm-slurmctld"), config, cgroup, unit, state)
    yield Template(
        "/etc/systemd/system/slurmctld.service.d/crash.conf", "slurm/crash.conf.j2", state=_STATE, phase="install"
    )
    for name in ("after-crash", "lost-scripts"):
        yield Template(f"/usr/local/libexec/slurm-{name}", f"slurm/{name}.sh.j2", mode=0o755, phase="install")
    yield Service("slurmctld", restart_on=[config, cgroup, unit])
    yield Listening(SERVER_PORT)
    last = f"{_STATE}/slurm.conf.last"  # while there is none, no worker has any settings
    both = f"cat {config.name} {cgroup.name}"
    push = f"[ ! -e {last} ] || {both} | cmp -s {last} || scontrol reconfigure; {both} >{last}"
    yield Command("send Slurm's settings to the workers", run=push, on_change=[config, cgroup])
    yield Succeeds("slurmctld answers", "scontrol ping | grep -w UP")


@recipe("slurm.worker", Settings, batch_worker="slurm")
def worker(node: NodeView, settings: Settings) -> Yields:
    server = node.cluster.one(recipe="slurm.server")
    node.require_same(server, "slurm", settings.model_fields_set)
    facts = f"Feature={node.pool}"
    if node.is_container:  # it would find its host's hardware
        facts += (
            f" CPUs={node.cpus} Sockets=1 CoresPerSocket={node.cpus} ThreadsPerCore=1 RealMemory={node.memory // MIB}"
        )
    options = File("/etc/batchyard/slurmd", f'SERVER={server.address}:{SERVER_PORT}\nNODE="{facts}"\n')
    unit = Template("/etc/systemd/system/slurmd.service.d/batchyard.conf", "slurm/slurmd.conf.j2", phase="install")
    yield from (Package(debian="slurmd", el="slurm-slurmd"), options, unit)
    for part in ("task-prolog", "task-epilog", "health"):
        yield Template(f"/usr/local/libexec/slurm-{part}", f"slurm/{part}.sh.j2", mode=0o755, phase="install")
    yield Service("slurmd", restart_on=[options, unit])
    yield Listening(WORKER_PORT)

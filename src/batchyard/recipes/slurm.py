"""Slurm. Workers are dynamic and configless: they join by themselves and fetch the server's settings."""

import shlex
from collections.abc import Iterator
from ipaddress import IPv4Network

from batchyard.model.blueprint import Profile
from batchyard.model.checks import Listening, Port, Reaches, Reserved, Succeeds
from batchyard.model.errors import InputError, unknown
from batchyard.model.naming import UNTRIED, mark_of
from batchyard.model.recipe import Yields, recipe
from batchyard.model.resources import Command, Directory, File, Link, Package, Resource, Service, Template
from batchyard.model.schema import MIB
from batchyard.model.secret import Supplied
from batchyard.model.view import STATE, NodeView
from batchyard.recipes import home
from batchyard.recipes.builds import environment
from batchyard.recipes.jobs import has_limits
from batchyard.recipes.repeating import repeating
from batchyard.recipes.slurm_settings import ADDITIVE, OF_THE_SERVER, Join, Settings
from batchyard.recipes.volumes import needs_volume

_STATE = f"{STATE}/slurm"
SERVER_PORT, WORKER_PORT = 6817, 6818
# Each query costs by the size of Slurm's table of nodes, and another size needs a restart. Hence a few wide steps.
_TABLE_SIZES = (1024, 4096, 16384)
_CHECK = "/usr/local/sbin/check-slurm-conf"
_CONFINED = "/usr/local/libexec/slurm-confined"
_HEALTH = "/usr/local/libexec/slurm-health"
_FREE = "/usr/local/libexec/slurm-free-workers"
_SRUN_PORTS = "60001-63000"


def _server(node: NodeView, settings: Settings) -> str:
    if join := node.cluster.joins:
        return f"{join.address}:{join.port}"
    server = node.cluster.one(recipe="slurm.server")
    node.require_same(server, "slurm", settings.model_fields_set.intersection(OF_THE_SERVER))
    return f"{server.address}:{SERVER_PORT}"


def _copies(join: Join | None) -> list[File]:
    return [
        File(f"/etc/slurm/{path.rpartition('/')[2]}", Supplied(path, public=True))
        for path in (join.files if join else ())
    ]


def _workers(node: NodeView) -> list[Profile]:
    return [profile for profile in node.cluster.profiles if "slurm.worker" in profile.recipes]


def _limits(node: NodeView) -> bool:
    """Slurm has one set of plugins for all its nodes."""
    if len(choices := set(map(has_limits, _workers(node)))) > 1:
        raise InputError("jobs.limits is one setting for all of Slurm's workers")
    return True in choices


def _memory_of_a_core(node: NodeView) -> int:
    """What every worker has, less what its kernel keeps and room for its daemons."""
    sizes = [(each.pool.memory, each.pool.cpus) for each in _workers(node) if not each.site.borrows]
    sizes += [(each.memory, each.cpus) for each in node.cluster.all(recipe="slurm.worker") if each.profile.site.borrows]
    return min(((memory - min(memory // 4, 256 * MIB)) * 9 // 10 // cpus for memory, cpus in sizes), default=0)


def _gpus(node: NodeView) -> Iterator[tuple[str, str]]:
    """A range of hosts and a device, for each GPU of each pool."""
    for profile in _workers(node):
        pool, files = profile.pool, profile.settings["slurm"].gpu_files
        if pool.gpus and len(files) not in (0, pool.gpus):
            raise InputError(f"pool {pool.name} has {pool.gpus} GPUs, but slurm.gpu_files names {len(files)}")
        for number in range(pool.gpus):
            yield node.cluster.names.span(pool.name, pool.count[1]), files[number] if files else f"/dev/nvidia{number}"


@recipe("slurm.client", Settings)
def client(node: NodeView, settings: Settings) -> Yields:
    if node.os.name == "ubuntu-22.04":
        raise InputError("ubuntu-22.04 has Slurm 21.08, whose workers cannot join by themselves; use ubuntu-24.04")
    yield from (Package(debian="slurm-client", el="slurm"), *_copies(node.cluster.joins))
    yield Port(_SRUN_PORTS)
    yield Package(debian="slurm-wlm-torque", el="slurm-torque")
    yield Template("/usr/local/bin/qsub", "slurm/qsub.sh.j2", mode=0o755, phase="install")
    if node.os.family == "el":  # EPEL makes no account. Its uid must be the same on every node; this is Debian's.
        add = "useradd --system --uid 64030 --user-group --shell /sbin/nologin --home-dir /var/lib/slurm slurm"
        yield Command("add the account slurm", run=add, unless="id slurm", phase="install")
        yield from (Directory(path, owner="slurm", group="slurm") for path in ("/var/lib/slurm", "/var/log/slurm"))
        if "slurm.server" not in node.recipes and not _copies(node.cluster.joins):
            # EPEL's sample would win over the server's settings. A link to nothing counts as no file, and keeps an
            # update from bringing the sample back.
            yield Link("/etc/slurm/slurm.conf", "comes-from-the-server")
    if {"slurm.server", "slurm.worker"}.isdisjoint(node.recipes):
        yield environment(0, "slurm", server=_server(node, settings))
        yield Succeeds("slurmctld answers", "sh -lc 'scontrol ping' | grep -w UP")


@recipe("slurm.server", Settings, batch_server="slurm")
def server(node: NodeView, settings: Settings) -> Yields:
    pools, limits = node.cluster.pools(recipe="slurm.worker"), _limits(node)
    for name, queue in settings.partitions.items():
        for pool in set(queue.pools).difference(known := [pool.name for pool in pools]):
            raise InputError(f"slurm.queues.{name}.pools: {unknown('pool of workers', pool, known)}")
    gpus = list(_gpus(node))
    config = Template(
        "/etc/slurm/slurm.conf",
        "slurm/slurm.conf.j2",
        validate=f'{_CHECK} "$1" {_STATE}',
        system=node.os.name,
        cluster=node.cluster.name,
        head=node.cluster.head,
        state=_STATE,
        names=node.cluster.names,
        workers=_workers(node),
        features=node.cluster.features,
        limits=limits,
        memory=(settings.default_memory or _memory_of_a_core(node)) // MIB,
        gpus=bool(gpus),
        srun_ports=_SRUN_PORTS,
        additive=ADDITIVE,
        most_nodes=next((size for size in _TABLE_SIZES if size >= 2 * node.cluster.most_nodes), _TABLE_SIZES[-1]),
        settings=settings,
    )
    cgroup = Template("/etc/slurm/cgroup.conf", "slurm/cgroup.conf.j2", limits=limits, more=settings.cgroup)
    gres = Template("/etc/slurm/gres.conf", "slurm/gres.conf.j2", gpus=gpus)
    unit = needs_volume("slurmctld", STATE)
    state = Directory(_STATE, owner="slurm", group="slurm", mode=0o700, recursive=True)
    yield Template(_CHECK, "slurm/check-conf.sh.j2", mode=0o755, phase="install")
    yield from (Package(debian="slurmctld", el="slurm-slurmctld"), config, cgroup, gres, unit, state)
    yield Template(
        "/etc/systemd/system/slurmctld.service.d/crash.conf", "slurm/crash.conf.j2", state=_STATE, phase="install"
    )
    for name in ("after-crash", "lost-scripts"):
        yield Template(f"/usr/local/libexec/slurm-{name}", f"slurm/{name}.sh.j2", mode=0o755, phase="install")
    yield Service("slurmctld", restart_on=[config, cgroup, gres, unit])
    yield from (Listening(SERVER_PORT), Reserved(SERVER_PORT, "slurm"))
    last = f"{_STATE}/slurm.conf.last"  # while there is none, no worker has any settings
    both = f"cat {config.name} {cgroup.name} {gres.name}"
    push = f"[ ! -e {last} ] || {both} | cmp -s {last} || scontrol reconfigure; {both} >{last}"
    yield Command("send Slurm's settings to the workers", run=push, on_change=[config, cgroup, gres])
    yield Template(_FREE, "slurm/free-workers.sh.j2", mode=0o755, phase="install")
    yield Command("free workers that stay completing", run=f"{_FREE} apply", unless=f"{_FREE} check", phase="join")
    yield Succeeds("slurmctld answers", "scontrol ping | grep -w UP")


@recipe("slurm.worker", Settings, batch_worker="slurm")
def worker(node: NodeView, settings: Settings) -> Yields:
    server, join = _server(node, settings), settings.join
    if join and not (join.key or node.settings["munge"].key):
        raise InputError("slurm.join.key: the server's munge key is missing")
    mark = [mark_of(node.cluster.name)] if join else []
    # At an outside server, the name of its pool may be a feature that draws jobs.
    facts = f"Feature={','.join(dict.fromkeys([*(mark or [node.pool]), *settings.features]))}"
    facts += f' State=DRAIN Reason="{UNTRIED}"' if node.cluster.starts_drained else ""
    facts += f" Gres=gpu:{node.gpus}" if node.gpus else ""
    if node.is_container:  # it would find its host's hardware
        facts += (
            f" CPUs={node.cpus} Sockets=1 CoresPerSocket={node.cpus} ThreadsPerCore=1 RealMemory={node.memory // MIB}"
        )
    # slurmd loads its plugins only when it starts.
    head = node.cluster.head.settings["slurm"]
    plugins = [
        _limits(node),
        bool(head.accounting),
        *(f"{key}={value}" for key, value in head.config.items() if _is_plugin(key)),
    ]
    values = {"SERVER": server, "NODE": facts, "MARK": "".join(mark), "PLUGINS": " ".join(map(str, plugins))}
    options = Template("/etc/batchyard/slurmd", "mounts/values.j2", values=values)
    unit = Template(
        "/etc/systemd/system/slurmd.service.d/batchyard.conf",
        "slurm/slurmd.conf.j2",
        own_home=home.is_ours(node),
        joins=bool(join),
        configless=not (join and join.files),
        phase="install",
    )
    yield from (Package(debian="slurmd", el="slurm-slurmd"), options, unit)
    yield Template("/etc/systemd/system/scope.d/batchyard.conf", "slurm/scope.conf.j2", phase="install")
    for part in ("prolog", "epilog", "task-prolog", "task-epilog", "health", "may-join"):
        yield Template(f"/usr/local/libexec/slurm-{part}", f"slurm/{part}.sh.j2", mode=0o755, phase="install")
    watched: list[Resource] = [options, unit, *_copies(join)]
    yield from (Service("slurmd", restart_on=watched), Reserved(WORKER_PORT))
    if not join:
        yield Listening(WORKER_PORT)
        return
    yield Template(_CONFINED, "slurm/confined.sh.j2", mode=0o755, phase="install")
    call = shlex.join(join.queues)
    yield Command("serve only join.queues", run=f"{_CONFINED} 30 {call}", unless=f"{_CONFINED} 0 {call}")
    yield Reaches(str(join.address), join.port, "the outside slurmctld")
    yield Port(WORKER_PORT, guests=(IPv4Network(join.address),), purpose="the outside slurmctld")
    yield from repeating("fitness", "Keeps Slurm's jobs away while a file system is missing", _HEALTH, 10)
    yield Succeeds("the outside slurmctld answers", "scontrol ping | grep -w UP")


def _is_plugin(key: str) -> bool:
    return key.lower().endswith(("type", "types", "plugin"))

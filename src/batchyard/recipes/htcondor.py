"""HTCondor. Daemons know each other by tokens, which each node signs with the pool's key."""

from typing import Annotated

from pydantic import Field

from batchyard.model.accounts import PROOF_USER
from batchyard.model.checks import Listening, Port, Reserved, Succeeds
from batchyard.model.cluster import STATE_VOLUME, VolumeName
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, Directory, File, Package, Service, Template
from batchyard.model.schema import MIB, Line, Url, WallTime, matching
from batchyard.model.secret import Secret
from batchyard.model.view import NodeView
from batchyard.recipes import home
from batchyard.recipes.jobs import scratch_of
from batchyard.recipes.selinux import labelled
from batchyard.recipes.sources import repository

PORT = 9618
# HTCondor's commands find no daemon on a host whose name has no dot.
DOMAIN = "internal"
_UPSTREAM = "https://research.cs.wisc.edu/htcondor/repo"
_TOKEN = "/etc/condor/tokens.d/batchyard"


class Settings(Attributes):
    volume: VolumeName = Field(default="spool", description="The volume for a queue, on a submit node but the head.")
    max_walltime: WallTime | None = Field(default=None, description="As `48:00:00`. A job that runs longer is held.")
    config: dict[Annotated[str, matching(r"[A-Za-z_][\w.]*", "the name of an HTCondor setting")], Line] = Field(
        default_factory=dict, description="More settings, such as `MAX_JOBS_PER_OWNER: 5000`."
    )
    repository: Url | None = Field(
        default=None, description="With none, Debian 13's packages, or else HTCondor's 24.0."
    )
    key: Url = Field(default=f"{_UPSTREAM}/keys/HTCondor-24.0-Key", description="The repository's signing key.")


def _condor(node: NodeView, settings: Settings) -> Yields:
    """One daemon starts all the others, so each of a node's HTCondor recipes yields the same."""
    parts = [part for part in ("manager", "submit", "execute") if f"htcondor.{part}" in node.recipes]
    usual = node.os.pick(
        debian13=None,
        debian=f"{_UPSTREAM}/{node.os.distribution}/24.0",
        el=f"{_UPSTREAM}/24.0/el9/$basearch/release",
    )
    if url := settings.repository or usual:
        yield from repository(node, "htcondor", url, settings.key, f"{node.os.codename} main")
    yield Package("condor")
    volume = node.volume(STATE_VOLUME if node.is_head else settings.volume) if parts != ["execute"] else None
    if volume:
        yield Directory(f"{volume}/htcondor", owner="condor", group="condor", recursive=True)
        yield from labelled(node, f"{volume}/htcondor", "condor_var_lib_t")
    for part in ("fitness", "start-job") if "execute" in parts else ():
        yield Template(f"/usr/local/libexec/htcondor-{part}", f"htcondor/{part}.sh.j2", mode=0o755, phase="install")
    yield Template(
        "/etc/systemd/system/condor.service.d/batchyard.conf",
        "htcondor/condor.conf.j2",
        volume=volume,
        own_home=home.is_ours(node),
        phase="install",
    )
    key = File("/etc/condor/passwords.d/POOL", Secret("htcondor"), mode=0o600)
    config = Template(
        "/etc/condor/config.d/90-batchyard.config",
        "htcondor/config.j2",
        cluster=node.cluster,
        manager=node.cluster.one(recipe="htcondor.manager"),
        domain=DOMAIN,
        parts=parts,
        volume=volume,
        pool=node.pool,
        size=(node.cpus, node.memory // MIB) if node.is_container else None,
        more=settings.config,
        limits="execute" in parts and node.settings["jobs"].limits and not node.is_container,
        scratch=scratch_of(node) if "execute" in parts else None,
        gpus=node.gpus,
        seconds=sum(int(part) * 60**at for at, part in enumerate(reversed((settings.max_walltime or "0").split(":")))),
        own_name=None if node.cluster.names.are_bare else node.cluster.names.host(node.name),
        prover=node.settings["verify"].account or PROOF_USER,
    )
    yield from (key, config, Port(PORT), Reserved(PORT))
    sign = f"condor_token_create -identity condor@{node.cluster.name} -key POOL"
    run = f"umask 077; mkdir -p /etc/condor/tokens.d; {sign} >{_TOKEN}~; mv {_TOKEN}~ {_TOKEN}"
    yield Command("sign this node's token", run=run, unless=f"test -s {_TOKEN}", on_change=[key])
    yield Command(
        "reload HTCondor", run="! systemctl -q is-active condor || systemctl reload condor", on_change=[key, config]
    )
    yield Service("condor", disruptive=parts != ["manager", "submit"])


@recipe("htcondor.manager", Settings, batch_server="htcondor")
def manager(node: NodeView, settings: Settings) -> Yields:
    yield from _condor(node, settings)
    yield Listening(PORT)
    yield Succeeds("HTCondor's negotiator answers", "condor_userprio")


@recipe("htcondor.submit", Settings)
def submit(node: NodeView, settings: Settings) -> Yields:
    yield from _condor(node, settings)
    ask = "condor_q -totals"
    wait = f"for _ in $(seq 100); do ! {ask} >/dev/null 2>&1 || exit 0; sleep 0.3; done; {ask}"
    yield Command("wait for HTCondor's queue", run=wait, unless=ask)
    script = Template("/usr/local/libexec/htcondor-lost-jobs", "htcondor/lost-jobs.sh.j2", mode=0o755)
    unit = Template("/etc/systemd/system/htcondor-lost-jobs.service", "htcondor/lost-jobs.service.j2")
    yield from (script, unit, Service("htcondor-lost-jobs", restart_on=[script, unit]))
    yield Succeeds("HTCondor's queue answers", ask)


@recipe("htcondor.execute", Settings, batch_worker="htcondor")
def execute(node: NodeView, settings: Settings) -> Yields:
    yield from _condor(node, settings)
    yield Listening(PORT)
    yield Succeeds("the manager takes this node's token", "condor_ping -type collector -quiet ADVERTISE_STARTD")

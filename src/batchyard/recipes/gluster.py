"""One GlusterFS volume over a pool's disks, and its clients."""

from pydantic import Field

from batchyard.model.checks import Listening, Port, Reserved, Succeeds
from batchyard.model.cluster import VolumeName
from batchyard.model.errors import InputError
from batchyard.model.recipe import Yields, recipe
from batchyard.model.resources import Command, Directory, Package, Service, Template
from batchyard.model.view import Node, NodeView
from batchyard.recipes.firewall import behind_firewall
from batchyard.recipes.mounts import Guarded, MountPoint, guarded
from batchyard.recipes.selinux import labelled
from batchyard.recipes.sources import repository

# CentOS's package for this repository would also enable one of unsigned test builds.
_STORAGE_SIG = "https://mirror.stream.centos.org/SIGs/9-stream/storage/$basearch/gluster-11/"
_ITS_KEY = "https://www.centos.org/keys/RPM-GPG-KEY-CentOS-SIG-Storage"
_ASSEMBLE = "/usr/local/sbin/batchyard-gluster"
# A client that has lost its daemon must be mounted anew. With no replicas, each brick that is away hides files.
_CHECK = """stat -f "$1" >/dev/null || {{ pgrep -f "^/usr/sbin/glusterfs .* $1$" || umount -lci "$1"; exit 1; }}
bricks=$(cat "$1"/.meta/graphs/active/*-client-*/private) || exit
away=$(echo "$bricks" | grep -c '^connected = 0')
[ "$away" -lt {replicas} ] || {{ echo "$away of its bricks are away"; exit 1; }}"""


class Settings(Guarded):
    volume: VolumeName = Field(default="gluster", description="The pool's volume that holds a server's brick.")
    replicas: int = Field(default=1, ge=1, description="Copies of each file. It cannot change later.")
    mount: MountPoint = Field(default="/gluster", description="Where clients mount it.")


def _servers(node: NodeView) -> list[Node]:
    if not (servers := node.cluster.all(recipe="gluster.server")):
        raise InputError('needs a node with the role "gluster_server"')
    return servers


def _source(node: NodeView) -> Yields:
    """Enterprise Linux has no server, and a client of release 6."""
    return repository(node, "gluster", _STORAGE_SIG, _ITS_KEY) if node.os.family == "el" else ()


@recipe("gluster.server", Settings, late=True)
def server(node: NodeView, settings: Settings) -> Yields:
    servers, volume = _servers(node), node.volume(settings.volume)
    if settings.replicas == 2:
        raise InputError("gluster.replicas: with 2 copies, neither can tell which is right after a split; use 1 or 3")
    if len(servers) % settings.replicas:
        raise InputError(f"{settings.replicas} replicas need a multiple of that many servers, not {len(servers)}")
    yield from _source(node)
    if node.os.family == "el":  # the system's policy has no types for Gluster
        yield Package("glusterfs-selinux")
    unit = Template("/etc/systemd/system/glusterd.service.d/batchyard.conf", "gluster/glusterd.conf.j2", volume=volume)
    config = Template("/etc/glusterfs/glusterd.vol", "gluster/glusterd.vol.j2")
    if node.os.distribution == "ubuntu":
        yield Package("glusterfs-cli")
    yield from (Package("glusterfs-server"), unit, config, Directory(f"{volume}/state"))
    yield Directory(f"{volume}/brick", mode=0o1777, once=True)
    yield from (Port(24007, exact=True), Port("49152-49251", exact=True), *behind_firewall("glusterd"))
    yield from labelled(node, f"{volume}/brick", "glusterd_brick_t")
    yield from labelled(node, f"{volume}/state", "glusterd_var_lib_t")
    yield Service("glusterd", restart_on=[unit, config])
    yield from (Listening(24007), Reserved(24007))
    yield Template(_ASSEMBLE, "gluster/assemble.sh.j2", mode=0o755, phase="install")
    if node.name == servers[0].name:
        bricks = " ".join(f"{peer.name}:/srv/{peer.settings['gluster'].volume}/brick" for peer in servers)
        call = f"{node.cluster.name} {settings.replicas} {bricks}"
        yield Command(
            "assemble the Gluster volume",
            run=f"{_ASSEMBLE} make {call}",
            unless=f"{_ASSEMBLE} check {call}",
            phase="join",
        )
    served = f"pgrep -f -- '^/usr/sbin/glusterfsd .*--brick-name {volume}/brick '"
    started = f"grep -qsx status=1 {volume}/state/vols/{node.cluster.name}/info"
    # Servers that do this at once lock each other out.
    start = f"gluster --mode=script volume start {node.cluster.name} force"
    run = f"for _ in $(seq 20); do ! {served} || exit 0; {start} || sleep 2; done"
    own = f"ls {volume}/state/vols/{node.cluster.name}/bricks/{node.name}:*"
    yield Command("start its Gluster brick", run=run, unless=f"! {started} || ! {own} || {served}")
    yield Succeeds("its Gluster brick is served", served)


@recipe("gluster.client", Settings, late=True)
def client(node: NodeView, settings: Settings) -> Yields:
    first, *others = _servers(node)
    node.cluster.wait_for(first, "gluster.server")
    yield from (*_source(node), Package(debian="glusterfs-client", el="glusterfs-fuse"))
    # The first three are enough to learn of the rest, so more servers change no client.
    spares = [f"backup-volfile-servers={':'.join(peer.name for peer in others[:2])}"] if others else []
    yield from guarded(
        settings.mount,
        settings,
        _CHECK.format(replicas=(first.settings["gluster"].replicas + 1) // 2),
        source=f"{first.name}:/{node.cluster.name}",
        kind="glusterfs",
        options=("nosuid", "nodev", *spares),
    )

"""One /home for the cluster. It lives on the head's data volume, and reaches other VMs by NFS."""

from batchyard.model.checks import Listening, Succeeds
from batchyard.model.errors import InputError, listed
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, Directory, Link, Package, Service, Template
from batchyard.model.view import CONTAINER_HOMES, DATA, PROOF_USER, STATE, NodeView
from batchyard.recipes.selinux import selinux_allows
from batchyard.recipes.volumes import needs_volume

HOMES = f"{DATA}/home"


@recipe("home")
def home(node: NodeView, settings: Attributes) -> Yields:
    head = node.cluster.head
    if "home" not in head.profile.recipes:
        raise InputError(f'{head.name} keeps the homes, so it needs the role "users" too')
    node.cluster.wait_for(head, "home")
    yield Package(debian="nfs-kernel-server" if node.is_head else "nfs-common", el="nfs-utils")
    for unit in (
        "rpcbind.service",
        "rpcbind.socket",
        "rpc-statd.service",
        "rpc-statd-notify.service",
        "nfs-idmapd.service",
    ):
        yield Link(f"/etc/systemd/system/{unit}", "/dev/null", phase="install")  # NFS 4 with numeric ids needs none
    if node.os.family == "el":
        yield from selinux_allows("use_nfs_home_dirs")
    if node.is_head:
        yield from _serve(node)
    local = HOMES if node.is_head else CONTAINER_HOMES if node.is_container else None
    mount = Template("/etc/systemd/system/home.mount", "home/home.mount.j2", local=local, server=head.address)
    yield mount
    yield Service("home.mount", restart_on=[mount], disruptive=True)
    yield Succeeds("/home is the shared one", f"timeout 20 test -d /home/{PROOF_USER} && mountpoint /home")


def _serve(node: NodeView) -> Yields:
    sharers = node.cluster.all(recipe="home")
    users = node.cluster.head.settings["users"].root
    for profile in dict.fromkeys(sharer.profile for sharer in sharers):
        if strangers := [name for name in profile.settings["users"].root if name not in users]:
            raise InputError(
                f"pool {profile.pool.name} has users that the head, which keeps the homes, lacks: {listed(strangers)}"
            )
    yield Directory(HOMES)
    for name in (*users, PROOF_USER):
        yield Directory(f"{HOMES}/{name}", owner=name, group=name, mode=0o700, once=True)
    config = Template("/etc/nfs.conf.d/batchyard.conf", "home/nfs.conf.j2", state=STATE, phase="install")
    after_volume = needs_volume("nfs-server")
    yield from (config, after_volume, needs_volume("nfsdcld", STATE))
    yield Template("/etc/systemd/system/nfsdcld.service.d/ready.conf", "home/nfsdcld.conf.j2", phase="install")
    if node.is_container:
        return
    clients = [peer.address for peer in node.cluster.admitted(recipe="home") if peer.name != node.cluster.head.name]
    exports = Template(
        "/etc/exports.d/batchyard.exports", "home/exports.j2", homes=HOMES, clients=clients, phase="join"
    )
    yield exports
    yield Service("nfs-server", restart_on=[config, after_volume])
    yield Command("export /home to the members", run="exportfs -r", on_change=[exports], phase="join")
    yield Listening(2049)

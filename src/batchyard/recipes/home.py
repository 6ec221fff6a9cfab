"""One /home for the cluster: a site's own, or else one on the head's data volume, which reaches other VMs by NFS."""

from typing import Annotated

from pydantic import Field

from batchyard.model.accounts import PROOF_USER
from batchyard.model.checks import Listening, Succeeds
from batchyard.model.errors import InputError, listed
from batchyard.model.recipe import Yields, recipe
from batchyard.model.resources import Command, Directory, Package, Service, Template
from batchyard.model.schema import matching
from batchyard.model.view import CONTAINER_HOMES, DATA, STATE, NodeView
from batchyard.recipes import nfs, sssd
from batchyard.recipes.mounts import guarded
from batchyard.recipes.repeating import repeating
from batchyard.recipes.selinux import labelled, selinux_allows
from batchyard.recipes.users import group_of
from batchyard.recipes.volumes import needs_volume

# Any user could listen on 2049 while the server is away. The firewall cannot tell them apart, as the kernel's server
# takes a connection under the uid of whomever it served last. NFS's own clients use the ports from 665.
NFS_PORT = 649
HOMES = f"{DATA}/home"
SLOTS = f"{HOMES}/.batchyard-transfers"
EXISTING = "existing"


class Settings(nfs.Export):
    source: (
        Annotated[str, matching(f"{EXISTING}|{nfs.SOURCE}", "an export, such as files.example.org:/home")] | None
    ) = Field(
        default=None,
        description=f"`SERVER:/PATH`, or `{EXISTING}` where the machines have `/home` already. With none, the head's.",
    )


def is_ours(node: NodeView) -> bool:
    """Then the unit `home.mount` has it. An outside one is under the guard."""
    return not node.settings["home"].source


@recipe("home.probe", Settings)
def probe(node: NodeView, settings: Settings) -> Yields:
    return (
        nfs.tried(node, "/home", settings.source, settings) if settings.source and settings.source != EXISTING else ()
    )


@recipe("home", Settings)
def home(node: NodeView, settings: Settings) -> Yields:
    head = node.cluster.head
    if "home" not in head.profile.recipes:
        raise InputError(f'{head.name} keeps the homes, so it needs the role "users" too')
    node.require_same(head, "home", ["source"])
    yield Package("python3")  # for `batchyard run`
    if node.os.family == "el":
        yield from selinux_allows("use_nfs_home_dirs")
    if node.is_head:
        _require_all_users(node)
    if settings.source == EXISTING:
        yield from guarded("/home", settings, 'stat -f "$1" >/dev/null')
    elif settings.source:
        yield from nfs.mounted(node, "/home", settings.source, settings)
    elif node.cluster.joins:
        raise InputError("the outside server's jobs expect their owners' homes, so name those as home.source")
    else:
        yield from _from_head(node)


def _from_head(node: NodeView) -> Yields:
    head = node.cluster.head
    node.cluster.wait_for(head, "home")
    yield from nfs.client(serves=node.is_head)
    if node.is_head:
        yield from _serve(node)
    local = HOMES if node.is_head else CONTAINER_HOMES if node.is_container else None
    mount = Template(
        "/etc/systemd/system/home.mount", "home/home.mount.j2", local=local, server=head.address, port=NFS_PORT
    )
    yield mount
    yield Service("home.mount", restart_on=[mount], disruptive=True)
    yield Succeeds("/home is the shared one", f"timeout 20 test -d /home/{PROOF_USER} && mountpoint /home")


def _require_all_users(node: NodeView) -> None:
    users = node.settings["users"].root
    for profile in (profile for profile in node.cluster.profiles if "home" in profile.recipes):
        if strangers := [name for name in profile.settings["users"].root if name not in users]:
            raise InputError(
                f"pool {profile.pool.name} has users that the head, which keeps the homes, lacks: {listed(strangers)}"
            )


def _serve(node: NodeView) -> Yields:
    yield from (Directory(HOMES), *labelled(node, HOMES, "/home"))
    groups = {name: group_of(node, name) for name in node.settings["users"].root} | {PROOF_USER: PROOF_USER}
    for name, group in groups.items():
        yield Directory(f"{HOMES}/{name}", owner=name, group=group, mode=0o700, once=True)
    # `batchyard run` locks its bytes. Any user can write to it, so it is never read.
    yield Command("count all users' transfers", run=f"install -m 666 /dev/null {SLOTS}", unless=f"test -f {SLOTS}")
    if directory := sssd.settings_file(node):
        make = f"{sssd.SCRIPT} homes {HOMES}"
        yield Command("make the homes of the directory's users", run=make, on_change=[directory])
        yield from repeating("homes", "Makes the homes of the directory's new users", make, 120)
    if node.os.family == "el":
        yield from (Directory(f"{STATE}/nfs", once=True), *labelled(node, f"{STATE}/nfs", "var_lib_nfs_t"))
    config = Template("/etc/nfs.conf.d/batchyard.conf", "home/nfs.conf.j2", state=STATE, port=NFS_PORT, phase="install")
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
    yield Listening(NFS_PORT)

"""xrootd: one redirector before any number of data servers."""

import hashlib
from collections.abc import Iterable
from ipaddress import IPv4Network

from pydantic import Field

from batchyard.model.checks import Listening, Port, Reserved, Roster, Succeeds, Uncallable
from batchyard.model.cluster import VolumeName
from batchyard.model.errors import InputError, unknown
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Directory, File, Package, Phase, Resource, Service, Template
from batchyard.model.secret import Secret
from batchyard.model.view import NodeView
from batchyard.recipes.builds import environment
from batchyard.recipes.firewall import behind_firewall
from batchyard.recipes.mounts import MountPoint
from batchyard.recipes.users import UserName
from batchyard.recipes.volumes import needs_volume

REDIRECTOR_PORT, DATA_PORT, CLUSTER_PORT = 1094, 1095, 1213
_KEYS, _KEYTAB = "/etc/xrootd/keys", "/etc/xrootd/users.keytab"
_SERVERS = r"timeout 20 xrdfs localhost locate '*' | grep -oE '[0-9]+(\.[0-9]+){3}' | xargs -r getent hosts"


class Settings(Attributes):
    export: MountPoint = Field(default="/data", description="The top of the name space.")
    volume: VolumeName = Field(default="xrootd", description="The pool's volume that holds a data server's files.")
    writers: tuple[UserName, ...] = Field(
        default=(), description="Users who may write anywhere. All others write under `EXPORT/user/NAME/` only."
    )
    guests: tuple[IPv4Network, ...] = Field(
        default=(), description="Networks beyond the cluster that may read, and with `trust_names` write."
    )
    trust_names: bool = Field(
        default=False,
        description="Believe the name that a client gives: users of a directory can write, and so can an impostor.",
    )


def _keytab(path: str, owner: str, rows: Iterable[str]) -> File:
    return File(path, "".join(f"0 {row}\n" for row in rows), owner=owner, mode=0o400)


def _key(user: str) -> str:
    """A server finds a key by its number. It refuses one whose name has 8, 16 or 24 letters, as a user's may."""
    number = int(hashlib.sha256(user.encode()).hexdigest()[:15], 16)
    # xrootd 5.8 takes a key with no time of expiry for one that has expired.
    return f"u:{user} n:batchyard N:{number} c:1 e:0 f:0 k:{Secret(f'xrootd.user.{user}')}"


def _groups(node: NodeView) -> dict[str, Secret]:
    """Rights go to a secret group for each local user, as a reader with no key can claim any name and any group."""
    pools = (profile.settings["users"].root for profile in node.cluster.profiles if "users" in profile.recipes)
    return {user: Secret(f"xrootd.user.{user}", "short") for user in sorted(set[str]().union(*pools))}


def user_keys(node: NodeView) -> Yields:
    """With these, the node's local users write as themselves, through any build of the client."""
    servers = [profile for profile in node.cluster.profiles if "xrootd.server" in profile.recipes]
    if "users" in node.recipes and not all(profile.settings["xrootd"].trust_names for profile in servers):
        yield environment(40, "xrootd", keys=_KEYS)
        yield from (_keytab(f"{_KEYS}/{user}.keytab", user, [_key(user)]) for user in node.settings["users"].root)


def _daemons(
    node: NodeView, settings: Settings, part: str, port: int, volume: str, *more: Resource, **values: object
) -> Yields:
    phase: Phase = "configure" if volume else "join"  # the redirector lists the data servers
    config = Template(
        f"/etc/xrootd/xrootd-{part}.cfg",
        "xrootd/xrootd.cfg.j2",
        redirector=node.cluster.one(recipe="xrootd.redirector"),
        cluster_port=CLUSTER_PORT,
        port=port,
        export=settings.export,
        volume=volume,
        phase=phase,
        **values,
    )
    units = [f"xrootd@{part}", f"cmsd@{part}"]
    yield from (Package("xrootd-server"), Package("xrootd-client"), config, *more, *user_keys(node))
    yield from (needs_volume(unit, volume) for unit in units if volume)
    yield from (Port(port, guests=settings.guests, exact=True, purpose="xrootd"), *behind_firewall(*units))
    yield Service(f"xrootd@{part}", restart_on=[config, *more], phase=phase)
    yield Service(f"cmsd@{part}", restart_on=[config], phase=phase)
    yield from (Listening(port), Reserved(port), Uncallable(CLUSTER_PORT))


@recipe("xrootd.redirector", Settings)
def redirector(node: NodeView, settings: Settings) -> Yields:
    peers = node.cluster.all(recipe="xrootd.server")
    subscribers = dict.fromkeys(["127.0.0.1", node.address, *(peer.address for peer in peers)])
    yield from _daemons(node, settings, "redirector", REDIRECTOR_PORT, "", subscribers=subscribers)
    yield from (Listening(CLUSTER_PORT), Port(CLUSTER_PORT, exact=True), Reserved(CLUSTER_PORT))
    yield Roster("xrootd's redirector", _SERVERS, tuple(peer.name for peer in peers))


@recipe("xrootd.server", Settings)
def server(node: NodeView, settings: Settings) -> Yields:
    volume = node.volume(settings.volume)
    node.require_same(node.cluster.one(recipe="xrootd.redirector"), "xrootd", ["export"])
    yield Directory(f"{volume}{settings.export}", owner="xrootd", group="xrootd", recursive=True)
    groups = {} if settings.trust_names else _groups(node)
    for user in settings.writers:
        if user not in groups and not settings.trust_names:
            raise InputError(
                f"xrootd.writers: {unknown('local user', user, groups)}; any other needs xrootd.trust_names"
            )
    rights = Template(
        "/etc/xrootd/access", "xrootd/access.j2", settings=settings, groups=groups, owner="xrootd", mode=0o400
    )
    rows = [f"g:{group} {_key(user)}" for user, group in groups.items()]
    keytabs = [_keytab(_KEYTAB, "xrootd", rows)] if rows else []  # xrootd does not start with an empty one
    yield from _daemons(node, settings, "data", DATA_PORT, volume, rights, *keytabs, keytab=_KEYTAB if rows else "")
    yield Succeeds("xrootd serves its files", f"timeout 20 xrdfs localhost:{DATA_PORT} stat {settings.export}")


@recipe("xrootd.client", Settings)
def client(node: NodeView, settings: Settings) -> Yields:
    yield from (Package("xrootd-client"), *user_keys(node))
    for peer in node.cluster.all(recipe="xrootd.redirector"):
        yield Succeeds("xrootd's redirector answers", f"timeout 20 xrdfs {peer.name} query config version")

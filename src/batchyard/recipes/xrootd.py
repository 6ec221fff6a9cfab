"""xrootd: one redirector before any number of data servers."""

from ipaddress import IPv4Network

from pydantic import Field

from batchyard.model.checks import Listening, Port, Roster, Succeeds
from batchyard.model.cluster import VolumeName
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Directory, Package, Resource, Service, Template
from batchyard.model.view import NodeView
from batchyard.recipes.firewall import behind_firewall
from batchyard.recipes.mounts import MountPoint
from batchyard.recipes.users import UserName
from batchyard.recipes.volumes import needs_volume

REDIRECTOR_PORT, DATA_PORT, CLUSTER_PORT = 1094, 1095, 1213
_SERVERS = r"timeout 20 xrdfs localhost locate '*' | grep -oE '[0-9]+(\.[0-9]+){3}' | xargs -r getent hosts"


class Settings(Attributes):
    export: MountPoint = Field(default="/data", description="The top of the name space.")
    volume: VolumeName = Field(default="xrootd", description="The pool's volume that holds a data server's files.")
    writers: tuple[UserName, ...] = Field(
        default=(), description="Users who may write anywhere. All others write under `EXPORT/user/NAME/` only."
    )
    guests: tuple[IPv4Network, ...] = Field(
        default=(), description="Networks beyond the cluster that may connect. They are trusted as members are."
    )


def _daemons(node: NodeView, settings: Settings, part: str, port: int, volume: str, *more: Resource) -> Yields:
    config = Template(
        f"/etc/xrootd/xrootd-{part}.cfg",
        "xrootd/xrootd.cfg.j2",
        redirector=node.cluster.one(recipe="xrootd.redirector"),
        cluster_port=CLUSTER_PORT,
        port=port,
        export=settings.export,
        volume=volume,
    )
    units = [f"xrootd@{part}", f"cmsd@{part}"]
    yield from (Package("xrootd-server"), Package("xrootd-client"), config, *more)
    yield from (needs_volume(unit, volume) for unit in units if volume)
    yield from (Port(port, guests=settings.guests, exact=True, purpose="xrootd"), *behind_firewall(*units))
    yield from (Service(unit, restart_on=[config, *more]) for unit in units)
    yield Listening(port)


@recipe("xrootd.redirector", Settings)
def redirector(node: NodeView, settings: Settings) -> Yields:
    yield from _daemons(node, settings, "redirector", REDIRECTOR_PORT, "")
    yield from (Listening(CLUSTER_PORT), Port(CLUSTER_PORT, exact=True))
    servers = tuple(peer.name for peer in node.cluster.all(recipe="xrootd.server"))
    yield Roster("xrootd's redirector", _SERVERS, servers)


@recipe("xrootd.server", Settings)
def server(node: NodeView, settings: Settings) -> Yields:
    volume = node.volume(settings.volume)
    node.require_same(node.cluster.one(recipe="xrootd.redirector"), "xrootd", ["export"])
    yield Directory(f"{volume}{settings.export}", owner="xrootd", group="xrootd", recursive=True)
    access = Template("/etc/xrootd/access", "xrootd/access.j2", settings=settings)
    yield from _daemons(node, settings, "data", DATA_PORT, volume, access)
    yield Succeeds("xrootd serves its files", f"timeout 20 xrdfs localhost:{DATA_PORT} stat {settings.export}")


@recipe("xrootd.client", Settings)
def client(node: NodeView, settings: Settings) -> Yields:
    yield Package("xrootd-client")
    for peer in node.cluster.all(recipe="xrootd.redirector"):
        yield Succeeds("xrootd's redirector answers", f"timeout 20 xrdfs {peer.name} query config version")

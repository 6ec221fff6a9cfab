"""Host names. The head answers for every member, so no worker's file lists another worker."""

from ipaddress import IPv4Address
from typing import Annotated

from pydantic import AfterValidator, Field

from batchyard.model.checks import Listening, Port, Reaches, Succeeds
from batchyard.model.naming import checked_pattern
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, File, Package, Service, Template
from batchyard.model.schema import matching
from batchyard.model.view import NodeView

Domain = Annotated[
    str,
    AfterValidator(lambda text: text.strip().strip(".").lower()),
    matching(r"(?=.{1,180}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*", "a name in DNS"),
]


class Settings(Attributes):
    forwarders: tuple[IPv4Address, ...] = Field(
        default=(), description="DNS servers for names outside the cluster. With none, the site's router if it has one."
    )
    domain: Domain | None = Field(default=None, description="That of the nodes' full names.")
    pattern: Annotated[str, AfterValidator(checked_pattern)] | None = Field(
        default=None,
        description="Of host names, from `{cluster}`, `{pool}` and at its end `{number}` or `{number:03}`.",
    )
    search: tuple[Domain, ...] = Field(default=(), max_length=5, description="More domains to search for short names.")
    hosts: dict[Domain, IPv4Address] = Field(default_factory=dict, description="Outside names that no DNS server has.")


def _forwarders(node: NodeView, settings: Settings) -> list[object]:
    return [*settings.forwarders] or ([node.cluster.resolver] if node.cluster.resolver else [])


def _resolver(settings: Settings, servers: list[object], node: NodeView) -> Template:
    search = [*filter(None, [settings.domain]), *settings.search]
    return Template("/etc/resolv.conf", "names/resolv.conf.j2", head=node.cluster.head, servers=servers, search=search)


@recipe("names.host", Settings)
def host(node: NodeView, settings: Settings) -> Yields:
    head, names = node.cluster.head, node.cluster.names
    node.cluster.wait_for(head, "names.server")
    yield File("/etc/hostname", f"{names.host(node.name)}\n")
    joins = node.cluster.joins
    server = {joins.name: joins.address} if hasattr(joins, "name") else {}
    own = {node.address: names.aliases(node.name), head.address: names.aliases(head.name)}
    yield Template("/etc/hosts", "names/hosts.j2", own=own, outside=settings.hosts | server)
    if node.has_own_system and node.os.family == "debian":
        yield File("/etc/dhcp/dhclient-enter-hooks.d/batchyard", "make_resolv_conf() { :; }\n", phase="install")
    if node.has_own_system:
        quiet = File(
            "/etc/NetworkManager/conf.d/batchyard.conf", "[main]\ndns=none\nrc-manager=unmanaged\n", phase="install"
        )
        run = "! systemctl -q is-active NetworkManager || systemctl reload NetworkManager"
        yield from (quiet, Command("leave resolv.conf to batchyard", run=run, on_change=[quiet], phase="install"))
    yield _resolver(settings, [head.address, *settings.forwarders[:2]], node)  # outside names outlast the head
    yield Command(
        "set the host name",
        run="hostname -F /etc/hostname",
        unless=f'read -r name </proc/sys/kernel/hostname && [ "$name" = {names.host(node.name)} ]',
    )
    yield from (Reaches(str(server), 53, "DNS", "udp, tcp") for server in settings.forwarders)
    yield Succeeds("the head's DNS knows this node", f"getent -s dns hosts {node.name} | grep -w {node.address}")


@recipe("names.server", Settings)
def server(node: NodeView, settings: Settings) -> Yields:
    if not node.is_head:
        return
    forwarders = _forwarders(node, settings)
    unit = Template("/etc/systemd/system/dnsmasq.service", "names/dnsmasq.service.j2", phase="install")
    config = Template(
        "/etc/batchyard/dnsmasq.conf", "names/dnsmasq.conf.j2", address=node.address, forwarders=forwarders
    )
    known = {peer.address: node.cluster.names.aliases(peer.name) for peer in node.cluster.admitted()}
    members = Template("/etc/batchyard/members", "names/members.j2", members=known, phase="join")
    yield from (Package(debian="dnsmasq-base", el="dnsmasq"), unit, config, members)
    yield Service("dnsmasq", restart_on=[unit, config])
    yield Command("reload the members' names", run="systemctl reload dnsmasq", on_change=[members], phase="join")
    yield from (Listening(53), Port(53, "udp"))


@recipe("names.probe", Settings)
def probe(node: NodeView, settings: Settings) -> Yields:
    """For a machine with no head."""
    yield Template("/etc/hosts", "names/hosts.j2", own={}, outside=settings.hosts)
    yield _resolver(settings, _forwarders(node, settings), node)

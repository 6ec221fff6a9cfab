"""Host names. The head answers for every member, so no worker's file lists another worker."""

from ipaddress import IPv4Address

from pydantic import Field

from batchyard.model.checks import Listening, Succeeds
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, File, Package, Service, Template
from batchyard.model.view import NodeView


class Settings(Attributes):
    forwarders: tuple[IPv4Address, ...] = Field(
        default=(), description="DNS servers for names outside the cluster. With none, the site's router if it has one."
    )


@recipe("names.host", Settings)
def host(node: NodeView, settings: Settings) -> Yields:
    head = node.cluster.head
    node.cluster.wait_for(head, "names.server")
    yield File("/etc/hostname", f"{node.name}\n")
    yield Template("/etc/hosts", "names/hosts.j2", name=node.name, address=node.address, head=head)
    if node.has_own_system and node.os.family == "debian":
        yield File("/etc/dhcp/dhclient-enter-hooks.d/batchyard", "make_resolv_conf() { :; }\n", phase="install")
    if node.has_own_system:
        quiet = File(
            "/etc/NetworkManager/conf.d/batchyard.conf", "[main]\ndns=none\nrc-manager=unmanaged\n", phase="install"
        )
        run = "! systemctl -q is-active NetworkManager || systemctl reload NetworkManager"
        yield from (quiet, Command("leave resolv.conf to batchyard", run=run, on_change=[quiet], phase="install"))
    yield Template("/etc/resolv.conf", "names/resolv.conf.j2", head=head)
    yield Command(
        "set the host name",
        run="hostname -F /etc/hostname",
        unless=f'read -r name </proc/sys/kernel/hostname && [ "$name" = {node.name} ]',
    )
    yield Succeeds("the head's DNS knows this node", f"getent -s dns hosts {node.name} | grep -w {node.address}")


@recipe("names.server", Settings)
def server(node: NodeView, settings: Settings) -> Yields:
    if not node.is_head:
        return
    forwarders = settings.forwarders or ([node.cluster.resolver] if node.cluster.resolver else [])
    unit = Template("/etc/systemd/system/dnsmasq.service", "names/dnsmasq.service.j2", phase="install")
    config = Template(
        "/etc/batchyard/dnsmasq.conf", "names/dnsmasq.conf.j2", address=node.address, forwarders=forwarders
    )
    members = Template("/etc/batchyard/members", "names/members.j2", members=node.cluster.admitted(), phase="join")
    yield from (Package(debian="dnsmasq-base", el="dnsmasq"), unit, config, members)
    yield Service("dnsmasq", restart_on=[unit, config])
    yield Command("reload the members' names", run="systemctl reload dnsmasq", on_change=[members], phase="join")
    yield Listening(53)

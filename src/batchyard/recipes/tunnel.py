"""WireGuard between a cluster's sites. All that crosses goes through the head, so only the head lists peers."""

from ipaddress import IPv4Address

from batchyard.model.checks import ANYBODY, Port, Reaches, Succeeds
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, File, Package, Phase, Service, Template
from batchyard.model.secret import Secret
from batchyard.model.view import TUNNEL_PORT, NodeView

_SCRIPT = "/usr/local/sbin/batchyard-tunnel"


def _key(node: str, *, public: bool) -> Secret:
    return Secret(f"tunnel.{node}", "wireguard-public" if public else "wireguard")


@recipe("tunnel")
def tunnel(node: NodeView, settings: Attributes) -> Yields:
    cluster, head, own = node.cluster, node.cluster.head, node.site.name
    beyond = [net for site, net in cluster.subnets.items() if site != own and {site, own} & cluster.tunnelled]
    if node.is_head:
        yield Port(TUNNEL_PORT, "udp", ANYBODY, purpose="WireGuard from the other sites")
        members = [member for member in cluster.admitted() if member.name != head.name]
        peers = [(_key(member.name, public=True), [member.address], "") for member in members]
        routes = [each.address for each in members if any(IPv4Address(each.address) in net for net in beyond)]
    else:
        cluster.wait_for(head, "tunnel")
        endpoint = (cluster.endpoint if own in cluster.tunnelled else None) or head.address
        routes = list(map(str, beyond))
        peers = [(_key(head.name, public=True), routes, endpoint if ":" in endpoint else f"{endpoint}:{TUNNEL_PORT}")]
    phase: Phase = "join" if node.is_head else "configure"
    config = Template(
        "/etc/batchyard/tunnel.conf",
        "tunnel/tunnel.conf.j2",
        key=_key(node.name, public=False),
        port=TUNNEL_PORT if node.is_head else 0,
        peers=peers,
        mode=0o600,
        phase=phase,
    )
    # The first line is the node's own address and part; each further one leads into the tunnel.
    rows = [f"{node.address} {'hub' if node.is_head else 'spoke'}", *routes]
    ways = File("/etc/batchyard/tunnel.routes", "".join(f"{row}\n" for row in rows), phase=phase)
    unit = Template("/etc/systemd/system/batchyard-tunnel.service", "tunnel/tunnel.service.j2", phase="install")
    yield from (Package("wireguard-tools"), unit, config, ways)
    yield Template(_SCRIPT, "tunnel/tunnel.sh.j2", mode=0o755, phase="install")
    yield Service("batchyard-tunnel", restart_on=[unit])
    yield Command("take up the tunnel's peers", run=_SCRIPT, on_change=[config, ways], phase=phase)
    yield Succeeds("the tunnel is up", "wg show batchyard >/dev/null")
    if own in cluster.tunnelled:
        host, _, port = peers[0][2].rpartition(":")
        yield Reaches(host, port, "WireGuard to the head", "udp")
        reaches = f"timeout 30 bash -c 'until : </dev/tcp/{head.address}/22; do sleep 1; done'"
        advice = f"echo 'no answer through the tunnel; is UDP open from this site to {peers[0][2]}?'; false"
        yield Command("reach the head", run=f"{reaches} 2>/dev/null || {{ {advice}; }}", on_change=[config])
        yield Succeeds("the tunnel leads to the head", reaches)

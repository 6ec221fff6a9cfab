"""A node's firewall: it refuses all that none of the node's recipes has declared."""

from collections.abc import Iterable
from ipaddress import IPv4Network
from typing import Annotated

from pydantic import BeforeValidator, Field

from batchyard.model.checks import ANYBODY, Port, Reserved, Succeeds, Uncallable
from batchyard.model.layout import MAC_PREFIX, Networks, port_range
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, Link, Package, Template
from batchyard.model.view import NodeView
from batchyard.model.wiring import WiredSite

UNIT = "batchyard-firewall.service"
SCRIPT = "/usr/local/sbin/batchyard-firewall"
# For the programs of jobs, which listen where they like.
HIGH_PORTS = (Port("1024-65535"), Port("1024-65535", "udp"))
_OTHERS = ("firewalld.service", "ufw.service")
_UFW = "/lib/ufw/ufw-init"
_METADATA = "169.254.169.254"


def _opening(text: object) -> str:
    ports, _, protocol = str(text).strip().lower().partition("/")
    if protocol not in ("", "tcp", "udp"):
        raise ValueError(f"{text!r:.60} is not a port with its protocol, such as 8443/tcp or 9000-9100/udp")
    return f"{port_range(ports)}/{protocol or 'tcp'}"


class Settings(Attributes):
    open: dict[Annotated[str, BeforeValidator(_opening)], Networks] = Field(
        default_factory=dict,
        description='More ports for members, each with the networks that reach it: `{"8443/tcp": ["192.0.2.0/24"]}`.',
    )
    trusted: Networks = Field(default=(), description="Networks that reach every port, as members reach theirs.")
    logins_from: Networks = Field(default=ANYBODY, description="Networks that reach SSH on the login nodes.")


def behind_firewall(*units: str) -> Yields:
    """For daemons that would serve anybody: they do not start unless the firewall has."""
    for unit in units:
        yield Template(
            f"/etc/systemd/system/{unit}.service.d/firewall.conf", "firewall/behind.conf.j2", phase="install"
        )


def _members(node: NodeView) -> Iterable[object]:
    for peer in node.cluster.admitted():
        yield peer.address
        for name, site in node.cluster.sites.items():
            if site.wiring and IPv4Network(peer.address).subnet_of(subnet := node.cluster.subnets[name]):
                yield from site.further_addresses(peer.address, subnet).values()


@recipe("firewall", Settings, gathers=True)
def firewall(node: NodeView, settings: Settings) -> Yields:
    cluster, site = node.cluster, node.site
    more = [
        Port(name.partition("/")[0], "udp" if name.endswith("udp") else "tcp", guests, purpose="firewall.open")
        for name, guests in settings.open.items()
    ]
    more += [Port(22, guests=settings.logins_from, purpose="users' logins")] if node.is_entrance else []
    yield from more
    ports = [rule for rule in (*node.ports, *more) if isinstance(rule, Port)]
    # The head changes with the members anyway. Other nodes know them by their range, and so need no list.
    listing = node.is_head or any(port.exact for port in ports)
    beyond = {name: subnet for name, subnet in cluster.subnets.items() if name != site.name}
    rules = Template(
        "/etc/batchyard/firewall.nft",
        "firewall/rules.nft.j2",
        ports=ports,
        members=list(_members(node)) if listing else [],
        fellows=[] if node.is_head else site.fellows(cluster.subnets[site.name]),
        mac_prefix=MAC_PREFIX if isinstance(site, WiredSite) else "",
        routed=[
            each
            for name, subnet in beyond.items()
            if not (node.is_head or {name, site.name} & cluster.tunnelled)
            for each in (cluster.sites[name].fellows(subnet) if name in cluster.sites else [subnet])
        ],
        tunnel="tunnel" in node.recipes,
        subnets=list(cluster.subnets.values()),
        operators=site.operators(cluster.subnets[site.name]),
        trusted=[*settings.trusted, *(cluster.joins.networks if cluster.joins else ())],
        metadata=_METADATA,
        reserved=[rule for rule in node.ports if isinstance(rule, Reserved)],
        uncallable=[rule.port for rule in node.ports if isinstance(rule, Uncallable)],
        phase="join" if listing else "configure",
    )
    yield from (Package("nftables"), rules, Template(SCRIPT, "firewall/load.sh.j2", mode=0o755, phase="install"))
    yield Template(f"/etc/systemd/system/{UNIT}", "firewall/firewall.service.j2", phase="install")
    yield Link(f"/etc/systemd/system/sysinit.target.wants/{UNIT}", f"/etc/systemd/system/{UNIT}", phase="install")
    yield Command(
        "load the firewall",
        run=f"exec {SCRIPT} load{' afresh' * bool(getattr(site, 'ssh_from', ()))}",
        unless=f"set -- check; . {SCRIPT}",
        undo="! nft list table inet batchyard >/dev/null 2>&1 || nft delete table inet batchyard",
        on_change=[rules],
        phase=rules.phase,
    )
    if node.has_own_system:  # either would shut the members out
        masks = [Link(f"/etc/systemd/system/{unit}", "/dev/null") for unit in _OTHERS]
        stop = f"! systemctl -q is-active firewalld || systemctl stop firewalld\n[ ! -x {_UFW} ] || {_UFW} stop"
        again = "".join(
            f"\n! systemctl -q is-enabled {unit} 2>/dev/null || systemctl restart {unit}" for unit in _OTHERS
        )
        yield from masks
        yield Command("stop other firewalls", run=stop, undo=f"systemctl daemon-reload{again}", on_change=masks)
    yield Succeeds("its firewall is as declared", f"{SCRIPT} check")
    yield Succeeds(
        "only root may ask a metadata service", f"nft list chain inet batchyard output | grep '{_METADATA}.*reject'"
    )
    yield Succeeds(
        "only root reads its disks",
        "! runuser -u nobody -- find /dev -maxdepth 1 -type b -readable | grep . >&2",
    )

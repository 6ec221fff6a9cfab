"""Keeps a server's ports to the cluster's members, for daemons that cannot tell who calls."""

from collections.abc import Sequence
from ipaddress import IPv4Network

from batchyard.model.recipe import Yields
from batchyard.model.resources import Command, Package, Service, Template
from batchyard.model.view import NodeView


def fence(node: NodeView, name: str, ports: str, units: Sequence[str], guests: Sequence[IPv4Network] = ()) -> Yields:
    """Only members and `guests` reach the TCP ports, given as nftables takes them. The units start only behind it."""
    unit, table = f"batchyard-fence@{name}.service", f"batchyard_{name}"
    rules = Template(
        f"/etc/batchyard/fences/{name}.nft",
        "fence/rules.nft.j2",
        table=table,
        ports=ports,
        admitted=[*(member.address for member in node.cluster.admitted()), *guests],
        validate='nft --check --file "$1"',
        phase="join",
    )
    yield from (Package("nftables"), rules)
    yield Template("/etc/systemd/system/batchyard-fence@.service", "fence/fence.service.j2", phase="install")
    for behind in units:
        path = f"/etc/systemd/system/{behind}.service.d/fence.conf"
        yield Template(path, "fence/behind.conf.j2", fence=unit, phase="install")
    yield Command(
        f"admit only members to {name}",
        run=f"nft --file {rules.name}",
        unless=f"nft list chain inet {table} input | grep -q reject",
        on_change=[rules],
        phase="join",
    )
    yield Service(unit)

"""One clock for the cluster: the head follows its servers, and every other node follows the head."""

from pydantic import Field

from batchyard.model.checks import Port, Reaches
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Package, Service, Template
from batchyard.model.schema import HostName
from batchyard.model.view import NodeView


class Settings(Attributes):
    servers: tuple[HostName, ...] = Field(
        default=(), description="NTP servers for the head. With none, it keeps the time that its host gave it."
    )


@recipe("time", Settings)
def time(node: NodeView, settings: Settings) -> Yields:
    yield Package("chrony")
    if node.is_container:  # it shares its host's clock
        return
    config = Template(
        node.os.pick(debian="/etc/chrony/chrony.conf", el="/etc/chrony.conf"),
        "time/chrony.conf.j2",
        servers=settings.servers if node.is_head else [node.cluster.head.address],
        sleeps=any(
            each.pool.standby or each.pool.leased for each in node.cluster.profiles if each.pool.name == node.pool
        ),
        serves=list(node.cluster.subnets.values()) if node.is_head else [],
    )
    yield config
    if node.is_head:
        yield Port(123, "udp")
        yield from (Reaches(server, 123, "NTP", "udp") for server in settings.servers)
    yield Service(debian="chrony", el="chronyd", restart_on=[config])

"""Squid, as a cache for CVMFS. It is no way out for anything else."""

from typing import Annotated

from pydantic import Field

from batchyard.model.checks import Listening, Port, Succeeds
from batchyard.model.errors import InputError
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Package, Service, Template
from batchyard.model.schema import MIB, Size, matching, shown_size
from batchyard.model.view import NodeView
from batchyard.recipes.firewall import behind_firewall

PORT = 3128
_REFUSES = (
    rf"""bash -c 'exec 3<>/dev/tcp/127.0.0.1/{PORT}; printf "GET http://elsewhere.invalid/ HTTP/1.0\r\n\r\n" >&3; """
    """grep "^HTTP/1.. 403" <&3'"""
)


class Settings(Attributes):
    size: Size = Field(default="4G", description="The cache's size, on the system disk.")  # type: ignore[assignment]
    destinations: tuple[
        Annotated[str, matching(r"\.?[a-z0-9][a-z0-9.-]*", "a host name, or a domain after a dot")], ...
    ] = Field(
        default=(
            "cvmfs-stratum-one.cern.ch",
            "cernvmfs.gridpp.rl.ac.uk",
            ".opensciencegrid.org",
            "cvmfsrep.grid.sinica.edu.tw",
            "cvmfs-stratum-one.ihep.ac.cn",
            ".openhtc.io",
        ),
        min_length=1,
        description="The only servers that it fetches from. A leading dot takes in a whole domain.",
    )


@recipe("squid", Settings)
def squid(node: NodeView, settings: Settings) -> Yields:
    if 2 * settings.size > node.disk:
        raise InputError(f"squid.size: a cache of {shown_size(settings.size)} needs a disk of twice that")
    config = Template(
        "/etc/squid/squid.conf",
        "squid/squid.conf.j2",
        validate='squid -k parse -f "$1"',
        port=PORT,
        subnets=list(node.cluster.subnets.values()),
        destinations=settings.destinations,
        megabytes=settings.size // MIB,
    )
    yield from (Package("squid"), config)
    yield from (Port(PORT, exact=True), *behind_firewall("squid"))
    yield Service("squid", restart_on=[config])
    yield Listening(PORT)
    yield Succeeds("Squid refuses other destinations", _REFUSES)

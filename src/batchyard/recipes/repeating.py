"""Work that a node does at intervals."""

from batchyard.model.recipe import Yields
from batchyard.model.resources import Service, Template


def repeating(name: str, description: str, command: str, seconds: int) -> Yields:
    """Its first run comes after one interval. A failure is logged, and the next run comes all the same."""
    unit = Template(
        f"/etc/systemd/system/batchyard-{name}.service",
        "repeating/repeating.service.j2",
        description=description,
        command=command,
        seconds=seconds,
    )
    yield from (unit, Service(f"batchyard-{name}", restart_on=[unit]))

"""Read-ahead, queue depth and scheduler of each disk. They are set again at every boot."""

from typing import Annotated, Literal

from pydantic import Field

from batchyard.model.checks import Succeeds
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, Service, Template
from batchyard.model.schema import matching
from batchyard.model.view import NodeView

_TUNE = "/usr/local/sbin/batchyard-io"


class Disk(Attributes):
    scheduler: Literal["none", "mq-deadline", "bfq", "kyber"] | None = Field(default=None, description="I/O scheduler.")
    queue_depth: int | None = Field(default=None, ge=4, le=65536, description="Requests that may wait: `nr_requests`.")
    read_ahead_kb: int | None = Field(default=None, ge=0, le=1 << 20, multiple_of=4, description="Read-ahead, in KiB.")


class Settings(Attributes):
    disks: dict[Annotated[str, matching(r"[a-z][a-z0-9-]*", "the name of a disk")], Disk] = Field(
        default_factory=dict, description="By name: `root`, one of the pool's volumes, or a device such as `sdb`."
    )


@recipe("io", Settings)
def io(node: NodeView, settings: Settings) -> Yields:
    yield Template(_TUNE, "io/tune.sh.j2", mode=0o755, phase="install")
    yield Template("/etc/systemd/system/batchyard-io.service", "io/tune.service.j2", phase="install")
    if node.is_container:  # the disks that it sees are its host's
        return
    yield (values := Template("/etc/batchyard/io", "io/disks.j2", disks=settings.disks))
    yield Command("tune the disks", run=f"{_TUNE} set", unless=f"{_TUNE} check", on_change=[values])
    yield Service("batchyard-io")
    yield Succeeds("the disks are tuned", f"{_TUNE} check >&2")

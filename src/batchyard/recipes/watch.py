"""How `batchyard watch` treats a pool. Nothing of it reaches a node."""

from pydantic import Field

from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.schema import Duration
from batchyard.model.view import NodeView


class Settings(Attributes):
    idle_after: Duration = Field(  # type: ignore[assignment]
        default="10m", description="An elastic pool gives up a worker that has been idle for this long."
    )
    max_age: Duration | None = Field(  # type: ignore[assignment]
        default="30d", description="An older worker is drained and rebuilt, one of a pool at a time. With none, never."
    )
    grace: Duration = Field(  # type: ignore[assignment]
        default="3m", description="How long a running machine may be out of order, as in a reboot."
    )
    backoff: Duration = Field(  # type: ignore[assignment]
        default="1m", description="The wait before a second try. It doubles with each further one, up to an hour."
    )
    probe_every: Duration = Field(  # type: ignore[assignment]
        default="5m", description="How often features and requirements are probed. The head's setting counts."
    )
    max_rebuilds: int = Field(default=3, ge=0, description="A worker that goes on failing is given up after these.")
    dead_share: float = Field(
        default=0.4,
        ge=0,
        le=1,
        description="While more than one worker, and more than this share, look dead, nothing is destroyed. "
        "The head's setting counts.",
    )

    def next_try(self, now: float, tries: int) -> float:
        return now + min(self.backoff * 2.0 ** min(tries - 1, 30), max(self.backoff, 3600))


@recipe("watch", Settings)
def watch(node: NodeView, settings: Settings) -> Yields:
    return ()

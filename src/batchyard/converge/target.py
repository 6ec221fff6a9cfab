"""A node as the engine needs to know it."""

from dataclasses import dataclass

from batchyard.model.system import System
from batchyard.ssh.link import Link

# While the node is lent the controller's network, a shell of root's that reads this file fetches through it.
NETWORK = "/run/batchyard-network/environment"


@dataclass(frozen=True)
class Target:
    link: Link
    system: System
    own_sources: bool = False  # a vendor's image keeps its own list of mirrors
    disposable: bool = False  # an image being baked is thrown away after a crash
    groups: tuple[str, ...] = ()

"""MUNGE, with a key of the cluster's own."""

from batchyard.model.checks import Succeeds
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import File, Package, Service
from batchyard.model.secret import Secret
from batchyard.model.view import NodeView


@recipe("munge")
def munge(node: NodeView, settings: Attributes) -> Yields:
    key = File("/etc/munge/munge.key", Secret("munge"), owner="munge", group="munge", mode=0o400)
    yield Package("munge")
    yield key
    yield Service("munge", restart_on=[key])
    yield Succeeds("munge signs and accepts a credential", "munge -n | unmunge >/dev/null")

"""restic on the head, for `batchyard backup` and `restore`. No repository or password is kept there."""

from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Package
from batchyard.model.view import NodeView


@recipe("backup")
def backup(node: NodeView, settings: Attributes) -> Yields:
    if node.is_head:
        yield Package("restic")

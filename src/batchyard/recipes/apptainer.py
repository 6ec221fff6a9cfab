"""Apptainer, without its setuid helper. It runs containers in user namespaces."""

from batchyard.model.checks import Succeeds
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Package
from batchyard.model.view import NodeView


@recipe("apptainer")
def apptainer(node: NodeView, settings: Attributes) -> Yields:
    yield Package(el="apptainer")
    yield Succeeds("users can run Apptainer", "apptainer --version && runuser -u nobody -- unshare --user true")

"""A change to one recipe's packages reuses the rest of the image."""

import secrets

import pytest

from batchyard.images import cache
from batchyard.images.bakery import files_of
from batchyard.lifecycle.live import LiveCluster
from batchyard.project.files import read_inventory

pytestmark = pytest.mark.long

RECIPE = """
from batchyard import File, Package, recipe

@recipe("tools")
def tools(node, settings):
    yield from map(Package, {packages})
    yield File("/etc/{mark}", "{packages}", phase="install")
"""


def test_only_what_changed_is_installed_and_what_was_dropped_is_gone(yard):
    mark, made = secrets.token_hex(8), set()

    def bake(*packages):
        yard.write("recipes/tools.py", RECIPE.format(packages=list(packages), mark=mark))
        said = yard.batchyard("upgrade" if made else "up", "-y").stderr
        with LiveCluster(read_inventory(yard.inventory)) as live:
            made.add(files_of(live.record.images["node"].current).key)
        return said

    yard.write("roles/tools.yaml", "recipes: [tools]")
    yard.declare('Pool("node", roles=["tools"])')
    try:
        bake("jq", "tree", "less")
        assert "installing bc, and reusing 5 packages" in bake("tree", "bc")
        found = yard.on(
            "node-1", f"cat /etc/{mark}; dpkg-query -W -f ' ${{Package}}' jq libjq1 tree bc less 2>/dev/null; :"
        )
        assert found == "['tree', 'bc'] bc less tree"
        assert yard.changes() == set() and yard.failed_checks() == {}
    finally:
        cache.delete(made)

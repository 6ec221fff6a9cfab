"""Daemons that have an init script and no unit."""

RECIPE = """
from batchyard import Package, Service, recipe

@recipe("old")
def old(node, settings):
    yield Package("slapd")
    yield from {services}
"""


def test_one_starts_at_boot_only_while_a_recipe_declares_it(yard):
    yard.write("inventories/sites/naked.yaml", "provider: containers\nbake: false")
    yard.write("roles/old.yaml", "recipes: [old]")
    yard.declare('Pool("node", roles=["old"])', site="naked")
    for services in ("[]", '[Service("slapd")]', "[]"):
        yard.write("recipes/old.py", RECIPE.format(services=services))
        yard.batchyard("up")
        wanted = "systemctl daemon-reload; systemctl list-dependencies --plain multi-user.target | grep -c slapd; :"
        assert yard.on("node-1", wanted) == str(int("slapd" in services))
        assert yard.changes() == set()

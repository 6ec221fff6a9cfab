"""A build is made once and copied, and one that goes wrong harms nothing. The tests are steps, and run in order."""

import re
import secrets
import subprocess

import pytest

from batchyard.images import cache
from yard import BIN, eventually

RECIPE = """
from batchyard import Attributes, Build, File, recipe

class Settings(Attributes):
    version: str
    then: str = ""

@recipe("tool", Settings)
def tool(node, settings):
    text = File("/var/tmp/tool-text", "SALT " + settings.version)
    run = f'echo making it; cat {text.name} /proc/sys/kernel/random/uuid >"$PREFIX/tool"; {settings.then}'
    yield Build(f"/opt/tool/{settings.version}", run=run, makes="tool", using=[text])
    yield File("/etc/tool-version", settings.version)
"""
CURRENT = "cat /opt/tool/$(cat /etc/tool-version)/tool"


@pytest.fixture(scope="module", params=["baked", pytest.param("naked", marks=pytest.mark.long)])
def site(request, shared_yard):
    known = {entry.key for entry in cache.entries()}
    shared_yard.write("recipes/tool.py", RECIPE.replace("SALT", secrets.token_hex()))
    shared_yard.write("roles/tool.yaml", "recipes: [tool]")
    shared_yard.write("inventories/sites/here.yaml", f"provider: containers\nbake: {request.param == 'baked'}")
    yield shared_yard
    shared_yard.batchyard("down", "-y")
    cache.delete(
        [entry.key for entry in cache.entries() if entry.key not in known and "/opt/tool" in entry.description]
    )


def declare(site, **tool):
    site.declare('Pool("node", roles=["tool"], count=3)', site="here", tool=tool)


def everywhere(site, command):
    """What all nodes answer alike."""
    (answer,) = {node["stdout"].strip() for node in site.json("exec", "all", "--", command)["nodes"]}
    return answer


def test_it_is_made_once_for_all_nodes_and_keeps_its_log(site):
    declare(site, version="1")
    assert site.batchyard("up").stderr.count("/opt/tool/1: building") == 1
    assert " 1" in everywhere(site, CURRENT)
    assert (
        everywhere(
            site, "cat /opt/tool/1/build.log; ls -A /opt/builds | grep scratch; ls /var/tmp/tool-* 2>/dev/null; :"
        )
        == "making it"
    )
    assert site.changes() == set()


def test_running_nodes_get_a_new_version_beside_the_old(site):
    declare(site, version="2")
    assert ("node-3", "install", "build /opt/tool/2") in site.changes()
    assert site.batchyard("up").stderr.count("building") == 1
    assert " 2" in everywhere(site, CURRENT)
    assert everywhere(site, "ls /opt/tool") == "1\n2"


@pytest.mark.parametrize(
    ("then", "cause"), [("echo no compiler; exit 7", "no compiler"), ('rm "$PREFIX/tool"', "made no tool")]
)
def test_a_failure_shows_its_log_and_leaves_the_version_that_worked(site, then, cause):
    before = everywhere(site, f"{CURRENT}; ls /opt/builds /opt/tool")
    declare(site, version="2", then=then)
    errors = site.batchyard("up", status=1).stderr
    assert "the build of /opt/tool/2 failed. Its log ends:" in errors and cause in errors
    assert "making it" in open(re.search(r"All of it is in (.*)", errors)[1]).read()  # noqa: PTH123, SIM115
    assert everywhere(site, f"{CURRENT}; ls /opt/builds /opt/tool") == before


def test_a_killed_build_leaves_nothing_that_looks_installed(site):
    declare(site, version="3", then="for n in $(seq 20); do echo slowly; sleep 0.2; done")
    logs = set(cache.log("").parent.iterdir())
    run = site.start(BIN / "batchyard", "up", stderr=subprocess.DEVNULL)
    eventually(lambda: any("slowly" in log.read_text() for log in set(cache.log("").parent.iterdir()) - logs))
    run.kill()
    run.wait()
    assert everywhere(site, "ls /opt/tool; cat /etc/tool-version") == "1\n2\n2"
    site.batchyard("up")
    assert " 3" in everywhere(site, CURRENT)


def test_a_damaged_copy_is_found_and_replaced_from_the_cache(site):
    site.on("node-2", "rm /opt/tool/3/tool")
    assert site.changes() == {("node-2", "install", "build /opt/tool/3")}
    assert "building" not in site.batchyard("up").stderr
    assert " 3" in everywhere(site, CURRENT)


def test_a_folder_of_somebody_elses_is_left_untouched(site):
    site.on("node-1", "mkdir /opt/tool/4 && touch /opt/tool/4/mine")
    declare(site, version="4")
    assert "/opt/tool/4 was put there by other means" in site.batchyard("plan", status=1).stderr
    declare(site, version="3")

"""New images for a Slurm cluster of containers. The tests are steps, and run in order."""

import json
import shlex

import pytest

from batchyard.images import cache
from yard import HEAD, WORKERS, eventually

pytestmark = pytest.mark.long

POOLS = [("head", "server"), ("worker", "worker")]
RECIPE = """
from batchyard import Command, File, recipe

@recipe("edition")
def edition(node, settings):
    yield File("/etc/edition", {text!r}, phase="install")
    yield Command("work", run="false", unless="[ ! -e /etc/edition.bad ]")
    {more}
"""


def declare(yard, text, more="", count=4):
    yard.write("recipes/edition.py", RECIPE.format(text=text, more=more))
    yard.write("roles/edition.yaml", "recipes: [edition]")
    yard.declare(HEAD, WORKERS.replace('"], count=2', f'", "edition"], count={count}'), users={"alice": {}})


@pytest.fixture(scope="module")
def cluster(shared_yard):
    declare(shared_yard, "first")
    shared_yard.batchyard("up")
    return shared_yard


def workers_images(cluster):
    return [image for node, image in cluster.nodes("image").items() if node != "head-1"]


def test_there_is_nothing_to_do_or_undo_at_first(cluster):
    assert cluster.json("upgrade")["changes"] == []
    assert "nothing to roll back to" in cluster.batchyard("upgrade", "--rollback", status=2).stderr
    assert all(age > 0 for age in cluster.nodes("image_age").values())


def test_a_failing_canary_stops_it_and_a_rollback_undoes_it(cluster):
    (first,) = set(workers_images(cluster))
    declare(cluster, "first", 'yield File("/etc/edition.bad", "", phase="install")')
    for _ in range(2):
        assert "The upgrade stopped" in cluster.batchyard("upgrade", "-y", status=1).stderr
        assert [image == first for image in workers_images(cluster)] == [False, True, True, True]
    declare(cluster, "first")
    assert cluster.json("upgrade", "-y", "--rollback")["proven"] == ["worker-1"]
    assert set(workers_images(cluster)) == {first}


def test_a_new_image_goes_to_a_canary_and_then_in_batches(cluster):
    (first,) = set(workers_images(cluster))
    declare(cluster, "second")
    assert "An upgrade is pending: a new image" in cluster.batchyard("plan").stderr
    said = cluster.batchyard("upgrade", "-y", "--max-unavailable=50%").stderr
    away, most = set(), []
    for row in said.splitlines():
        if row.endswith(": destroyed"):
            away.add(row.split()[-2])
            most.append(len(away))
        elif row.endswith("ready, ran a job"):
            away.discard(row.split()[-5])
    assert most == [1, 1, 2, 1]
    (second,) = set(workers_images(cluster))

    for _ in range(2):  # the second time does not go forward again
        cluster.batchyard("upgrade", "-y", "--rollback")
        assert set(workers_images(cluster)) == {first} != {second}
    declare(cluster, "second", count=5)
    assert "pending" not in cluster.batchyard("up").all
    assert set(workers_images(cluster)) == {first}


def test_a_removed_node_leaves_ganglia(cluster):
    def hosts(port):
        return cluster.on(
            "head-1", f"""bash -c 'cat </dev/tcp/127.0.0.1/{port}' | grep -o 'HOST NAME="[^"]*'""", status=None
        )

    eventually(lambda: "worker-5" in hosts(8651))
    declare(cluster, "second", count=2)
    cluster.batchyard("up", "-y")
    eventually(lambda: "worker-2" in hosts(8651))
    assert "worker-5" not in hosts(8649) + hosts(8651)
    assert cluster.on("head-1", "sinfo -h -o %N; getent hosts worker-5 || :") == "worker-[1-2]"


def test_a_refresh_lists_the_versions_that_change(cluster):
    before = cluster.nodes("image")
    older = "/^Package: munge$/,/^$/ s/^Version: .*/Version: 0.1-old/"
    cluster.batchyard("exec", "worker", "--", "sed", "-i", older, "/var/lib/dpkg/status")
    done = cluster.batchyard("upgrade", "-y", "--refresh", "--json")
    images = json.loads((cluster.home / "lab/containers/demo/record.json").read_text())["images"].values()
    try:
        assert "munge 0.1-old -> 0.5" in done.stderr and '"old": "0.1-old"' in done.stdout
        assert not set(before.values()) & set(cluster.nodes("image").values())
        assert all(age < 900 for age in cluster.nodes("image_age").values())
        assert "pending" not in cluster.batchyard("up").all
        cluster.batchyard("upgrade", "-y", "--rollback")
        assert cluster.nodes("image") == before
    finally:
        cache.delete({key for pool in images for key in pool["current"]["layers"]})


def test_slurm_moves_to_another_system_only_without_its_queue(yard):
    def declare_system(system):
        yard.declare(
            *(f'Pool("{pool}", roles=["slurm_{role}"], image="{system}")' for pool, role in POOLS), users={"alice": {}}
        )

    declare_system("debian-12")
    yard.batchyard("up")
    job = yard.on("head-1", "sbatch --parsable --hold --wrap true", user="alice")
    declare_system("debian-13")
    assert "An upgrade is pending" in yard.batchyard("up").stdout
    advice = yard.batchyard("upgrade", "-y", status=2).stderr
    yard.batchyard("down", "-y")
    assert "cannot move to debian-13" in yard.batchyard("up", status=1).stderr
    declare_system("debian-12")
    yard.batchyard("down", "-y")
    yard.batchyard("up")
    assert yard.on("head-1", "squeue -h -o %i") == job

    declare_system("debian-13")
    yard.batchyard(*shlex.split(advice.splitlines()[-1])[1:])
    assert yard.json("upgrade", "-y")["proven"] == ["worker-1"]
    assert yard.on("worker-1", "cat /etc/debian_version").startswith("13")

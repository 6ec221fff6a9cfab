"""Workers that wait on disk. The tests are steps, and run in order."""

import time

import pytest

from batchsite import batch_site
from yard import eventually

pytestmark = pytest.mark.long
CASES = [("slurm", "lab"), ("slurm", "containers"), ("torque", "containers"), ("htcondor", "containers")]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def site(request, tmp_path_factory):
    with batch_site(tmp_path_factory.mktemp("standby"), *request.param, count=(0, 2)) as site:
        yield site


def declare(site, more="standby=1", **watch):
    site.declare((0, 2), worker=more, watch=watch)


def once(site):
    return {(action["action"], action["node"]) for action in site.yard.json("watch", "--once")["actions"]}


def test_up_makes_one_and_then_leaves_it_alone(site):
    declare(site)
    assert ("worker-1", "create", "machine") in site.yard.changes()
    assert site.yard.json("up")["proven"] == ["worker-1"]
    assert (
        site.yard.nodes("machine")["worker-1"] == "stopped" and site.yard.nodes("reason")["worker-1"] == "standing by"
    )
    assert site.yard.changes() == site.yard.changes("up") == once(site) == set()


def test_a_queued_job_wakes_it_and_another_takes_its_place(site):
    before, slept = site.machines(), time.time()
    time.sleep(10 * (site.place == "lab"))
    site.start(None, "first")
    assert once(site) == {("start", "worker-1")}
    eventually(lambda: site.notes("first"))
    assert site.machines() == before
    if site.place == "lab":
        asked = time.time()
        clock, sshd = site.yard.on("worker-1", "date +%s; stat -c %Y /run/sshd.pid").split()
        assert asked - 3 < int(clock) < time.time() + 3 and int(sshd) < slept
    assert once(site) == {("stock", "worker-2")}
    site.finish("first")
    declare(site, idle_after="1s")
    assert eventually(lambda: once(site)) == {("remove", "worker-1")}
    assert site.machines().keys() == {"head-1", "worker-2"}


def test_an_idle_worker_stands_by_if_none_does(site):
    site.yard.batchyard("scale", "worker", "1")
    before = site.machines()
    eventually(lambda: site.states()["worker-2"] == "idle")
    site.declare((0, 2), worker="standby=1", watch={"idle_after": "0s"})
    assert once(site) == {("remove", "worker-2")}
    assert site.yard.nodes("machine") == {"head-1": "running", "worker-2": "stopped"} and site.machines() == before


def test_one_that_is_out_of_date_or_not_wanted_goes(site):
    before = set(site.machines().values())
    declare(site, "standby=1, cpus=2")
    site.yard.batchyard("up", "-y")
    assert len(now := set(site.machines().values())) == 2 and len(now & before) == 1
    declare(site, "cpus=2")
    site.yard.batchyard("up", "-y")
    assert site.machines().keys() == {"head-1"} and site.yard.json("status", "--history")["usage"][0]["failures"] == 0

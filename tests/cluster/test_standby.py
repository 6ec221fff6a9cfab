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


def only_here(site):
    if (site.system, site.place) != ("slurm", "containers"):
        pytest.skip("it is the same everywhere")


def test_one_that_a_killed_run_had_begun_stands_by_after_the_next(site):
    only_here(site)
    declare(site)
    with site.yard.background("up", status=None) as run:
        run.awaits("worker-1: booting")
        run.process.kill()
    assert ("worker-1", "suspend", "machine") in site.yard.changes()
    site.yard.batchyard("up")
    assert site.yard.nodes("machine") == {"head-1": "running", "worker-1": "stopped"}
    assert "stands by" in site.yard.batchyard("rebuild", "-y", "worker-1", status=2).stderr


def test_scale_and_watch_start_none_that_is_out_of_date_or_drained(site):
    only_here(site)
    declare(site, "standby=1, cpus=2")
    assert site.yard.changes() >= {("worker-1", "destroy", "machine"), ("worker-1", "create", "machine")}
    assert "needs a new size" in site.yard.batchyard("scale", "-y", "worker", 1).stdout
    assert site.head("sinfo -hN -o '%N %c'") == "worker-1 2"
    site.yard.batchyard("up")
    site.yard.batchyard("scale", "-y", "worker", 0)
    site.head("scontrol update NodeName=worker-2 State=DRAIN Reason=disk")
    assert site.yard.nodes("reason")["worker-2"] == "standing by, but drained: disk"
    assert site.yard.json("scale", "worker", 1)["proven"] == ["worker-1"]
    site.yard.batchyard("down", "-y")
    declare(site, "standby=2")
    site.yard.batchyard("up")
    declare(site, "standby=2, cpus=2")
    site.start(None, "last")
    assert once(site) == {("remove", "worker-1"), ("remove", "worker-2"), ("start", "worker-1")}
    site.finish("last")

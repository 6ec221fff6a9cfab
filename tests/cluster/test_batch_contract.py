"""What every batch system must do, on real daemons. The tests are steps, and run in order."""

import pytest

from batchsite import SERVER, batch_site
from batchyard.batch.protocol import OURS, Submission
from yard import eventually


@pytest.fixture(scope="module", params=["slurm", "torque", pytest.param("htcondor", marks=pytest.mark.long)])
def site(request, tmp_path_factory):
    with batch_site(tmp_path_factory.mktemp(request.param), request.param) as site:
        assert sorted(site.proven) == ["worker-1", "worker-2"]
        yield site


def test_a_new_cluster_is_idle_and_as_declared(site):
    site.settles()
    assert site.batch.is_installed()
    assert [check for check in site.yard.json("verify", status=None)["checks"] if not check["ok"]] == []
    site.settles()


def test_jobs_run_queue_and_are_held_and_cancelled(site):
    submission = Submission("batchyard", "worker-1", "#!/bin/sh\nsleep 50\n", "/home/batchyard/first.log")
    (first,) = site.batch.submit([submission])
    eventually(lambda: site.batch.runs_jobs(site.live.link("worker-1")))
    eventually(lambda: site.states() == {"worker-1": "busy", "worker-2": "idle"})
    assert not site.batch.runs_jobs(site.live.link("worker-2"))
    second = site.start("worker-1", "held")
    found = {(job.id, job.user, job.state, job.nodes) for job in site.batch.jobs()}
    assert found == {(first, "batchyard", "running", ("worker-1",)), (second, "alice", "queued", ())}
    site.batch.hold([second])
    site.batch.cancel([first])
    eventually(lambda: not site.job(first))
    assert site.passes_over(second)
    site.batch.cancel([first, second])  # one has ended already
    site.settles()


def test_a_drain_spares_the_running_job_and_starts_no_other(site):
    site.start("worker-1", "spared")
    assert eventually(lambda: site.notes("spared")) == ["start a b"]
    site.batch.drain(["worker-1"], f"{OURS}it's a $test")
    worker = site.batch.workers()["worker-1"]
    assert (worker.state, worker.has_jobs, worker.reason) == ("draining", True, f"{OURS}it's a $test")
    waiting = site.start("worker-1", "waiting")
    site.finish("spared")
    eventually(lambda: not site.batch.workers()["worker-1"].has_jobs)
    assert site.passes_over(waiting) and site.states()["worker-1"] == "draining"
    site.batch.resume(["worker-1"])
    site.finish("waiting")
    assert site.notes("spared") == site.notes("waiting") == ["start a b", "end"]
    site.settles()


@pytest.mark.long
def test_a_paused_job_keeps_its_worker_and_goes_on(site):
    job = site.run("worker-1", "paused")
    eventually(lambda: site.job(job).state == "running")
    for _ in range(2):
        site.batch.pause([job])
    eventually(lambda: "T" in site.on("worker-1", "ps -o state= -u alice"))
    assert site.job(job).nodes == ("worker-1",) and site.batch.runs_jobs(site.live.link("worker-1"))
    for _ in range(2):
        site.batch.pause([job], paused=False)
    site.finish("paused")
    site.settles()
    site.batch.pause([job], paused=False)
    assert site.notes("paused") == ["start a b", "end"]


def test_a_job_outlasts_a_server_that_is_down_and_workers_that_come_and_go(site):
    site.start("worker-1", "steady")
    eventually(lambda: site.notes("steady"))
    if site.system == "htcondor":
        eventually(lambda: site.head("condor_q -allusers -af JobCurrentStartExecutingDate").isdigit())
    site.head(f"sleep 2; systemctl stop {SERVER[site.system]}")  # once it has recorded the start
    assert set(site.yard.nodes("batch").values()) == {None, "unknown"}
    site.declare(3)
    assert "worker-3" in site.yard.json("up")["proven"]
    site.declare(2)
    assert {node for node, _, _ in site.yard.changes("up", "-y")} == {"head-1", "worker-3"}
    assert site.states().keys() == {"worker-1", "worker-2"}
    assert "jobs are running on worker-1" in site.yard.batchyard("down", "-y", status=1).stderr
    site.declare(roles=("users", "users"))
    assert f"{site.system} is no longer declared, but it still has jobs" in site.yard.batchyard("up", status=2).stderr
    site.declare()
    site.finish("steady")
    assert site.notes("steady") == ["start a b", "end"]
    site.settles()


def test_down_believes_a_worker_that_says_that_it_runs_a_job(site):
    worker = site.live.link("worker-2")
    pretence = {"slurm": "slurmstepd", "htcondor": "condor_starter"}.get(site.system)
    if not pretence:
        worker.run("touch /run/torque-home/mom_priv/jobs/99.JB")
    else:
        worker.run(f"cp /bin/sleep /tmp/{pretence} && systemd-run -u pretence /tmp/{pretence} 100")
    assert "jobs are running on worker-2" in site.yard.batchyard("down", "-y", status=1).stderr
    worker.run("systemctl stop pretence; rm -f /run/torque-home/mom_priv/jobs/99.JB")
    site.settles()


@pytest.mark.long
def test_a_worker_without_its_file_system_takes_no_jobs(site):
    worker = site.live.link("worker-1")
    worker.run("touch /run/broken")
    eventually(lambda: site.states()["worker-1"] == "down")
    assert site.batch.workers()["worker-1"].reason.startswith("unfit: /required fails")
    assert site.passes_over(site.start("worker-1", "fit"))
    worker.run("rm /run/broken")
    site.finish("fit")
    site.settles()


@pytest.mark.long
def test_jobs_of_a_rebooted_and_of_a_replaced_worker_run_again(site):
    jobs = site.start("worker-1", "rebooted"), site.start("worker-2", "replaced")
    eventually(lambda: site.notes("rebooted") and site.notes("replaced"))
    site.head(
        "sleep 22"
    )  # a container has no boot time of its own, so Slurm takes a younger job for one still to start
    site.live.sites.open()
    site.live.sites.destroy(["worker-2"])
    site.live.link("worker-1").run("systemctl reboot --force --force")
    site.yard.batchyard("up")
    assert all(map(site.job, jobs))
    if site.system == "slurm":  # which would hold them back for two minutes
        site.head(f"scontrol update JobId={','.join(jobs)} StartTime=now")
    for name in ("rebooted", "replaced"):
        site.finish(name)
        assert site.notes(name) == ["start a b", "start a b", "end"]
    site.settles()


@pytest.mark.long
def test_a_queued_job_outlasts_the_last_worker(site):
    site.batch.drain(["worker-1", "worker-2"], f"{OURS}for the test")
    job = site.start(None, "patient")
    site.declare(0)
    site.yard.batchyard("up", "-y")
    assert site.batch.workers() == {}
    site.head("sleep 12")  # two rounds of Torque's scheduler
    assert site.job(job).state == "queued"
    site.declare(1)
    site.yard.batchyard("up")
    site.finish("patient")

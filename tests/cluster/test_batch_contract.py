"""What every batch system must do, on real daemons. The tests are steps, and run in order."""

import pytest

from batchyard.batch.protocol import OURS, Submission
from batchyard.lifecycle.live import LiveCluster
from batchyard.project.files import read_inventory
from yard import Yard, eventually, torque_attributes

ROLES = {
    "slurm": ("slurm_server", "slurm_worker"),
    "torque": ("torque_server", "torque_worker"),
    "htcondor": ("htcondor_manager", "htcondor_execute"),
}
# As a user would submit the script `job` for one node.
SUBMIT = {
    "slurm": "sbatch -w {node} job",
    "torque": "qsub -l nodes={node} job",
    "htcondor": """condor_submit executable=job 'requirements=Machine=="{node}.internal"' -queue 1 </dev/null""",
}
ANYWHERE = {"slurm": "sbatch job", "torque": "qsub job", "htcondor": "condor_submit executable=job -queue 1 </dev/null"}
SERVER = {"slurm": "slurmctld", "torque": "pbs_server", "htcondor": "condor"}
# A file system under the real guard, which a test can fail at will, and software that only workers have.
RECIPE = """
from batchyard import File, recipe
from batchyard.recipes.mounts import Guarded, guarded

@recipe("extras")
def extras(node, settings):
    yield from guarded("/required", Guarded(), "! ls /run/broken", source="none", kind="tmpfs")
    yield File("/etc/profile.d/batchyard-90-test.sh", "export FROM_THE_WORKER='a b'\\n")
"""


class Site:
    def __init__(self, yard, system):
        self.yard, self.system = yard, system
        self.attributes = torque_attributes() if system == "torque" else {}
        yard.write("recipes/extras.py", RECIPE)
        yard.write("roles/extras.yaml", "recipes: [extras]")

    def declare(self, count=2, roles=None):
        server, worker = roles or ROLES[self.system]
        image = "debian-13" if self.system == "htcondor" else "debian-12"
        self.yard.declare(
            f'Pool("head", roles=["{server}"], image="{image}")',
            f'Pool("worker", roles=["{worker}", "extras"], count={count}, image="{image}")',
            users={"alice": {}},
            **self.attributes,
        )

    def connect(self):
        self.live = LiveCluster(read_inventory(self.yard.folder / self.yard.inventory))
        self.batch = self.live.batch()

    def start(self, node, name):
        """A job of alice's that notes each start and its end, and waits to be released."""
        script = f"""#!/bin/sh
echo "start $FROM_THE_WORKER" >>/home/alice/{name}.notes
until [ -e /home/alice/{name}.release ]; do sleep 0.2; done
echo end >>/home/alice/{name}.notes
"""
        before = {job.id for job in self.batch.jobs()}
        command = SUBMIT[self.system].format(node=node) if node else ANYWHERE[self.system]
        submit = f"mkdir {name} && cd {name} && cat >job && chmod +x job && {command}"
        self.yard.on("head-1", submit, user="alice", stdin=script)
        (job,) = {job.id for job in self.batch.jobs()} - before
        return job

    def notes(self, name):
        return [row.strip() for row in self.head(f"cat /home/alice/{name}.notes").splitlines()]

    def head(self, command):
        return self.live.link("head-1").run(command).text

    def finish(self, name):
        self.head(f"touch /home/alice/{name}.release")
        eventually(lambda: "end" in self.notes(name), 200)

    def job(self, job):
        return next((found for found in self.batch.jobs() if found.id == job), None)

    def states(self):
        return {node: worker.state for node, worker in self.batch.workers().items()}

    def settles(self):
        eventually(lambda: not self.batch.jobs() and set(self.states().values()) == {"idle"})

    def passes_over(self, job):
        """A job that was submitted later has run elsewhere, so the scheduler has seen this one and left it."""
        name = f"after{len(self.head('ls /home/alice').split())}"
        self.start("worker-2", name)
        self.finish(name)
        return self.job(job).state == "queued"


@pytest.fixture(scope="module", params=["slurm", "torque", pytest.param("htcondor", marks=pytest.mark.long)])
def site(request, tmp_path_factory):
    with Yard(tmp_path_factory.mktemp(request.param)) as yard, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHYARD_HOME", str(yard.home))
        site = Site(yard, request.param)
        site.declare()
        assert sorted(yard.json("up")["proven"]) == ["worker-1", "worker-2"]
        site.connect()
        yield site
        site.live.close()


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


def test_a_job_outlasts_a_server_that_is_down_and_workers_that_come_and_go(site):
    site.start("worker-1", "steady")
    eventually(lambda: site.notes("steady"))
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
    site.live.provider.open(site.live.progress)
    site.live.provider.destroy(["worker-2"])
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

"""Rebuilding, scaling and upgrading under running jobs, with each batch system, on containers and on VMs."""

import re
from pathlib import Path

import pytest

from batchsite import SERVER, batch_site
from yard import ROOT, eventually

ONCE_ONLY = {"slurm": "--no-requeue", "torque": "-r n"}
long = pytest.mark.long
SITES = [
    ("slurm", "containers"),
    *(pytest.param((system, "containers"), marks=long) for system in ("torque", "htcondor")),
    *(pytest.param((system, "lab"), marks=long) for system in SERVER),
]
HOLD = "{{ echo before; until [ -e {0}-queued.release ]; do sleep 1; done; echo after; }} >{0}.open"
WORKERS = {"worker-1", "worker-2"}


@pytest.fixture(scope="module", params=SITES, ids="-".join)
def built(request, tmp_path_factory):
    with batch_site(tmp_path_factory.mktemp("two"), *request.param, count=(2, 4)) as site:
        yield site


@pytest.fixture
def site(built):
    built.declare((2, 4))
    yield built
    built.settles()


def replaced(site, before):
    return {node for node, machine in site.machines().items() if before.get(node) != machine}


def test_a_drain_that_times_out_kills_nothing_and_a_later_rebuild_goes_on(site):
    site.run("worker-1", "patient")
    before, addresses = site.machines(), site.yard.nodes("address")
    assert "Add -y" in site.yard.batchyard("rebuild", "worker-1", status=2).stderr
    assert (
        "worker-1 still runs jobs" in site.yard.batchyard("rebuild", "-y", "--timeout=3s", "worker-1", status=1).stderr
    )
    assert (site.machines(), site.states()["worker-1"]) == (before, "draining")

    with site.yard.background("rebuild", "-y", "worker-1") as rebuilding:
        rebuilding.awaits("draining")
        site.yard.batchyard("drain", "worker-2")  # it leaves the lock to others while it waits
        site.yard.batchyard("resume", "worker-2")
        site.finish("patient")
    assert "a job ran on worker-1" in rebuilding.said
    assert site.notes("patient") == ["start a b", "end"]
    assert (replaced(site, before), site.yard.nodes("address")) == ({"worker-1"}, addresses)


def test_now_queues_the_job_again(site):
    job = site.run("worker-2", "interrupted")
    outcome = site.yard.json("rebuild", "-y", "--now", "worker-2")
    assert f"Interrupted jobs are queued again: {job}." in outcome["notes"]
    eventually(lambda: len(site.notes("interrupted")) == 2, 100)
    site.finish("interrupted")
    assert site.notes("interrupted") == ["start a b", "start a b", "end"]


def test_dead_workers_leave_their_evidence_and_their_jobs_run_again_or_are_reported(site):
    site.run("worker-1", "again")
    once = site.run("worker-2", "once", ONCE_ONLY[site.system]) if site.system in ONCE_ONLY else None
    site.on("worker-1", "echo what went wrong here >/root/clue; sync")
    for node in WORKERS:
        site.kill(node)
    outcome = site.yard.json("rebuild", "-y", "--keep-disk", *WORKERS)
    assert outcome["lost_jobs"] == ([once] if once else []) and "worker-2" in outcome["proven"]
    notes = "\n".join(outcome["notes"])
    assert "worker-1 has booted" in Path(re.search("log of worker-1 is in (.*)", notes)[1]).read_text()
    kept = re.search(r"disk of worker-1 is kept as (.*?)( on lab)?\.$", notes, re.MULTILINE)[1]
    site.yard.run(*ROOT, "grep", "-rqa", "what went wrong here", kept)
    eventually(lambda: len(site.notes("again")) == 2, 100)
    site.finish("again")
    assert site.notes("again") == ["start a b", "start a b", "end"]
    assert not once or site.notes("once") == ["start a b"]


@pytest.mark.parametrize("how", ["alive", pytest.param("dead", marks=long)])
def test_a_new_head_has_the_homes_the_queue_and_the_secrets(site, how):
    running, queued = site.run("worker-1", f"{how}-running"), site.start("worker-1", f"{how}-queued")
    holding = f"flock {how}.lock sh -c '{HOLD.format(how)}'"
    site.on("worker-2", f"systemd-run --uid alice --working-directory /home/alice {holding}")
    eventually(lambda: site.head(f"cat /home/alice/{how}.open") == "before")
    ledger, before = site.head("grep -v ^proven /srv/state/batchyard/ledger"), site.machines()
    if how == "dead":
        assert site.place != "lab" or site.head("dmesg | grep 'Using nfsdcld'")
        site.head("sleep 6")  # Slurm saves its queue every few seconds
        site.kill("head-1")
    assert site.yard.json("rebuild", "-y", "head-1")["proven"] == ["worker-2"]
    assert replaced(site, before) == {"head-1"}
    assert site.head("grep -v ^proven /srv/state/batchyard/ledger") == ledger
    eventually(lambda: {job.id for job in site.batch.jobs() if job.user == "alice"} == {running, queued})
    # The lock of a file that stayed open is still held, and writing to it still works.
    assert site.on("worker-1", f"runuser -u alice -- flock -n /home/alice/{how}.lock echo free") == ""
    for name in ("running", "queued"):
        site.finish(f"{how}-{name}")
        assert site.notes(f"{how}-{name}") == ["start a b", "end"]
    eventually(lambda: site.head(f"cat /home/alice/{how}.open") == "before\nafter")
    eventually(lambda: site.recorded(running))
    assert site.head("grep -rlaP '\\x00{64}' --include='*.log' /srv/state/slurm") == ""
    later = site.run(None, f"{how}-later")
    assert int(re.match(r"\d+", later)[0]) > int(re.match(r"\d+", queued)[0])
    site.finish(f"{how}-later")


@long
def test_a_job_whose_script_was_lost_does_not_stop_slurm(site):
    if (site.system, site.place) != ("slurm", "containers"):
        pytest.skip("it is Slurm's own, and VMs lose no script")
    job = site.start(None, "emptied", "--begin=now+15")
    site.head(f": >/srv/state/slurm/hash.{job[-1]}/job.{job}/script; sleep 6")
    site.kill("head-1")
    site.yard.batchyard("up")
    assert site.head(f"grep 'JobId={job} .*JobState=FAILED' /srv/state/slurm/finished-jobs.log")


def test_scaling_picks_idle_nodes_and_drains_busy_ones(site):
    assert "from 2 to 4 nodes" in site.yard.batchyard("scale", "worker", "5", status=2).stderr
    before = site.machines()
    assert {node for node, _, _ in site.yard.changes("scale", "worker", "4")} == {"head-1", "worker-3", "worker-4"}
    for number in (2, 3, 4):
        site.run(f"worker-{number}", f"scale{number}")
    said = site.yard.batchyard("scale", "worker", "2", "-y", "--timeout=1s", status=1).stderr
    assert "worker-4 still runs jobs" in said
    assert site.states() == {"worker-2": "busy", "worker-3": "busy", "worker-4": "draining"}
    assert site.on("worker-4", "getent hosts worker-1 || getent hosts worker-4 | wc -l") == "1"
    for number in (2, 3, 4):
        site.finish(f"scale{number}")
    site.yard.deploy("-y")  # any `up` finishes it
    assert site.machines().keys() == {"head-1", "worker-2", "worker-3"}
    site.yard.batchyard("drain", "worker-2")
    site.yard.batchyard("scale", "worker", "3")
    site.yard.batchyard("resume", "worker-2")
    site.yard.batchyard("scale", "worker", "2", "-y")
    assert (site.states().keys(), replaced(site, before)) == (WORKERS, {"worker-1"})
    assert site.yard.changes() == set()


@long
def test_an_upgrade_of_the_size_stops_at_a_busy_node_and_goes_on_later(site):
    site.run("worker-1", "upgrade")
    before = site.machines()
    site.declare((2, 4), worker="cpus=2")
    assert "An upgrade is pending: a new size for worker-1, worker-2" in site.yard.deploy("-y").all
    assert site.machines() == before
    assert "worker-1 still runs jobs" in site.yard.batchyard("upgrade", "-y", "--timeout=1s", status=1).stderr
    assert replaced(site, before) == {"worker-2"}
    site.finish("upgrade")
    before = site.machines()
    assert "worker-1" in site.yard.json("upgrade", "-y")["proven"]
    assert (replaced(site, before), site.notes("upgrade")) == ({"worker-1"}, ["start a b", "end"])
    if site.system == "torque":
        assert site.head("grep -c np=2 /srv/state/torque/server_priv/nodes") == "2"
    for name in "abc":  # more than there were cores
        site.run(None, f"wide-{name}")
    for name in "abc":
        site.finish(f"wide-{name}")
    assert site.yard.json("upgrade")["changes"] == []


def test_the_history_counts_the_failures_and_no_planned_rebuild(site):
    found = site.yard.json("status", "--history")
    (workers,) = [row for row in found["usage"] if row["pool"] == "worker"]
    assert workers["failures"] == 2 and workers["instance_hours"] > 0
    terms = workers["mttf"], workers["time_to_detect"], workers["time_to_repair"]
    assert 0 < workers["availability"] == pytest.approx(terms[0] / sum(terms))
    assert {"made", "ready", "failed", "destroyed", "job requeued"} <= {event["event"] for event in found["events"]}


@long
def test_watch_rebuilds_a_dead_worker_and_its_job_runs_again(site):
    """After the upgrade above, the new machine is also smaller than the one that had the job."""
    site.run("worker-2", "watched")
    before = site.machines()
    site.kill("worker-2")
    assert {"node": "worker-2", "action": "rebuild"} in site.yard.json("watch", "--once")["actions"]
    eventually(lambda: len(site.notes("watched")) == 2, 100)
    site.finish("watched")
    assert replaced(site, before) == {"worker-2"}


@long
def test_a_vms_new_image_is_rolled_out_and_back(site):
    if (site.system, site.place) != ("slurm", "lab"):
        pytest.skip("images are the same work for each system, and test_upgrade.py has containers")
    site.yard.batchyard("upgrade", "-y")
    old, recipe = site.yard.nodes("image"), site.yard.folder / "recipes/extras.py"
    recipe.write_text(recipe.read_text() + '    yield File("/etc/new", "", phase="install")\n')
    assert set(site.yard.json("upgrade", "-y")["proven"]) == WORKERS
    assert {node for node, image in site.yard.nodes("image").items() if image != old[node]} == WORKERS
    site.yard.batchyard("upgrade", "-y", "--rollback", "worker")
    assert site.yard.nodes("image") == old

"""`watch` on real daemons. The tests are steps, and run in order."""

import json
import socket
import urllib.request

import pytest

from batchsite import SERVER, batch_site
from yard import eventually

long = pytest.mark.long
CORES = {"slurm": "-c {}", "torque": "-l nodes=1:ppn={}", "htcondor": "request_cpus={}"}
HELD = {"slurm": "--hold", "torque": "-h", "htcondor": "hold=true"}
DAEMON = {"slurm": "slurmd", "torque": "pbs_mom", "htcondor": "condor"}
# As a project's recipe, it is inside watch's process. It holds that up for as long as its own file exists.
PAUSE = """
import os, time
from batchyard.lifecycle import drain, elastic

def paused(*given, file=__file__, os=os, time=time, drain=drain):
    print("about to drain", flush=True)
    while os.path.exists(file):
        time.sleep(0.1)
    return drain.drain(*given)

elastic.drain = paused
"""
BIG = [("big", 'count=(0, 1), cpus=4, memory="2G"')]


@pytest.fixture(
    scope="module", params=["slurm", pytest.param("torque", marks=long), pytest.param("htcondor", marks=long)]
)
def site(request, tmp_path_factory):
    with batch_site(tmp_path_factory.mktemp("watch"), request.param, count=(0, 3), more=BIG) as site:
        yield site


def settings(site, count=(0, 3), **watch):
    site.declare(count, more=BIG, watch=watch)


def once(site, status=0):
    return {
        (action["action"], action["node"]) for action in site.yard.json("watch", "--once", status=status)["actions"]
    }


def test_only_jobs_that_a_pool_can_run_start_workers(site):
    useless = [site.start(None, "held", HELD[site.system])]
    if site.system == "slurm":
        assert "More processors requested than permitted" in site.head("sbatch -c 64 --wrap true 2>&1")
    else:
        useless.append(site.start(None, "huge", CORES[site.system].format(64)))
    assert once(site) == set()
    site.start(None, "small")
    assert once(site) == {("start", "worker-1")}
    eventually(lambda: site.notes("small"))
    site.start(None, "wide", CORES[site.system].format(4))
    assert once(site) == {("start", "big-1")}
    site.finish("wide")
    assert once(site) == set()
    site.batch.cancel(useless)


def test_an_idle_worker_goes_after_its_delay_and_a_busy_one_stays(site):
    eventually(lambda: site.states()["big-1"] == "idle")
    assert once(site) == set()
    settings(site, idle_after="1s")
    assert eventually(lambda: once(site)) == {("remove", "big-1")}
    assert site.machines().keys() == {"head-1", "worker-1"} and site.states() == {"worker-1": "busy"}


@long
def test_a_job_that_starts_just_before_an_idle_worker_is_removed_is_safe(site):
    site.yard.batchyard("scale", "worker", "2")
    settings(site, idle_after="0s")
    pause = site.yard.write("recipes/pause.py", PAUSE)
    with site.yard.background("watch", "--once") as watching:
        watching.awaits("about to drain")
        site.run("worker-2", "late")
        pause.unlink()
    assert "A job has just started on worker-2" in watching.said
    eventually(lambda: site.states()["worker-2"] == "busy")
    site.finish("late")
    assert site.notes("late") == ["start a b", "end"]
    assert eventually(lambda: once(site)) == {("remove", "worker-2")}


def test_nothing_is_destroyed_while_the_scheduler_is_away(site):
    before = site.machines()
    site.head(f"sleep 2; systemctl stop {SERVER[site.system]}")
    assert site.yard.json("watch", "--once", status=1)["stale"]
    assert site.machines() == before
    settings(site, count=(3, 3))
    site.yard.batchyard("up")


def test_a_dead_worker_is_rebuilt_and_a_drained_one_is_left_alone(site):
    site.yard.batchyard("drain", "worker-3", "--reason", "it's $HOT")
    assert site.yard.nodes("reason")["worker-3"] == "it's $HOT"
    for node in ("worker-1", "worker-3"):
        site.kill(node)
    assert once(site) == {("rebuild", "worker-1")}
    eventually(lambda: len(site.notes("small")) == 2, 100)
    site.finish("small")
    assert site.yard.nodes("machine")["worker-3"] == "stopped"
    assert "worker-3 takes no jobs: it is drained (it's $HOT)" in site.yard.batchyard("up").stdout
    eventually(lambda: once(site) is not None and site.states()["worker-3"] == "draining")
    site.yard.batchyard("resume", "worker-3")


def test_it_stops_destroying_when_many_look_dead(site):
    before = site.machines()
    for node in ("worker-2", "worker-3"):
        site.kill(node)
    assert "2 of 3 workers look dead" in site.yard.json("watch", "--once", status=1)["problems"][0]
    assert site.machines() == before
    site.yard.batchyard("up")


@long
def test_it_backs_off_and_then_gives_a_worker_up(site):
    settings(site, count=(3, 3), backoff="1h", max_rebuilds=2)
    once(site)
    site.kill("worker-2")
    assert once(site) == {("rebuild", "worker-2")}
    site.kill("worker-2")
    assert once(site) == set()
    settings(site, count=(3, 3), max_rebuilds=1)
    assert once(site, status=1) == {("give_up", "worker-2")}
    assert once(site, status=1) == set()
    site.yard.batchyard("rebuild", "-y", "worker-2")
    assert once(site) == set()


@long
def test_it_never_replaces_the_head(site):
    before = site.machines()
    site.kill("head-1")
    assert "leaves the head to you" in site.yard.json("watch", "--once", status=1)["problems"][0]
    assert site.machines() == before
    site.yard.batchyard("up")


@long
def test_an_old_worker_is_renewed_once_its_job_has_ended(site):
    for number in (1, 2, 3):
        site.run(f"worker-{number}", f"old{number}")
    before = site.machines()
    settings(site, count=(3, 3), max_age="1s")
    ((_, node),) = once(site)
    assert once(site) == set() and site.machines() == before
    assert sorted(site.states().values()) == ["busy", "busy", "draining"]
    for number in (1, 2, 3):
        site.finish(f"old{number}")
    assert eventually(lambda: once(site)) == {("renew", node)}
    assert {name for name, machine in site.machines().items() if machine != before[name]} == {node}
    settings(site, count=(3, 3))


@long
def test_a_reboot_is_no_failure_and_a_dead_daemon_is_started_again(site):
    before = site.machines()
    with site.yard.background("watch", "--interval=1s", status=None) as watching:
        site.on("worker-2", "systemctl --no-block reboot")
        site.on("worker-1", f"systemctl stop {DAEMON[site.system]}")
        watching.awaits('"event": "mend", "nodes": ["worker-1"', 200)
        site.settles()
        watching.process.terminate()
    assert site.machines() == before


def test_it_runs_on_through_bad_input_and_takes_turns_with_a_person(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]

    def metrics():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()

    with site.yard.background("watch", "--interval=1s", f"--metrics={port}", status=None) as watching:
        watching.awaits('"event": "cycle"')
        site.yard.write(site.yard.inventory, "this is no Python")
        watching.awaits("cycle failed")
        settings(site, count=(1, 3), idle_after="0s")
        site.yard.batchyard("rebuild", "-y", "worker-1")
        eventually(lambda: site.machines().keys() == {"head-1", "worker-1"})
        eventually(lambda: 'batchyard_nodes{batch="idle",machine="running",pool="worker"} 1.0' in metrics())
        assert 'batchyard_actions_total{action="remove",result="ok"} 2.0' in metrics()
        watching.process.terminate()
    assert all({"time", "level", "event"} <= json.loads(row).keys() for row in watching.said.splitlines())

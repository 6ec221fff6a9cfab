"""A cluster of workers only, which serves a second cluster's scheduler. The tests are steps, and run in order."""

import re

import pytest

from batchsite import ROLES, SUBMIT
from yard import Yard, eventually, torque_attributes

pytestmark = pytest.mark.long

SERVER, USERS = "10.9.0.2", {"alice": {"uid": 4001}}
HOMES = """
from batchyard import Directory, recipe

@recipe("homes")
def homes(node, settings):
    yield Directory("/home/alice", owner="alice")
"""
WAITS = "#!/bin/sh\nhostname >>/tmp/began; until [ -e /tmp/go ]; do sleep 0.2; done\n"


class Pair:
    def __init__(self, yard, system):
        self.ours, self.theirs, self.system = yard, yard.beside("theirs"), system
        self.shared = torque_attributes() if system == "torque" else {}
        for each, subnet in ((self.ours, "10.8.0.0/24"), (self.theirs, "10.9.0.0/24")):
            each.write("inventories/sites/own.yaml", f"provider: containers\nsubnet: {subnet}\nroutes:\n  10.0.0.0/8:")
            each.write("private/munge.key", "the site's key, which has more than 32 bytes")
        yard.write("recipes/homes.py", HOMES)
        yard.write("roles/homes.yaml", "recipes: [homes]")
        # What the site's administrator does for the trial
        site = {"users": USERS, "munge": {"key": {"file": "private/munge.key"}}, "firewall": {"trusted": "10.8.0.0/24"}}
        if system == "torque":
            config = {"managers": ["root@trial-worker-1", "root@worker-1"], "allow_node_submit": True}
            hosts = {f"trial-worker-{number}": f"10.8.0.{number + 1}" for number in (1, 2, 3)}
            site |= {"torque": self.shared["torque"] | {"config": config}, "names": {"hosts": hosts}}
        server, worker = ROLES[system]
        self.theirs.declare(
            f'Pool("head", roles=["{server}"])', f'Pool("worker", roles=["{worker}"])', site="own", name="site", **site
        )
        self.theirs.batchyard("up")

    def declare(self, count=(1, 3), queues=("batch",), **more):
        join = {"address": SERVER, "key": {"file": "private/munge.key"}, "peers": "10.9.0.0/24", "queues": queues}
        join |= {"name": "head-1"} if self.system == "torque" else {}
        self.ours.declare(
            f'Pool("worker", roles=["{ROLES[self.system][1]}", "homes"], count={count})',
            site="own",
            name="trial",
            **{self.system: {**self.shared.get(self.system, {}), "join": join}},
            **{"users": USERS, "home": {"source": "existing"}, "verify": {"account": "alice"}} | more,
        )

    def listed(self):
        ask = {"slurm": "sinfo -hN -o %N", "torque": "pbsnodes -a | grep '^[a-z]'"}[self.system]
        return sorted(self.theirs.on("head-1", ask).split())

    def their_own(self):
        ask = {
            "slurm": "scontrol show config | sed 1d; scontrol show node worker-1 | grep -E 'Addr|Features|Reason'",
            "torque": "echo 'p s; p n worker-1' | qmgr | grep -vE 'next_job| (state|status|jobs) '",
        }
        return [row for row in self.theirs.on("head-1", ask[self.system]).splitlines() if "NEXT_JOB_ID" not in row]

    def submit(self, node, script):
        command = SUBMIT[self.system].format(node=node)
        self.theirs.on("head-1", f"cat >job && {command}", user="alice", stdin=script)


@pytest.fixture(scope="module", params=["slurm", "torque"])
def pair(request, tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("joining")) as yard:
        made = Pair(yard, request.param)
        made.before = made.their_own()
        yield made


def test_a_name_that_the_server_has_is_not_taken_over(pair):
    pair.declare(names={"pattern": "{pool}-{number}"})
    assert "choose another names.pattern" in pair.ours.batchyard("up", status=1).stderr
    pair.ours.batchyard("down", "-y", "--delete-data", "trial")
    assert pair.listed() == ["worker-1"] and pair.their_own() == pair.before


def test_a_worker_that_is_not_proven_gets_none_of_the_sites_jobs(pair):
    ask = {"slurm": "sinfo -hN -n trial-worker-1 -o '%T %f'", "torque": "pbsnodes -a | grep -E 'state|properties'"}
    if pair.system == "slurm":
        pair.declare(queues=["trial"])
        assert "slurm.join.queues does not name: batch" in pair.ours.batchyard("up", status=1).stderr
        assert pair.theirs.on("head-1", ask["slurm"]) == "drained batchyard_trial"
    pair.declare(verify={"account": "alice", "options": ["--no-such-option"]})
    pair.ours.batchyard("up", status=1)
    assert re.search("drained|offline", pair.theirs.on("head-1", ask[pair.system]))


def test_workers_join_and_run_the_sites_jobs(pair):
    pair.declare()
    assert pair.ours.json("up")["proven"] == ["worker-1"]
    assert pair.ours.json("scale", "worker", "2")["proven"] == ["worker-2"]
    assert pair.listed() == ["trial-worker-1", "trial-worker-2", "worker-1"]
    assert pair.ours.nodes("batch") == {"worker-1": "idle", "worker-2": "idle"}
    assert pair.ours.changes() == set() and pair.ours.failed_checks() == {}
    assert pair.ours.on("worker-2", "ls -A /home/alice; ls /var/tmp | grep proof; :") == ""
    pair.submit("trial-worker-2", WAITS)
    assert eventually(lambda: pair.ours.on("worker-2", "cat /tmp/began", status=None)) == "trial-worker-2"


def test_a_job_of_the_site_is_not_cut_short(pair):
    pair.submit("worker-1", WAITS)  # on their own worker, whose name one of our nodes has too
    eventually(lambda: pair.theirs.on("worker-1", "cat /tmp/began", status=None))
    assert pair.ours.nodes("batch") == {"worker-1": "idle", "worker-2": "busy"}
    assert "jobs are running on worker-2" in pair.ours.batchyard("down", "-y", status=1).stderr
    pair.ours.on("worker-2", "touch /tmp/go")
    pair.ours.batchyard("scale", "-y", "worker", "2")
    eventually(lambda: set(pair.ours.nodes("batch").values()) == {"idle"})
    pair.ours.batchyard("scale", "-y", "worker", "1")
    assert pair.listed() == ["trial-worker-1", "worker-1"]


def test_the_first_worker_is_rebuilt_like_any_other(pair):
    assert pair.ours.json("rebuild", "-y", "worker-1")["proven"] == ["worker-1"]


def test_down_takes_its_own_nodes_away_and_queues_their_jobs_again(pair):
    pair.submit("trial-worker-1", WAITS)
    eventually(lambda: pair.ours.on("worker-1", "cat /tmp/began", status=None))
    assert "queued again" in pair.ours.batchyard("down", "-y", "--now").all
    assert pair.listed() == ["worker-1"]
    states = {"slurm": "squeue -h -o %t", "torque": "qstat | awk 'NR > 2 && $5 != \"C\" { print $5 }'"}[pair.system]
    assert sorted(pair.theirs.on("head-1", states).split()) in (["PD", "R"], ["Q", "R"])
    pair.theirs.on("worker-1", "touch /tmp/go")
    eventually(lambda: pair.their_own() == pair.before)

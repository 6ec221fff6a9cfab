"""A seeded campaign of faults while jobs flow. `make chaos` runs the long ones, and prints their counts."""

import os
import random
import signal
import time
from collections import Counter
from itertools import count, pairwise

import pytest

from batchsite import SERVER, batch_site
from yard import eventually

SEED = int(os.environ.get("BATCHYARD_CHAOS_SEED", 1))
JOBS, SIZE, BOUNDS = 200, 3, (2, 4)
# Each run notes the time as it goes, in a file of its own.
JOB = """#!/bin/sh
job=$1
run=/home/alice/runs/$job.$(hostname).$(date +%s%N)
for _ in 1 2 3 4 5 6; do date +%s.%N >>$run; sleep 0.25; done
until echo $job >/home/alice/done/$job; do sleep 1; done
"""
SUBMIT = {
    "slurm": "sbatch -a 0-{most} -o /dev/null --wrap 'exec ./job $((SLURM_ARRAY_TASK_ID + {first}))'",
    "torque": "for n in $(seq {first} {last}); do echo ./job $n | qsub -j oe -o /home/alice/out; done",
    "htcondor": "seq {first} {last} >list; condor_submit executable=job 'arguments=$(n)' "
    "job_lease_duration=120 -queue n from list </dev/null",
}
FAILED = {
    "slurm": "grep alice /srv/state/slurm/finished-jobs.log | grep -Ev 'JobState=(COMPLETED|NODE_FAIL|PENDING)'",
    "torque": "grep -h ';E;' /srv/state/torque/server_priv/accounting/* | grep -v Exit_status=0",
    "htcondor": "condor_history -constraint 'ExitCode =!= 0' -af Args LastRemoteHost ExitCode ExitSignal RemoveReason",
}
# A container's disk has no size, so the folder in which its daemon keeps jobs gets a file system that has one.
SPOOL = {
    "slurm": "/var/lib/slurm/slurmd",
    "torque": "/var/spool/torque/mom_priv/jobs",
    "htcondor": "/var/lib/condor/execute",
}
# As a project's recipe, it is inside batchyard's process. It kills that after the step that the environment names.
KILLER = """
import os, signal
from batchyard.batch.choose import ADAPTERS
from batchyard.converge import change, ledger
from batchyard.lifecycle import events
from batchyard.providers.containers import Containers

def arm(owner, name):
    def step(*args, **kwargs):
        result = real(*args, **kwargs)
        if name in NO_WORK_IF_EMPTY and not args[1]:
            return result
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    real = getattr(owner, name)
    setattr(owner, name, step)

NO_WORK_IF_EMPTY = ("drain", "resume", "write_off", "leave", "submit", "admit", "rejoin")
if left := [int(word) for word in os.environ.pop("KILL_AFTER", "").split()]:
    for name in ("claim", "create", "start", "destroy"):
        arm(Containers, name)
    for adapter in ADAPTERS.values():
        for name in NO_WORK_IF_EMPTY:
            arm(adapter, name)
    arm(change.Script, "send"), arm(ledger, "append"), arm(events.Journal, "send")
"""


class Campaign:
    def __init__(self, site):
        self.site, self.yard, self.random = site, site.yard, random.Random(SEED)
        self.counts, self.submitted, self.memory = Counter(), 0, 1024
        self.yard.write("recipes/killer.py", KILLER)
        self.declare()
        self.yard.on("head-1", "mkdir runs done; cat >job; chmod +x job", user="alice", stdin=JOB)

    def declare(self):
        watch = {"grace": "0s", "backoff": "0s", "max_rebuilds": 1000, "dead_share": 1}
        self.site.declare(BOUNDS, worker=f'cpus=2, memory="{self.memory}M"', watch=watch)

    def workers(self):
        return sorted(self.site.machines().keys() - {"head-1"})

    def worker(self):
        return self.random.choice(self.workers())

    def feed(self):
        if self.submitted - int(self.site.head("ls /home/alice/done | wc -l")) < 10:
            first, lot = self.submitted, 30 if self.submitted else JOBS
            self.submitted += lot
            command = SUBMIT[self.site.system].format(first=first, last=self.submitted - 1, most=lot - 1)
            self.yard.on("head-1", command, user="alice")
            self.saved = time.monotonic() + 6  # Slurm saves its queue every few seconds

    def converge(self):
        self.yard.batchyard("up", "-y")

    # The faults, each with what an operator would do about it

    def kill_worker(self):
        self.site.kill(node := self.worker())
        self.yard.batchyard(*self.random.choice([("watch", "--once"), ("rebuild", "-y", node), ("up",)]))

    def kill_head(self):
        time.sleep(max(self.saved - time.monotonic(), 0))
        self.site.kill("head-1")
        self.yard.batchyard(*self.random.choice([("rebuild", "-y", "head-1"), ("up",)]))

    def partition_worker(self):
        self.site.on(
            node := self.worker(), "systemd-run --on-active=0.2 --timer-property=AccuracySec=1ms ip link set host0 down"
        )
        self.site.head("sleep 1")
        self.yard.batchyard("rebuild", "-y", node)

    def stop_scheduler(self):
        before = self.site.machines()
        self.site.head(f"systemctl stop {SERVER[self.site.system]}")
        self.yard.batchyard("watch", "--once", status=1)
        self.yard.batchyard("rebuild", "-y", self.worker(), status=1)
        assert self.site.machines() == before

    def fill_disk(self):
        node, spool = self.worker(), SPOOL[self.site.system]
        self.yard.batchyard("drain", node, "--wait=2m")
        self.site.on(node, f"cp -a {spool} /tmp/old; mount -t tmpfs -o size=1M spool {spool}; cp -aT /tmp/old {spool}")
        self.yard.batchyard("resume", node)
        self.site.on(node, f"cat /dev/zero >{spool}/fill; sleep 8")
        self.yard.batchyard("rebuild", "-y", "--now", node)

    FAULTS = (kill_worker, kill_head, partition_worker, stop_scheduler, fill_disk)

    # The operations, each with what must come before it

    def rebuild(self):
        return "rebuild", "-y", self.worker()

    def rebuild_now(self):
        return "rebuild", "-y", "--now", self.worker()

    def rebuild_head(self):
        return "rebuild", "-y", "head-1"

    def scale_out(self):
        self.yard.batchyard("scale", "-y", "worker", SIZE - 1)
        return "scale", "worker", SIZE

    def scale_in(self):
        self.yard.batchyard("scale", "-y", "worker", SIZE)
        return "scale", "-y", "worker", SIZE - 1

    def upgrade(self):
        self.yard.batchyard("scale", "-y", "worker", SIZE - 1)
        self.memory += 16
        self.declare()
        return "upgrade", "-y"

    def watch(self):
        self.site.kill(self.worker())
        return "watch", "--once"

    def up(self):
        self.site.kill(self.worker())
        return "up", "-y"

    OPERATIONS = (rebuild, rebuild_now, rebuild_head, scale_out, scale_in, upgrade, watch, up)

    def strike(self, fault):
        self.feed()
        fault(self)
        self.counts[fault.__name__] += 1
        self.converge()

    def interrupt(self, operation, step):
        """Whether the operation had that many steps."""
        self.feed()
        words = operation(self)
        self.yard.environment["KILL_AFTER"] = str(step)
        done = self.yard.batchyard(*words, status=None)
        del self.yard.environment["KILL_AFTER"]
        assert done.returncode in (0, -signal.SIGKILL), done.all
        self.counts[f"SIGKILL in {operation.__name__}"] += bool(done.returncode)
        self.converge()
        return bool(done.returncode)

    def judge(self):
        site = self.site
        self.yard.batchyard("scale", "worker", BOUNDS[1])
        eventually(lambda: not site.batch.jobs(), 900)
        lost = set(range(self.submitted)) - set(map(int, site.head("cat /home/alice/done/*").split()))
        files = " ".join(f"{job}.*" for job in lost)
        assert not lost, site.head(f"cd /home/alice/runs; grep . {files}; {FAILED[site.system]}")
        runs = {}
        for row in site.head("cd /home/alice/runs; grep . *").splitlines():
            runs.setdefault(row.partition(":")[0], []).append(float(row.partition(":")[2]))
        spans = sorted((int(name.partition(".")[0]), min(times), max(times)) for name, times in runs.items())
        assert [(one, other) for one, other in pairwise(spans) if one[0] == other[0] and other[1] <= one[2]] == []

        assert self.yard.changes() == set()
        site.settles()
        machines, lab = set(site.machines()), self.yard.home / "lab"
        assert site.states().keys() == machines - {"head-1"}
        assert set(site.head("sed -n 's/^[0-9.]* //p' /etc/batchyard/members").split()) == machines
        assert {folder.name for folder in (lab / "containers/demo/machines").iterdir()} == machines
        assert {name.rpartition("/")[2] for name in (*site.live.lab.running(), *site.live.record.disks)} == machines
        assert site.live.sites.home.locks.holder() is None
        print(f"\n{site.system}, seed {SEED}: {self.submitted} jobs in {len(spans)} runs; {dict(self.counts)}")


@pytest.mark.long
def test_a_short_campaign(tmp_path):
    with batch_site(tmp_path, "slurm", count=BOUNDS, worker="cpus=2") as site:
        campaign = Campaign(site)
        site.yard.batchyard("scale", "worker", SIZE)
        for fault in campaign.random.sample(Campaign.FAULTS, len(Campaign.FAULTS)):
            campaign.strike(fault)
        for operation in campaign.random.sample(Campaign.OPERATIONS, 3):
            campaign.interrupt(operation, campaign.random.randint(1, 5))
        campaign.judge()


@pytest.mark.chaos
@pytest.mark.parametrize("system", SERVER)
def test_a_long_campaign(tmp_path, system):
    with batch_site(tmp_path, system, count=BOUNDS, worker="cpus=2") as site:
        campaign = Campaign(site)
        for fault in campaign.random.sample(Campaign.FAULTS * 2, 2 * len(Campaign.FAULTS)):
            campaign.strike(fault)
        for operation in Campaign.OPERATIONS:
            next(step for step in count(1) if not campaign.interrupt(operation, step))
        campaign.judge()

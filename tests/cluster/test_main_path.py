"""The shipped inventory on real VMs, from nothing to nothing. The tests are steps, and run in order."""

import re
import subprocess
import urllib.request
from pathlib import Path

import pytest

from yard import BIN, REPOSITORY, eventually

NODES = ["head-1", "worker-1", "worker-2"]
TORQUE_SCRIPT = """#!/bin/bash
#PBS -N analysis
#PBS -l nodes=2:ppn=1,walltime=00:05:00
#PBS -j oe
cd "$PBS_O_WORKDIR"
echo "$PBS_JOBID $(id -un) $PWD" $(sort "$PBS_NODEFILE") $(srun hostname | sort)
"""
ROOT_JOB = """#!/bin/sh
root -l -b -q -e 'TH1D h("h", "", 100, 0, 100); for (int x = 1; x < 100; x++) h.Fill(x, x);
    printf("%s %s %.3f\\n", gSystem->HostName(), gROOT->GetVersion(), h.GetMean()); exit(0)'
"""


@pytest.fixture(scope="module")
def lab(shared_yard):
    shared_yard.write(shared_yard.inventory, (REPOSITORY / "inventories/sclab.py").read_text())
    return shared_yard


def host_state():
    links = subprocess.run(["ip", "-brief", "link"], capture_output=True, text=True).stdout
    return links, [row for row in Path("/proc/mounts").read_text().splitlines() if "lab" in row or "libvirt" in row]


@pytest.fixture(scope="module")
def before():
    return host_state()


def test_looking_creates_nothing(lab, before):
    assert "create machine" in lab.deploy("--dry").all
    lab.deploy(stdin="no\n")
    assert {node for node, _, resource in lab.changes() if resource == "machine"} == set(NODES)
    assert set(lab.nodes("machine").values()) == {"absent"}
    assert "head-1 is absent" in lab.pyinfra("exec", "--", "true", status=1).all
    assert not lab.home.exists()


def test_one_command_builds_a_proven_cluster(lab, before):
    assert "a job ran on worker-1, worker-2" in lab.deploy("-y").all
    assert sorted(lab.virsh("list", "--name").stdout.split()) == [f"sclab-{node}" for node in NODES]
    assert lab.nodes("batch") == {"head-1": None, "worker-1": "idle", "worker-2": "idle"}
    assert (
        len(re.findall(r"UserId=batchyard.*COMPLETED", lab.on("head-1", "cat /srv/state/slurm/finished-jobs.log"))) == 2
    )
    assert host_state() == before


def test_a_second_run_changes_nothing(lab):
    starts = lab.starts()
    assert "nothing differed on 3 nodes" in lab.deploy("-y").all
    assert lab.starts() == starts


def test_verify_passes(lab):
    checks = lab.json("verify")["checks"]
    assert all(check["ok"] for check in checks)
    assert {"Ganglia lists each node", "worker-2: runs a user's job"} <= {check["name"] for check in checks}


def test_a_torque_script_runs_through_qsub(lab):
    job = lab.on("head-1", "mkdir run && cd run && cat >job.pbs && qsub job.pbs", user="alice", stdin=TORQUE_SCRIPT)
    output = eventually(lambda: lab.on("head-1", f"cat /home/alice/run/analysis.o{job}", status=None))
    assert output == f"{job} alice /home/alice/run worker-1 worker-2 worker-1 worker-2"


def test_a_job_fills_a_histogram_with_root(lab):
    lab.on("head-1", "sbatch --wait -w worker-2 -o histogram.out", user="alice", stdin=ROOT_JOB)
    mean = sum(x * x for x in range(100)) / sum(range(100))
    assert lab.on("head-1", "cat histogram.out", user="alice") == f"worker-2 6.38.04 {mean:.3f}"


@pytest.mark.long
def test_a_worker_that_is_to_go_keeps_its_home_and_name_while_its_job_runs(lab):
    inventory = (lab.folder / lab.inventory).read_text()
    script = "#!/bin/sh\ntouch began; until [ -e release ]; do sleep 1; done; getent -s dns hosts worker-2 >answer"
    lab.on("head-1", "sbatch -w worker-2", user="alice", stdin=script)
    eventually(lambda: lab.on("head-1", "ls began", user="alice", status=None))
    lab.write(lab.inventory, inventory.replace("count=2", "count=1"))
    try:
        assert "worker-2 still runs jobs" in lab.batchyard("up", "-y", status=1).stderr
        lab.on("head-1", "touch release", user="alice")
        assert "worker-2" in eventually(lambda: lab.on("head-1", "cat answer", user="alice", status=None), 90)
    finally:
        lab.write(lab.inventory, inventory)
    lab.batchyard("up")


def test_home_is_nfs_for_members_only_with_root_squashed(lab):
    addresses = lab.nodes("address")
    exports = lab.on("head-1", "cat /var/lib/nfs/etab").splitlines()
    assert sorted(re.search(r"\t(\S+?)\(", row)[1] for row in exports) == [addresses["worker-1"], addresses["worker-2"]]
    assert lab.on("worker-1", "findmnt -no FSTYPE /home; ls /home/alice 2>&1; ip route list default").splitlines() == [
        "nfs4",
        "ls: cannot open directory '/home/alice': Permission denied",
    ]


def test_only_the_documented_ports_are_open(lab):
    def ports(node):
        rows = [row.split() for row in lab.on(node, "ss -Htuln").splitlines()]
        return {f"{row[4].rpartition(':')[2]}/{row[0]}" for row in rows if not row[4].startswith("127.")}

    tcp = {f"{port}/tcp" for port in (22, 53, 649, 6817, 8651, 8652)}
    assert ports("head-1") == tcp | {"53/udp", "123/udp", "8649/udp"}
    assert ports("worker-1") == {"22/tcp", "6818/tcp"}


def test_workers_follow_the_heads_clock(lab):
    head = lab.nodes("address")["head-1"]
    eventually(lambda: f"^* {head}" in lab.on("worker-1", "chronyc -n sources"))


def test_ganglia_draws_every_node(lab):
    tunnel = lab.start(BIN / "batchyard", "open", stdout=subprocess.PIPE)
    try:
        url = tunnel.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:")
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        eventually(lambda: all(f"h={node}" in fetch(url).read().decode() for node in NODES))
        for path in [*(f"graph.php?h={node}&m=load_one" for node in NODES), "stacked.php?m=load_one"]:
            picture = fetch(url.replace("?", f"{path}&r=hour&")).read()
            assert picture.startswith(b"\x89PNG") and len(picture) > 5000, path
    finally:
        tunnel.terminate()
        tunnel.communicate()


def test_ganglias_collector_has_room_for_a_burst(lab):
    assert "rb16777216" in lab.on("head-1", "ss -Huam sport = 8649")


def test_probes_see_the_vms_as_they_are(lab):
    own = lab.json("probe", "worker-1", "--timeout", "3m")["nodes"]["worker-1"]
    assert (own["cpu"]["cores"], own["kernel"]["cgroup"], own["software"]["root"]) == (1, 2, "6.38.04")
    assert own["mounts"]["/home"]["type"] == "nfs4" and own["disks"]["devices"]["vda"]["gib"] == 10
    assert own["virtualisation"]["vm"] in ("qemu", "kvm") and 0.9 < own["memory"]["gib"] < 1
    assert lab.json("probe", "worker-2", "--via", "batch", "--timeout", "3m")["nodes"]["worker-2"]["cpu"] == own["cpu"]


def test_no_secret_is_in_a_tag(lab):
    munge = lab.on("worker-1", "cat /etc/munge/munge.key")
    for domain in lab.virsh("list", "--all", "--name").stdout.split():
        definition = lab.virsh("dumpxml", domain).stdout
        assert "batchyard:" in definition
        assert munge not in definition and "PRIVATE" not in definition


@pytest.mark.long
def test_up_restores_a_deleted_and_a_stopped_worker(lab):
    addresses = lab.nodes("address")
    for words in (["destroy", "sclab-worker-1"], ["destroy", "sclab-worker-2"], ["undefine", "sclab-worker-2"]):
        lab.virsh(*words)
    assert lab.nodes("machine") == {"head-1": "running", "worker-1": "stopped", "worker-2": "absent"}
    assert "a job ran on worker-1, worker-2" in lab.deploy("-y").all
    assert lab.nodes("address") == addresses


def test_rebuild_replaces_a_dead_worker_and_the_head_under_a_running_job(lab):
    script = "#!/bin/sh\necho before; until [ -e go ]; do sleep 1; done; echo after"
    job = lab.on("head-1", "sbatch --parsable -w worker-1 -o long.out", user="alice", stdin=script)
    eventually(lambda: lab.on("head-1", "cat /home/alice/long.out", status=None))
    graphs = lab.on("head-1", "stat -c %W /srv/data/ganglia/sclab/worker-1/load_one.rrd")
    lab.virsh("destroy", "sclab-worker-2")
    assert lab.json("rebuild", "-y", "worker-2", "head-1")["proven"] == ["worker-2"]
    lab.on("head-1", "touch go", user="alice")
    eventually(lambda: f"JobId={job} " in lab.on("head-1", "grep COMPLETED /srv/state/slurm/finished-jobs.log"), 120)
    assert lab.on("head-1", "cat /home/alice/long.out") == "before\nafter"
    assert lab.on("head-1", "stat -c %W /srv/data/ganglia/sclab/worker-1/load_one.rrd") == graphs


def test_down_leaves_only_the_data_even_after_a_vm_was_deleted_by_hand(lab, before):
    sockets = lab.sockets
    lab.virsh("destroy", "sclab-worker-1")
    lab.virsh("undefine", "sclab-worker-1")
    assert "Add -y" in lab.batchyard("down", status=2).stderr
    lab.batchyard("down", "-y")
    assert lab.lab_processes() == []
    assert not sockets.exists()
    assert host_state() == before
    left = {file.name for file in (lab.home / "lab/storage").iterdir()}
    assert left == {f"sclab-head-1.volume.{name}.qcow2" for name in ("data", "state")}
    assert set(lab.nodes("machine").values()) == {"absent"}


def test_up_after_down_finds_home_as_it_was(lab):
    lab.batchyard("up")
    assert lab.on("worker-2", "cat run/job.pbs", user="alice") == TORQUE_SCRIPT.strip()


def test_after_a_power_cut_the_lab_is_read_from_its_folder(lab):
    lab.cut_power()
    assert set(lab.nodes("machine").values()) == {"stopped"}
    assert lab.lab_processes() == []


def test_data_goes_only_when_the_cluster_is_named(lab):
    lab.batchyard("down", "-y", "--delete-data", "other", status=2)
    lab.batchyard("down", "-y", "--delete-data", "sclab")
    assert list((lab.home / "lab/storage").iterdir()) == []
    assert list(lab.home.glob("lab/libvirt/etc/qemu/**/*.xml")) == []

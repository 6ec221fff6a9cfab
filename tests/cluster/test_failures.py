"""Clusters that must not be called ready, and names that are not ours."""

import hashlib
import json
import subprocess

import pytest

from yard import BIN, HEAD, REPOSITORY, WORKERS

pytestmark = pytest.mark.long


def test_workers_that_cannot_join_fail_with_their_log_every_time(yard):
    # Workers start, but no partition takes them.
    shipped = (REPOSITORY / "templates/slurm/slurm.conf.j2").read_text()
    yard.write("templates/slurm/slurm.conf.j2", shipped.replace("queue.in_conf.items()", "()"))
    yard.declare()
    yard.write("recipes/impatient.py", "import batchyard.lifecycle.proof as proof\nproof.JOIN_SECONDS = 3")
    for _ in range(2):
        errors = yard.deploy("-y", status=1).stderr
        assert "never joined the batch system. Its log ends:" in errors
        assert "demo is not ready" in errors


def test_a_node_that_ganglia_does_not_hear_is_not_ready(yard):
    shipped = (REPOSITORY / "templates/ganglia/gmond.conf.j2").read_text()
    yard.write(
        "templates/ganglia/gmond.conf.j2",
        shipped.replace("port = {{ port }}", "port = {{ 9 if name == 'worker-2' else port }}"),
    )
    yard.write("recipes/impatient.py", "import batchyard.lifecycle.proof as proof\nproof.ROSTER_SECONDS = 3")
    yard.declare(HEAD, WORKERS)
    failures = yard.json("up", status=1)["failures"]
    assert failures == [{"node": "worker-2", "error": "Ganglia on head-1 has not heard from worker-2 in 3 s"}]


def test_a_failed_bake_names_its_cause_and_leaves_nothing(yard):
    yard.write("recipes/x.py", "from batchyard import *\nx = recipe('x')(lambda *_: [Package('no-such-package')])")
    yard.write("roles/x.yaml", "recipes: [x]")
    yard.declare('Pool("node", roles=["x"])')
    assert "Unable to locate package no-such-package" in yard.batchyard("up", status=1).stderr
    assert yard.lab_processes() == []
    assert yard.nodes("machine") == {"node-1": "absent"}


def test_the_base_is_fetched_under_a_path_with_spaces(yard):
    yard.environment["BATCHYARD_CACHE"] = str(yard.home / "an empty cache")
    yard.write("inventories/sites/naked.yaml", "provider: containers\nbake: false\n")
    yard.declare('Pool("node")', site="naked")
    yard.batchyard("image", "build")
    listing = yard.batchyard("image", "list", "--json").stdout
    assert [image["description"] for image in json.loads(listing)["images"]] == ["debian-12"]


def test_a_vm_that_does_not_boot_is_reported_with_its_console(yard):
    breaking = "Link('/usr/sbin/init', '/bin/false', phase='install')"
    yard.write("recipes/x.py", f"from batchyard import *\nx = recipe('x')(lambda *_: [{breaking}])")
    yard.write("roles/x.yaml", "recipes: [x]")
    yard.declare('Pool("node", roles=["x"])', site="lab")
    errors = yard.deploy("-y", status=1).stderr
    assert "node-1 did not boot. Its console ends:" in errors
    assert "Kernel panic - not syncing: Attempted to kill init" in errors
    assert "Kernel panic" in yard.batchyard("console", "node-1").stdout
    yard.batchyard("down", "-y")


def test_a_vendors_image_must_match_its_checksum(yard):
    disk = yard.folder / "disk.qcow2"
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", disk, "1M"], check=True)
    yard.write(
        "inventories/sites/s.yaml",
        f"{{provider: lab, image: v, images: {{v: {{path: ../../disk.qcow2, sha256: {'0' * 64}}}}}}}",
    )
    yard.declare('Pool("node")', site="s")
    assert hashlib.sha256(disk.read_bytes()).hexdigest() in yard.batchyard("up", status=2).stderr
    assert not yard.home.exists()


def test_clusters_that_start_at_once_get_subnets_of_their_own(yard):
    runs = []
    for name in ("one", "two"):
        yard.inventory = f"inventories/{name}.py"
        yard.declare('Pool("node")', name=name)
        runs.append(yard.start(BIN / "batchyard", "-i", yard.inventory, "up"))
    assert [run.wait() for run in runs] == [0, 0]
    addresses = {yard.json("status", "-i", f"inventories/{name}.py")["nodes"][0]["address"] for name in ("one", "two")}
    assert len(addresses) == 2


def test_a_setting_that_slurmd_refuses_is_named_and_undone_and_leaves_no_worker_stuck(yard):
    pools = 'Pool("head", roles=["slurm_server"])', 'Pool("worker", roles=["slurm_worker"], count=2)'
    yard.declare(*pools)
    yard.batchyard("up")
    yard.declare(*pools, slurm={"config": {"ProctrackType": "proctrack/cgroup"}})
    steps, _, errors = yard.batchyard("up", status=1).stderr.partition("error:")
    assert "cgroup" in errors and "Undo the change in the inventory" in errors and "running a job" not in steps
    yard.declare(*pools)
    assert sorted(yard.json("up")["proven"]) == ["worker-1", "worker-2"]
    assert yard.on("head-1", "sinfo -h -t completing -o %N") == ""
    assert sorted(yard.on("head-1", "timeout 30 srun -N2 hostname").split()) == ["worker-1", "worker-2"]

"""Images that were not baked converge too, with no route from the nodes to any mirror."""

import hashlib
import subprocess
from pathlib import Path

import pytest

from batchyard.converge import hostapt
from batchyard.images import cache
from batchyard.model.system import SYSTEMS
from yard import HEAD, ROOT


def test_naked_containers_get_their_packages_through_the_gateway(yard):
    yard.write("inventories/sites/naked.yaml", "provider: containers\nbake: false\n")
    yard.declare('Pool("node", roles=["slurm_server", "slurm_worker"])', site="naked")
    assert ("node-1", "install", "package slurmctld") in yard.changes("up")
    assert yard.changes() == set()
    assert yard.on("node-1", "ip route list default; ls /run/batchyard-network 2>/dev/null; pgrep rpcbind; :") == ""
    assert all(check["ok"] for check in yard.json("verify")["checks"])


@pytest.mark.long
def test_a_vendors_image_becomes_a_worker(yard):
    disk = yard.folder / "vendor.qcow2"
    settings = [*(f"--aptopt={option}" for option in hostapt.options()), *hostapt.sources(SYSTEMS["debian-12"])]
    subprocess.run([*ROOT, "sh", Path(__file__).with_name("vendor-image.sh"), disk, *settings], check=True)
    checksum = hashlib.sha256(disk.read_bytes()).hexdigest()
    site = (
        f"provider: lab\nboot_timeout: 400\nimages:\n  vendor:\n    path: ../../vendor.qcow2\n    sha256: {checksum}\n"
    )
    yard.write("inventories/sites/vendor.yaml", site)
    yard.declare(HEAD, 'Pool("worker", roles=["slurm_worker", "ganglia_agent"], image="vendor")', site="vendor")
    try:
        assert "a job ran on worker-1" in yard.deploy("-y").all
        assert yard.on("worker-1", "cloud-id; ip route list default") == "nocloud"
        assert yard.changes() == set()
        assert all(check["ok"] for check in yard.json("verify")["checks"])
        yard.virsh("destroy", "demo-worker-1")
        assert "a job ran on worker-1" in yard.deploy("-y").all
    finally:
        cache.delete({checksum[:16]} & {entry.key for entry in cache.entries()})

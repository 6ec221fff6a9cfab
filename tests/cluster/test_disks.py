"""What only a VM can show: its disks' queues, and the guard of mounts on the kernel's own NFS client."""

import pytest

from yard import eventually

pytestmark = pytest.mark.long

RECIPE = """
from batchyard import recipe
from batchyard.recipes.home import NFS_PORT
from batchyard.recipes.mounts import Guarded, guarded

@recipe("again", late=True)
def again(node, settings):
    source, options = f"{node.cluster.head.address}:/", ("hard", f"port={NFS_PORT}")
    yield from guarded("/mnt/nfs", Guarded(patience=4), 'stat -f "$1"', source=source, kind="nfs4", options=options)
"""
DISKS = {
    "root": {"read_ahead_kb": 512},
    "scratch": {"scheduler": "mq-deadline", "queue_depth": 64, "read_ahead_kb": 4096},
}
SHOW = r"""cd /sys/block; cat vda/queue/read_ahead_kb
cd vdc/queue; cat nr_requests read_ahead_kb; grep -o '\[.*\]' scheduler"""


def declare(yard, disks=DISKS):
    node = 'Pool("node", roles=["users", "io_tuning", "again"], volumes={"scratch": "1G"})'
    yard.declare('Pool("head", roles=["users"])', node, site="lab", io={"disks": disks})


@pytest.fixture(scope="module")
def site(shared_yard):
    shared_yard.write("recipes/again.py", RECIPE)
    shared_yard.write("roles/again.yaml", "recipes: [again]")
    declare(shared_yard)
    shared_yard.batchyard("up")
    return shared_yard


def test_tuning_is_repaired_and_outlasts_a_reboot(site):
    site.on("node-1", "echo 128 >/sys/block/vda/queue/read_ahead_kb")
    assert site.changes("up") == {("node-1", "run", "command tune the disks")}
    site.virsh("reset", "demo-node-1")
    eventually(lambda: site.on("node-1", SHOW, status=None).split() == ["512", "64", "4096", "[mq-deadline]"], 120)


def test_an_unknown_disk_is_named(site):
    declare(site, {"scrach": {"read_ahead_kb": 4}})
    assert "there is no disk scrach" in site.batchyard("up", status=1).stderr
    declare(site)
    site.batchyard("up")


def test_a_server_that_hangs_is_reported_at_once_and_its_return_too(site):
    site.virsh("suspend", "demo-head-1")
    try:
        eventually(
            lambda: site.on("node-1", "timeout 5 batchyard-mount fit", status=None) == "/mnt/nfs gives no answer in 4 s"
        )
    finally:
        site.virsh("resume", "demo-head-1")
    eventually(lambda: site.on("node-1", "batchyard-mount fit && echo fit", status=None) == "fit")


def test_not_even_root_writes_into_the_bare_mount_point(site):
    said = site.on("node-1", "systemctl stop batchyard-mount@mnt-nfs; touch /mnt/nfs/lost 2>&1", status=1)
    assert "Operation not permitted" in said

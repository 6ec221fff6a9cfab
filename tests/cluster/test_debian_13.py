"""Debian 13, which differs from 12 in its kernel, systemd, apt and nearly every daemon's version."""

import pytest

pytestmark = pytest.mark.long


def declare(yard, site, *pools):
    yard.write("inventories/sites/new.yaml", f"provider: {site}\nimage: debian-13\n")
    yard.declare(*pools, site="new", users={"alice": {}})


def test_slurm_and_storage(yard):
    head = 'Pool("head", roles=["slurm_server", "xrootd_redirector", "squid"])'
    roles = ["slurm_worker", "xrootd_server", "gluster_server", "gluster_client"]
    declare(yard, "containers", head, f'Pool("worker", roles={roles}, volumes=dict(xrootd="2G", gluster="1G"))')
    assert yard.json("up")["proven"] == ["worker-1"]
    assert [check for check in yard.json("verify", status=None)["checks"] if not check["ok"]] == []
    copy = "echo kept >/gluster/f && xrdcp -sp /gluster/f root://head-1//data/user/alice/f"
    assert yard.on("head-1", f"srun sh -c '{copy}' && xrdcp root://head-1//data/user/alice/f -", user="alice") == "kept"


def test_vms_share_their_homes_and_run_a_job(yard):
    declare(yard, "lab", 'Pool("head", roles=["slurm_server"])', 'Pool("worker", roles=["slurm_worker"])')
    assert yard.json("up")["proven"] == ["worker-1"]
    assert yard.on("worker-1", "findmnt -no FSTYPE /home; . /etc/os-release; echo $VERSION_ID") == "nfs4\n13"
    assert yard.changes() == set()
    # This kernel's server takes a connection under the uid that it served last, which no firewall rule may mind.
    for _ in range(3):
        yard.on("worker-1", "seq 64 | xargs -P16 touch", user="alice")
        yard.on("worker-1", "systemctl stop home.mount; timeout 60 systemctl start home.mount")

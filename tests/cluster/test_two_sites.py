"""One cluster on two networks of VMs that have no route between them, only one forwarded UDP port."""

import os
import subprocess
import sys

import pytest

from yard import ROOT, eventually

# The home site's firewall: it forwards the port to the head.
FORWARDER = """
import select, socket
door = socket.socket(type=socket.SOCK_DGRAM)
door.bind(("", 51820))
inner = {}
while True:
    for ready in select.select([door, *inner.values()], [], [])[0]:
        data, sender = ready.recvfrom(65536)
        if ready is door:
            inner.setdefault(sender, socket.socket(type=socket.SOCK_DGRAM)).sendto(data, ("10.70.0.2", 51820))
        else:
            door.sendto(data, next(outer for outer, own in inner.items() if own is ready))
"""
JOB = "#!/bin/sh\nhostname >>~/ran\nuntil [ -e ~/release ]; do sleep 1; done\n"


@pytest.mark.long
def test_watch_fills_the_first_site_and_spills_through_the_tunnel(yard):
    two_cores = f"overcommit: {{cpus: {2.5 / os.cpu_count()}, disk: 1000}}"
    yard.write("inventories/sites/home.yaml", f"provider: lab\nsubnet: 10.70.0.0/24\nendpoint: 10.71.0.1\n{two_cores}")
    yard.write("inventories/sites/away.yaml", "provider: lab\nsubnet: 10.71.0.0/24")
    worker = 'roles=["slurm_worker"], memory="512M", count=(0, 2)'
    pools = 'Pool("head", roles=["slurm_server"])', f'Pool("far", {worker}, site="away")', f'Pool("near", {worker})'
    yard.declare(*pools, site="home", users={"alice": {}})
    yard.deploy("-y")
    supervisor = max(int(row.split()[0]) for row in yard.lab_processes() if "supervisor.py" in row)
    # In the lab's PID namespace too, so that it ends with the lab.
    forwarder = subprocess.Popen([*ROOT, "nsenter", "-t", str(supervisor), "-n", "-p", sys.executable, "-c", FORWARDER])

    for _ in range(2):
        yard.on("head-1", "sbatch", user="alice", stdin=JOB)
    done = yard.batchyard("watch", "--once")
    assert 'home\\" is full' in done.stderr
    assert yard.nodes("address") == {"head-1": "10.70.0.2", "near-1": "10.70.0.3", "far-1": "10.71.0.2"}
    eventually(lambda: sorted(yard.on("head-1", "cat /home/alice/ran", status=None).split()) == ["far-1", "near-1"])
    yard.on("head-1", "touch /home/alice/release")
    spanning = yard.on("head-1", "timeout 100 srun -N2 hostname", user="alice")
    assert sorted(spanning.split()) == ["far-1", "near-1"]
    assert (
        yard.on("far-1", "ip route get 10.70.0.3; timeout 10 bash -c ': </dev/tcp/near-1/22'").split()[2] == "batchyard"
    )
    assert yard.changes() == set() and all(check["ok"] for check in yard.json("verify")["checks"])

    yard.virsh("destroy", "demo-head-1")
    yard.batchyard("rebuild", "-y", "head-1")
    assert yard.on(
        "head-1", "timeout 200 srun -w far-1 cat ran || { sinfo -lNR; sinfo -lN; squeue; false; } >&2", user="alice"
    )
    yard.batchyard("down", "-y", "--delete-data", "demo")
    assert not list(yard.home.glob("lab/libvirt/etc/qemu/*.xml"))
    forwarder.wait(timeout=30)

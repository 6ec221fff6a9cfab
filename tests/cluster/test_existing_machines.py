"""`provider: static`, a bastion and `site prepare`, on naked containers that batchyard has no key for."""

import os

import pytest

from outside import PASSWORD, outside
from yard import BIN, eventually

NODES = ("head-1", "worker-1", "worker-2")
POOLS = ('Pool("head", roles=["slurm_server"])', 'Pool("worker", roles=["slurm_worker"], count=2)')
IN_A_CONTAINER = """
printf '%s\\n' 'cgroup_controllers = []' 'namespaces = []' 'max_core = 0' 'remember_owner = 0' >>/etc/libvirt/qemu.conf
systemctl restart libvirtd
"""


def failures(yard, site, status=1):
    checks = yard.json("site", "check", site, status=status)["checks"]
    return {check["name"]: check["detail"] for check in checks if not check["ok"]}


@pytest.mark.long
def test_existing_machines_become_a_cluster_and_are_given_back(yard, tmp_path):
    with outside(yard, tmp_path, *NODES) as far:
        yard.declare(*POOLS, site="metal", users={"alice": {}})
        yard.write("keys/me.pub", far.public_key)
        machines = [f"{node}={far.tags[node].address}" for node in NODES]
        keys = ["user=admin", "gateway=door", "containers=true", f"ssh_key={far.key}", f"subnet={far.subnet}"]
        yard.batchyard("site", "init", "static", "metal", *machines, *keys)

        assert "shows the unknown host key" in failures(yard, "metal")["machine head-1"]
        for node in NODES[1:]:
            far.know(node)
        terminal, keyboard = os.openpty()
        os.write(terminal, b"y\n")
        yard.environment["BATCHYARD_PASSWORD"] = PASSWORD
        assert yard.start(BIN / "batchyard", "site", "check", "metal", stdin=keyboard).wait() == 0
        assert far.tags["head-1"].host_key in far.known_hosts.read_text()
        del yard.environment["BATCHYARD_PASSWORD"]
        far.let_in("worker-2")  # by key, and the others by password
        assert "Set BATCHYARD_PASSWORD" in failures(yard, "metal")["machine worker-2"]
        yard.environment["BATCHYARD_PASSWORD"] = "wrong"
        said = failures(yard, "metal")
        assert "does not accept the password" in said["machine head-1"] and "sudo" in said["machine worker-2"]
        yard.environment["BATCHYARD_PASSWORD"] = PASSWORD
        assert failures(yard, "metal", status=0) == {}
        assert yard.changes() and far.on("worker-1", "ls /var/lib/batchyard") == "shared"
        before = far.on("worker-1", "cat /etc/ssh/sshd_config /etc/hosts")

        logins = "journalctl -u ssh | grep -c Accepted"
        eventually(lambda: far.on("door-1", "pgrep -cu admin sshd || :") == "0")
        earlier = int(far.on("door-1", logins))
        assert "a job ran on worker-1, worker-2" in yard.deploy("-y").all
        assert int(far.on("door-1", logins)) == earlier + 1
        del yard.environment["BATCHYARD_PASSWORD"]
        assert yard.changes() == set()
        assert yard.on("worker-2", "hostname") == "worker-2"

        far.on("worker-1", "touch /root/own")
        yard.environment["BATCHYARD_PASSWORD"] = PASSWORD
        assert "worker-1" in yard.json("rebuild", "-y", "worker-1")["proven"]

        far.switch_off("worker-2")
        assert yard.json("status", status=1)["nodes"][2]["machine"] == "unknown"
        assert "nothing was destroyed" in yard.batchyard("down", "-y", status=1).stderr
        yard.declare(POOLS[0], POOLS[1].replace("2", "1"), site="metal", users={"alice": {}})
        yard.batchyard("rebuild", "-y", "--fenced", "worker-2")

        yard.on("head-1", "echo kept >file", user="alice")
        secret = far.on("worker-1", "sha256sum /etc/munge/*")
        yard.batchyard("down", "-y")
        assert far.on("worker-1", "cat /etc/ssh/sshd_config /etc/hosts") == before
        assert far.on("worker-1", "pgrep slurmd || id -u alice || ls /root") == "own"
        assert far.on("worker-1", "sha256sum /etc/munge/* || :") != secret
        assert far.on("head-1", "cat /srv/data/home/alice/file") == "kept"
        yard.batchyard("down", "-y", "--delete-data", "demo")
        assert far.on("head-1", "find /srv -type f") == ""


@pytest.mark.long
def test_naked_hosts_become_hypervisors(yard, tmp_path):
    with outside(yard, tmp_path, "hv-1") as far:
        yard.declare('Pool("node")', site="new")
        yard.write("keys/me.pub", far.public_key)
        far.know("hv-1")
        far.let_in("hv-1")
        site = f"provider: libvirt\nuri: qemu+ssh://hv-1/system\nsubnet: 10.9.0.0/28\nnat: no\nssh_key: {far.key}\n"
        yard.write("inventories/sites/new.yaml", site)
        assert "batchyard site prepare new" in failures(yard, "new")["hypervisor hv-1"]
        yard.environment["BATCHYARD_PASSWORD"] = PASSWORD
        assert ("hv-1", "install", "package qemu-utils") in yard.changes("site", "prepare", "new", "--dry")
        assert far.on("hv-1", "command -v virsh || :") == ""
        assert yard.changes("site", "prepare", "new")
        assert yard.changes("site", "prepare", "new") == set()
        del yard.environment["BATCHYARD_PASSWORD"]
        far.on("hv-1", IN_A_CONTAINER)
        assert failures(yard, "new", status=0) == {}
        assert far.on("hv-1", "virsh list --all --name; ls /var/lib/libvirt/images") == ""

        yard.environment["BATCHYARD_PASSWORD"] = PASSWORD
        far.on("hv-1", "ip link add spare type veth")
        site += "bridge: br0\naddresses: 10.9.0.2-10.9.0.9\nattributes: {hypervisor: {uplink: host0}}\n"
        yard.write("inventories/sites/new.yaml", site)
        assert "would cut the host off" in yard.batchyard("site", "prepare", "new", status=1).stderr
        assert "batchyard-bridge" not in far.on("hv-1", "ls /etc/systemd/system")
        yard.write("inventories/sites/new.yaml", site.replace("host0", "spare"))
        yard.batchyard("site", "prepare", "new")
        assert far.on("hv-1", "ls /sys/class/net/br0/brif") == "spare"


@pytest.mark.long
def test_running_domains_get_roles_and_are_not_owned(yard, tmp_path):
    with outside(yard, tmp_path, "theirs-7", vms=True) as far:
        uri = f"qemu+unix:///system?socket={far.lab.sockets}/libvirt-sock"
        site = f"provider: static\nsubnet: {far.subnet}\ngateway: door\nuser: admin\nssh_key: {far.key}\n"
        yard.write("inventories/sites/found.yaml", f"{site}discover: {{uri: '{uri}', pools: {{node: '*-theirs-*'}}}}")
        yard.write("keys/me.pub", far.public_key)
        yard.environment["BATCHYARD_PASSWORD"] = PASSWORD
        far.know("theirs-7")
        before = yard.run("virsh", "-c", uri, "dumpxml", "contract-theirs-7").stdout
        yard.declare('Pool("node", count=2)', site="found")
        assert "no machine for node-2" in yard.batchyard("up", status=2).stderr
        yard.declare('Pool("node")', site="found")
        yard.batchyard("up")
        assert yard.nodes("address") == {"node-1": far.tags["theirs-7"].address} and yard.changes() == set()
        yard.batchyard("down", "-y", "--delete-data", "demo")
        assert yard.run("virsh", "-c", uri, "dumpxml", "contract-theirs-7").stdout == before
        assert far.on("theirs-7", "hostname") == "theirs-7"

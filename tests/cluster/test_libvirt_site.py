"""`provider: libvirt`, as from afar: by qemu+ssh, with uploads, and through an SSH gateway.

The hypervisor is a lab of its own, with an sshd inside its network namespace.
"""

import getpass
import subprocess
import sys

import pytest

from batchyard.images.bakery import Bakery, Order, files_of
from batchyard.model.sites.hypervisors import LabSite
from batchyard.model.system import SYSTEMS
from batchyard.progress import Progress
from batchyard.providers.lab import dial
from batchyard.providers.lab.client import Lab
from batchyard.providers.lab.machines import LabMachines
from batchyard.providers.protocol import Means
from batchyard.ssh.keys import Login
from yard import ROOT, Yard, eventually

# The base image's sshd, so that the host needs none. The lab's /run and /etc/passwd are its own.
START_DAEMONS = """
PATH=$PATH:/usr/sbin
mkdir -p /run/sshd /run/libraries
cp "$1"/usr/lib/*/libwrap.so.0 "$1"/usr/lib/*/libnsl.so.2 "$1"/usr/lib/*/libtirpc.so.3 /run/libraries
grep ^sshd: "$1/etc/passwd" >>/etc/passwd
# As on a real host, libvirtd hands each disk to QEMU's user.
sed -i 's/dynamic_ownership = 0/dynamic_ownership = 1\\nremember_owner = 0/' /etc/libvirt/qemu.conf
LIBVIRT_DRIVER_DIR=/run/drivers libvirtd --daemon
ln -s "$3/libvirt-sock" /run/libvirt/libvirt-sock
LD_LIBRARY_PATH=/run/libraries "$1/usr/sbin/sshd" -f "$2"
"""


@pytest.fixture
def hypervisor(yard, tmp_path, monkeypatch):
    far = Yard(tmp_path / "far")
    monkeypatch.setenv("BATCHYARD_HOME", str(far.home))
    lab = Lab()
    LabMachines("none", LabSite(provider="lab"), Means(lab, Login(None))).open(Progress())
    far.declare('Pool("none")', site="lab")
    (far.folder / "pool").mkdir()
    far.virsh("pool-define-as", "vms", "dir", "--target", far.folder / "pool")
    lab.terminate("libvirtd")
    eventually(lambda: not lab.running())

    (host_key, host_public), (key, public) = far.key("host"), far.key("user")
    settings = [f'HostKey "{host_key}"', f'AuthorizedKeysFile "{far.write("authorized", public)}"', "StrictModes no"]
    config = far.write("sshd_config", "\n".join([*settings, "ListenAddress 127.0.0.1", "PidFile none", "UsePAM yes"]))
    supervisor = max(int(row.split()[0]) for row in far.lab_processes() if "supervisor.py" in row)
    # In the lab's PID namespace too, so that it ends with the lab.
    inside = [*ROOT, "nsenter", "-t", str(supervisor), "-n", "-m", "-p"]
    base = lab.unpack(files_of(Bakery(lab, Progress()).image(Order(SYSTEMS["debian-12"]), None)).layers)
    subprocess.run([*inside, "sh", "-ec", START_DAEMONS, "-", f"/run/lab/{base}", config, lab.sockets], check=True)

    yard.use_ssh_config(
        f"""
        User {getpass.getuser()}
        IdentityFile "{key}"
        UserKnownHostsFile "{far.write("known_hosts", f"hypervisor {host_public}")}"
        ProxyCommand {sys.executable} {dial.__file__} {lab.sockets}/control 127.0.0.1 22
        ProxyUseFdpass yes
        """,
    )
    uri = "qemu+ssh://hypervisor/system"
    site = f"provider: libvirt\nuri: {uri}\nsubnet: 10.9.0.0/28\nnat: no\n"
    site += "storage_pool: vms\nssh_key: ../../private/me\n"
    yard.write("inventories/sites/far.yaml", site)
    try:
        yield far
    finally:
        far.cut_power()
        lab.close()
        subprocess.run([*ROOT, "rm", "-rf", tmp_path / "far", lab.sockets], check=True)


@pytest.mark.long
def test_a_cluster_on_a_remote_hypervisor(yard, hypervisor, tmp_path):
    yard.declare('Pool("node", memory="512M")', site="far")
    assert "no administrator's key" in yard.batchyard("up", status=2).stderr
    _, public = yard.key("me")
    yard.write("keys/me.pub", yard.key("somebody else")[1])
    assert "no private key" in yard.batchyard("up", status=2).stderr
    yard.write("keys/me.pub", public)

    yard.deploy("-y")
    assert yard.json("status")["nodes"][0]["host"] == "hypervisor"
    assert "node-1 has booted" in yard.batchyard("console", "node-1").stdout
    # None of the lab's shortcuts.
    assert yard.on(
        "node-1", "systemctl is-active systemd-udevd; grep -c 'mitigations\\|mask' /proc/cmdline || :"
    ).split() == ["active", "0"]
    (host,) = yard.json("bench", "cpu", "--host")["hosts"]
    assert host["host"] == "hypervisor" and host["per_core"] > host["guests"] > 0

    yard.environment["BATCHYARD_HOME"] = str(tmp_path / "a colleague's")
    yard.environment["BATCHYARD_CACHE"] = str(tmp_path / "empty cache")
    assert yard.changes("up") == set()
    with yard.background("rebuild", "-y", "node-1") as first:
        first.awaits("booting")
        yard.environment["BATCHYARD_HOME"] = str(tmp_path / "a third's")
        assert "demo is locked by" in yard.batchyard("up").stderr
    assert not list((tmp_path / "empty cache").glob("images/*"))  # the site's copy was used
    yard.environment["RESTIC_PASSWORD"] = "secret"
    assert yard.json("backup", "backups")["files"]
    assert [event["event"] for event in yard.json("status", "--history")["events"]].count("made") == 2

    (yard.folder / "keys/me.pub").unlink()
    assert "The last one cannot be removed" in yard.deploy("-y", status=2).stderr
    yard.write("keys/me.pub", public)

    yard.batchyard("down", "-y", "--delete-data", "demo")
    assert hypervisor.virsh("list", "--all", "--name").stdout.strip() == ""
    assert hypervisor.virsh("net-list", "--all", "--name").stdout.strip() == ""
    assert all(file.name.startswith("batchyard-image.") for file in (hypervisor.folder / "pool").iterdir())
    yard.batchyard("image", "prune", "--all", "-y")
    assert list((hypervisor.folder / "pool").iterdir()) == []

    hypervisor.cut_power()
    assert eventually(lambda: yard.json("status", status=1)["nodes"][0]["machine"] == "unknown")
    assert "cannot reach libvirt" in yard.batchyard("down", "-y", status=1).stderr

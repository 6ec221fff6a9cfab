"""Hypervisors as from afar: those of a lab of its own, each with an sshd inside its namespaces. It needs root."""

import subprocess
import sys
from pathlib import Path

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
from yard import Yard, eventually

# The base image's sshd, so that the host needs none. The lab's /run and /etc/passwd are its own.
START_SSHD = """
mkdir -p /run/sshd /run/libraries
cp -n "$1"/usr/lib/*/libwrap.so.0 "$1"/usr/lib/*/libnsl.so.2 "$1"/usr/lib/*/libtirpc.so.3 /run/libraries || :
grep ^sshd: "$1/etc/passwd" >>/etc/passwd
ln -s "$3/libvirt-sock" /run/libvirt/libvirt-sock
LD_LIBRARY_PATH=/run/libraries "$1/usr/sbin/sshd" -f "$2"
"""


class Far(Yard):
    """hv1, hv2 and hv3, at 192.168.255.1 and so on, on their bridges `br0`."""

    def __init__(self, base, yard):
        super().__init__(base / "far")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BATCHYARD_HOME", str(self.home))
            self.lab = lab = Lab()
        machines = LabMachines("none", LabSite(provider="lab", hypervisors=3), Means(lab, Login(None)))
        machines.open(Progress())
        self.hosts = machines.hosts.all
        (host_key, host_public), (key, public) = self.key("host"), self.key("user")
        settings = [f'HostKey "{host_key}"', f'AuthorizedKeysFile "{self.write("authorized", public)}"']
        self._config = self.write("sshd_config", "\n".join([*settings, "StrictModes no", "PidFile none", "UsePAM yes"]))
        self._base = lab.unpack(files_of(Bakery(lab, Progress()).image(Order(SYSTEMS["debian-12"]), None)).layers)
        yard.use_ssh_config(
            f"""
            HostKeyAlias any
            IdentityFile "{key}"
            UserKnownHostsFile "{self.write("known_hosts", f"any {host_public}")}"
            ProxyCommand {sys.executable} {dial.__file__} {lab.sockets}/control %h 22
            ProxyUseFdpass yes
            """
        )
        for name in self.hosts:
            self.switch_on(name)

    @property
    def sockets(self):
        return self.lab.sockets

    def switch_on(self, name):
        (host := self.hosts[name]).power_on()
        host.connection.close()
        root, cgroup = Path("/sys/fs/cgroup"), f"batchyard-{self.sockets.name}/{host.daemon}/cgroup.procs"
        lists = [*root.glob(cgroup), *root.glob(f"*/{cgroup}")]
        # In its cgroup too, so that it ends with its host.
        joining = "".join(f"echo $$ >{file}; " for file in lists)
        inside = ["nsenter", "-t", str(min(map(int, lists[0].read_text().split()))), "-n", "-m", "-p", "-u"]
        start = ["sh", "-ec", START_SSHD, "-", f"/run/lab/{self._base}", self._config, self.sockets / name]
        subprocess.run(["sh", "-ec", f'{joining}exec "$@"', "-", *inside, *start], check=True)

    def switch_off(self, name):
        self.lab.run("kill", self.hosts[name].daemon)
        eventually(lambda: self.hosts[name].is_stopped)

    def domains(self, host):
        return {name for name in self.virsh("list", "--name", "--all", host=host).stdout.split() if "demo-" in name}

    def files(self, host):
        return sorted(file.name for file in (self.lab.folder / "hypervisors" / host / "libvirt/lib/images").glob("*"))

    def close(self):
        self.cut_power()
        self.lab.close()
        subprocess.run(["rm", "-rf", self.folder.parent, self.sockets], check=True)

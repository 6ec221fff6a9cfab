"""Gives moto's instances a life: each is a container whose own cloud-init reads the real user data."""

import base64
import gzip
import json
import subprocess
from functools import partial

import pytest
from gevent.server import StreamServer

from batchyard.archive import archive
from batchyard.images.bakery import Bakery, Order, files_of
from batchyard.model.sites.hypervisors import ContainerSite
from batchyard.model.system import SYSTEMS
from batchyard.model.view import CONTAINER_HOMES
from batchyard.progress import Progress
from batchyard.project.files import Project
from batchyard.project.lone import wanted_alone
from batchyard.providers.lab.client import CONTAINER_MASKS, Lab
from batchyard.ssh.link import splice
from clouds.ec2_server import DEBIAN, made_id
from yard import Yard, eventually

VENDOR = """
from batchyard import File, Link, Package, recipe

@recipe("vendor")
def vendor(node, settings):
    yield Package("cloud-init")
    wants = "/etc/systemd/system/cloud-init.target.wants"
    for unit in ("cloud-init-local.service", "cloud-init.service", "cloud-config.service", "cloud-final.service"):
        yield Link(f"{wants}/{unit}", f"/lib/systemd/system/{unit}", phase="install")
    pin = "datasource_list: [NoCloud]\\nnetwork: {config: disabled}\\n"
    yield File("/etc/cloud/cloud.cfg.d/99-test.cfg", pin, phase="install")
    yield File("/etc/ssh/sshd_config.d/first-boot.conf", "", phase="install")
"""


class Machines:
    def __init__(self, server, base):
        self._server, self._far = server, Yard(base / "cloud")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BATCHYARD_HOME", str(self._far.home))
            self._lab = lab = Lab()
        self._far.write("recipes/vendor.py", VENDOR)
        self._far.write("roles/vendor.yaml", "recipes: [vendor]")
        project, system = Project(self._far.folder / self._far.inventory), SYSTEMS["debian-12"]
        wanted = wanted_alone(project, ContainerSite(provider="containers"), "vendor", "any", system, {})
        image = files_of(Bakery(lab, Progress()).image(Order(system, None, wanted.install_phase(), "a cloud"), None))
        lab.start(Progress(), "containers")
        lab.run("bridge", "cloud", "10.50.1.1/24")
        self._layers = {DEBIAN["ami_id"]: lab.unpack(image.layers)}
        self._volumes, self._started, self._doors, self._homes = {}, set(), [], None
        self.user_data = []
        server.faults.append(self._follow)

    def _follow(self, action, fields, pass_on):
        if action == "DescribeInstances":
            while off := self._started.difference(name.rpartition("/")[2] for name in self._lab.running()):
                self._started -= off
                self._server.ec2.stop_instances(InstanceIds=list(off))
        if (step := getattr(self, f"_{action}", None)) is None:
            return None
        if (reply := pass_on()).status_code == 200:
            step(fields, reply)
        return reply

    def _place(self, instance):
        return f"containers/cloud/machines/{instance}"

    def _RunInstances(self, fields, reply):
        instance, address = made_id(reply, "instanceId"), made_id(reply, "privateIpAddress")
        self.user_data.append(text := gzip.decompress(packed := base64.b64decode(fields["UserData"])))
        network = f"#!/bin/sh\nip address replace {address}/24 dev host0\nip link set host0 up\n"
        seed = [
            ("var/lib/cloud/seed/nocloud/user-data", packed, 0o600),
            ("var/lib/cloud/seed/nocloud/meta-data", f"instance-id: {instance}".encode(), 0o600),
            ("usr/local/sbin/batchyard-boot", network.encode(), 0o755),  # in place of DHCP
        ]
        (folder := self._lab.folder / self._place(instance)).mkdir(parents=True)
        (folder / "seed.tar").write_bytes(b"".join(archive(seed)))
        (folder / "layers").write_text(self._layers[fields["ImageId"]] + "\n")
        self._volumes[instance] = {}
        self._boot(instance, json.loads(text.partition(b"\n")[2]))

    def _boot(self, instance, settings=None):
        """A container takes no disk while it runs, so it starts when it has all that its user data lists."""
        volumes = self._volumes[instance]
        for file in settings["write_files"] if settings else ():
            if file["path"] == "/etc/batchyard/volumes":
                volumes |= {row.split()[0]: None for row in file["content"].splitlines()}
        if all(volumes.values()):
            binds = [f"{folder}:/srv/{name}" for name, folder in volumes.items()]
            self._homes = f"{volumes['data']}/home" if "data" in volumes else self._homes
            binds += [f"{self._homes}:{CONTAINER_HOMES}"] if self._homes else []
            place = self._place(instance)
            self._lab.spawn(place, f"{place}/console.log", "container", place, "cloud", CONTAINER_MASKS, *binds)
            self._started.add(instance)

    def _AttachVolume(self, fields, _):
        tags = self._server.ec2.describe_volumes(VolumeIds=[fields["VolumeId"]])["Volumes"][0]["Tags"]
        name = next(tag["Value"] for tag in tags if tag["Key"] == "batchyard:volume")
        self._volumes[fields["InstanceId"]][name] = f"containers/cloud/volumes/{fields['VolumeId']}"
        self._boot(fields["InstanceId"])

    def _StartInstances(self, fields, _):
        self._boot(fields["InstanceId.1"])

    def _StopInstances(self, fields, _):
        self._started.discard(instance := fields["InstanceId.1"])
        self._lab.terminate(self._place(instance))
        eventually(lambda: self._place(instance) not in self._lab.running())

    def _TerminateInstances(self, fields, _):
        for instance in [value for key, value in fields.items() if key.startswith("InstanceId.")]:
            self._started.discard(instance)
            self._lab.run("remove", self._place(instance))

    def _CreateImage(self, fields, reply):
        image, place = made_id(reply, "imageId"), self._place(fields["InstanceId"])
        self._lab.run("export", place, self._far.folder / "layer.tar", image, ".")
        self._layers[image] = f"layers/{image}:{(self._lab.folder / place / 'layers').read_text().strip()}"

    def _AssociateAddress(self, fields, _):
        (found,) = self._server.ec2.describe_addresses(AllocationIds=[fields["AllocationId"]])["Addresses"]
        (port,) = self._server.ec2.describe_network_interfaces(NetworkInterfaceIds=[fields["NetworkInterfaceId"]])[
            "NetworkInterfaces"
        ]
        assert found["PublicIp"].startswith("127.")
        self._doors.append(
            door := StreamServer((found["PublicIp"], 22), partial(self._carry, port["PrivateIpAddress"]))
        )
        door.start()

    def _carry(self, address, client, _):
        try:
            with self._lab.connect(address, 22, 2) as server:
                splice(client, server)
        except OSError:
            client.close()

    def close(self):
        for door in self._doors:
            door.stop()
        self._far.cut_power()
        self._lab.close()
        subprocess.run(["rm", "-rf", self._far.folder.parent, self._lab.sockets], check=True)

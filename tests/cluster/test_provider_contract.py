"""What every provider must do, on real machines."""

import uuid

import pytest

from batchyard.images.bakery import Bakery, Order, files_of
from batchyard.model.errors import InputError
from batchyard.model.schema import GIB
from batchyard.model.site import Site
from batchyard.model.system import SYSTEMS
from batchyard.progress import Progress
from batchyard.providers.boot import await_ssh
from batchyard.providers.choose import provider_for
from batchyard.providers.lab.client import Lab
from batchyard.providers.protocol import Observation, Shape
from batchyard.providers.stored import Record
from batchyard.ssh.keys import KeyPair
from batchyard.ssh.link import Link
from yard import REPOSITORY, eventually

ADMIN = KeyPair.generate()


class Bench:
    def __init__(self, kind, yard):
        self.kind, self.yard, self.lab = kind, yard, Lab()
        self.provider = self.another("demo")
        subnet = self.provider.free_subnet([])
        self.record = Record(cluster="demo", cluster_id=str(uuid.uuid4()), head="node-1", subnet=subnet)
        self.shape = Shape("node-1", str(subnet[2]), cpus=1, memory=GIB // 2, disk=10 * GIB, volumes={"data": GIB})

    def another(self, cluster):
        return provider_for(Site(provider=self.kind), cluster, self.lab)

    def create(self):
        order = Order(SYSTEMS["debian-12"], label="the base")
        image = files_of(
            Bakery(self.lab, Progress()).image(order, self.shape.disk if self.provider.needs_disk else None)
        )
        self.provider.check([self.shape], [])
        self.provider.open(Progress())
        self.provider.claim(self.provider.observe().record or self.record, [self.shape])
        return self.provider.create(self.shape, image, [ADMIN.public])

    def log_in(self, machine):
        link = Link("node-1", machine.tags.address, machine.tags.host_key, self.provider.gateway, ADMIN.signer)
        await_ssh(link, self.provider, "node-1", 180)
        link.script(f"({(REPOSITORY / 'templates/volumes/mount.sh.j2').read_text()})", "mount its volumes")
        return link


@pytest.fixture(params=["containers", "lab"])
def bench(request, yard):
    made = Bench(request.param, yard)
    yield made
    made.provider.close()
    made.lab.close()


def test_looking_creates_nothing(bench, yard):
    assert bench.provider.observe() == Observation()
    bench.provider.check([bench.shape], [])
    assert not yard.home.exists()


def test_a_machines_whole_life(bench):
    provider, first = bench.provider, bench.create()
    seen = bench.another("demo").observe()
    assert seen.machines == {"node-1": first} and seen.record.cluster_id == bench.record.cluster_id
    assert bench.another("other").observe() == Observation(other_subnets={"demo": bench.record.subnet})

    link = bench.log_in(first)
    mac = "02:ff:" + bench.record.subnet[2].packed.hex(":")
    assert link.script("hostname; cat /sys/class/net/[eh]*0/address", "").split() == ["node-1", mac]
    assert "node-1 has booted" in provider.console("node-1")
    link.script(
        "echo kept >/srv/data/file; echo lost >/root/file; sync; systemctl --no-block start poweroff.target", ""
    )
    eventually(lambda: provider.state("node-1") == "stopped")
    assert provider.observe().machines["node-1"].state == "stopped"
    provider.start("node-1")
    assert bench.log_in(first).script("cat /root/file", "") == "lost\n"

    for _ in range(2):
        provider.destroy(["node-1"])
    assert provider.state("node-1") == "absent"
    provider.release(delete_data=False)
    assert provider.observe().record.disks == ()

    second = bench.create()
    assert second.tags.host_key != first.tags.host_key
    assert bench.log_in(second).script("cat /srv/data/file; ls /root", "") == "kept\n"
    provider.destroy(["node-1"])
    provider.release(delete_data=True)
    assert provider.observe() == Observation()


@pytest.mark.parametrize("what", ["machine", "disk", "volume"])
def test_a_foreign_name_is_refused_and_left_untouched(bench, yard, what):
    provider = bench.provider
    provider.open(Progress())
    provider.claim(bench.record, [])
    if (bench.kind, what) == ("lab", "machine"):
        name = "demo-node-1"
        definition = f"<domain type='qemu'><name>{name}</name><memory>1024</memory><os><type>hvm</type></os></domain>"
        yard.declare('Pool("node")', site="lab")
        yard.virsh("define", yard.write("foreign.xml", definition))
        file = bench.lab.folder / f"libvirt/etc/qemu/{name}.xml"
    elif bench.kind == "lab":
        name = "demo-node-1.root.qcow2" if what == "disk" else "demo-node-1.volume.data.qcow2"
        (file := bench.lab.folder / "storage" / name).write_text("theirs")
    else:
        name = "node-1.data" if what == "volume" else "node-1"
        file = bench.lab.folder / "containers/demo" / ("volumes" if what == "volume" else "machines") / name / "file"
        file.parent.mkdir()
        file.write_text("theirs")
    before = file.stat()

    with pytest.raises(InputError, match=f'"{name}" .* left untouched'):
        provider.check([bench.shape], [])
    provider.destroy(["node-1"])
    provider.release(delete_data=True)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)

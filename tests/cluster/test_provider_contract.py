"""What every provider must do, on real machines."""

import pytest

from batchyard.images.bakery import Bakery, Order, files_of
from batchyard.lifecycle.scratch import placed
from batchyard.model.errors import InputError
from batchyard.model.schema import GIB
from batchyard.model.sites import schema_of
from batchyard.model.system import SYSTEMS
from batchyard.progress import Progress
from batchyard.providers.lab.client import Lab
from batchyard.testing.contract import Bench, ProviderContract

SITES = {
    "containers": {"provider": "containers"},
    "lab": {"provider": "lab"},
    "three": {"provider": "lab", "hypervisors": 3},
}


@pytest.fixture(params=["containers", "lab", pytest.param("three", marks=pytest.mark.long)])
def bench(request, yard):
    keys, lab = SITES[request.param], Lab()
    size = None if request.param == "containers" else 10 * GIB
    image = files_of(Bakery(lab, Progress()).image(Order(SYSTEMS["debian-12"], label="the base"), size))
    made = Bench(schema_of(keys["provider"])(**keys), image, lab=lab)
    made.kind = request.param
    yield made
    made.close()


class TestContract(ProviderContract):
    pass


@pytest.mark.parametrize("bench", ["containers", "lab"], indirect=True)
@pytest.mark.parametrize("what", ["machine", "disk", "volume"])
def test_a_foreign_name_is_refused_and_left_untouched(bench, yard, what):
    provider, lab = bench.provider, bench.means.lab
    record, shape = placed(provider, bench.shape)
    provider.open(Progress())
    provider.claim(record, [])
    if (bench.kind, what) == ("lab", "machine"):
        name = "contract-node-1"
        definition = f"<domain type='qemu'><name>{name}</name><memory>1024</memory><os><type>hvm</type></os></domain>"
        yard.declare('Pool("node")', site="lab")
        yard.virsh("define", yard.write("foreign.xml", definition))
        file = lab.folder / f"libvirt/etc/qemu/{name}.xml"
    elif bench.kind == "lab":
        name = "contract-node-1.root.qcow2" if what == "disk" else "contract-node-1.volume.data.qcow2"
        (file := lab.folder / "storage" / name).write_text("theirs")
    else:
        name = "node-1.data" if what == "volume" else "node-1"
        file = lab.folder / "containers/contract" / ("volumes" if what == "volume" else "machines") / name / "file"
        file.parent.mkdir()
        file.write_text("theirs")
    before = file.stat()

    with pytest.raises(InputError, match=f'"{name}" .* left untouched'):
        provider.check([shape], [])
    provider.destroy(["node-1"])
    provider.release(delete_data=True)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)

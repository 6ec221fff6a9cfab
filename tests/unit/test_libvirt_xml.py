"""libvirt's own parser, through its test driver, accepts our XML and gives our values back."""

import io
import uuid
from ipaddress import IPv4Network

import libvirt
import pycdlib
import pytest
import yaml

from batchyard.model.schema import GIB
from batchyard.providers.libvirt import xml
from batchyard.providers.protocol import Image, Shape
from batchyard.providers.seed import Seed
from batchyard.providers.stored import Record, Tags

RECORD = Record(cluster="c", cluster_id=str(uuid.uuid4()), head="h-1", subnet=IPv4Network("10.0.0.0/24"))
SEED = Seed(RECORD, Shape("h-1", "10.0.0.2", 2, GIB, GIB, {"data": GIB}), ['ssh-ed25519 AAAA é: #"x'], "10.0.0.1")
ODD = "/a b/<&'\">"


@pytest.fixture
def connection():
    with libvirt.open("test:///default") as opened:
        yield opened


@pytest.mark.parametrize("kvm", [True, False])
@pytest.mark.parametrize("boot", [(ODD, ODD), ()])
def test_a_domain_is_valid_and_keeps_its_tags(connection, kvm, boot):
    tags = SEED.tags(Image(ODD))
    text = xml.domain(
        "c-h-1", tags, xml.Files(ODD, ODD + "s", ODD, {"data": ODD + "d"}, *boot), ("network", "net"), xml.Hardware(kvm)
    )
    kind = 'type="kvm"' if kvm else 'type="qemu"'
    # The test driver has its own type, and offers only 32-bit guests.
    testable = text.replace(kind, 'type="test"').replace('arch="x86_64" machine="pc"', 'arch="i686"')
    domain = connection.defineXMLFlags(testable, libvirt.VIR_DOMAIN_DEFINE_VALIDATE)
    definition = xml.parse_domain(domain.XMLDesc())
    domain.undefine()
    assert (Tags.read(definition.tags, ""), definition.memory) == (tags, GIB)
    assert ("ds=nocloud" in text) == (not boot)
    assert "PRIVATE" not in text


@pytest.mark.parametrize("routed", [True, False])
def test_a_network_has_nat_only_when_routed(connection, routed):
    network = connection.networkDefineXML(xml.network("n", RECORD.cluster_id, RECORD.subnet, "nat" if routed else None))
    text = network.XMLDesc()
    network.undefine()
    assert ("<forward mode='nat'" in text) == routed
    assert "address='10.0.0.1' prefix='24'" in text and "dhcp" not in text


def test_the_nocloud_seed_is_what_cloud_init_reads():
    iso, data = pycdlib.PyCdlib(), io.BytesIO()
    iso.open_fp(io.BytesIO(SEED.nocloud()))
    iso.get_file_from_iso_fp(data, rr_path="/user-data")
    assert iso.pvd.volume_identifier.strip() == b"cidata"
    assert data.getvalue().startswith(b"#cloud-config\n")
    config = yaml.safe_load(data.getvalue())
    assert config["ssh_authorized_keys"] == list(SEED.admin_keys)
    assert config["ssh_keys"]["ed25519_private"] == SEED.host_key.private


@pytest.mark.parametrize(("model", "can"), [("Opteron_G3", True), ("Nehalem", False)])
def test_kvm_is_used_only_on_a_cpu_that_can_virtualise(connection, model, can):
    host = f"<host><cpu><arch>x86_64</arch><model>{model}</model></cpu></host>"
    assert xml.kvm_host_cpu(f"<capabilities>{host}</capabilities>") is None
    guest = "<guest><arch name='x86_64'><domain type='kvm'/></arch></guest>"
    cpu = xml.kvm_host_cpu(f"<capabilities>{host}{guest}</capabilities>")
    assert xml.can_virtualise(connection.baselineCPU([cpu], libvirt.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES)) == can

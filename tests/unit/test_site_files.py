"""Site files that cannot work, `site init`, and a third party's provider."""

import os
from ipaddress import IPv4Network

import pytest

from batchyard import InputError
from batchyard.project.files import Project
from batchyard.providers.static.domains import Domains, named

LIBVIRT = "provider: libvirt\nsubnet: 10.0.0.0/24\n"
TWO = f"{LIBVIRT}hypervisors: [qemu+ssh://a/system, qemu+ssh://b/system]\n"
LENT = "provider: lab\nhypervisors: 3\npolicies: "
THIRD = """
from batchyard.providers.containers import Containers
from batchyard.providers.protocol import Entry
from batchyard.model.sites.hypervisors import ContainerSite

class Site(ContainerSite):
    driver = "third:Provider"
    colour: str

class Provider(Containers):
    @classmethod
    def discover(cls, given):
        return [Entry("colour", "green", "Of the racks")]
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("provider: lab\nsubnet: 10.0.0.0", "give the length of its prefix"),
        ("provider: lab\nsubnet: 10.0.0.5/24", "write 10.0.0.0/24"),
        ("provider: lab\naddresses: 10.0.0.50-99", "is not a range"),
        (TWO, 'name the "bridge"'),
        (f"{TWO}bridge: br0", 'say which "addresses" are yours'),
        (f"{TWO}bridge: br0\naddresses: 10.0.0.9-10.0.0.5", "ends before it begins"),
        (f"{TWO}bridge: br0\naddresses: 10.0.0.9-10.0.1.5", "not all in the subnet"),
        (f"{TWO}bridge: br0\naddresses: 10.0.0.1-10.0.0.5\nrouter: 10.0.0.1", "include the router's"),
        (f"{LIBVIRT}hypervisors: [qemu+ssh://a/system, qemu+tls://a/system]", 'two hypervisors have the name "a"'),
        (f"{LIBVIRT}uri: hv1.example.org", "a libvirt URI such as"),
        (f"{LIBVIRT}uri: qemu:///system\ngateway: -oProxyCommand=x", "an SSH destination"),
        ("provider: static\nsubnet: 10.0.0.0/24\nmachines: {a-1: 10.0.0.2, a-2: 10.0.0.2}", "10.0.0.2 stands twice"),
        ("provider: ec2\nregion: eu-west-1\nnetwork: subnet-1", 'under "ssh_from"'),
        ("provider: ec2\nregion: eu-west-1\nnetwork: subnet-1\nssh_from: 192.0.2.1\npassword: x", 'key "password"'),
        (f"{LENT}[{{within: 1m}}]", "a policy needs a limit"),
        (f"{LENT}[{{hosts: hv[12], cpu: 80%, within: 1m}}]", "in quotes"),
        (f"{LENT}[{{cpu: 80, within: 1m}}]", "needs a unit"),
        (f"{LENT}[{{cpu: 120%, within: 1m}}]", 'from "0%" to "100%"'),
        (f"{LENT}[{{network: 50M, within: 1m}}]", "is not a rate"),
        (f"{LENT}[{{cpu: 80%, within: 1s}}]", 'raise "within"'),
        (f"{LENT}[{{cpu: 80%, within: 1m, hosts: hv7}}]", 'unknown hypervisor "hv7"'),
        (f"{LENT}[{{cpu: 80%, within: 1m}}, {{cpu: 90%, within: 5m, hosts: hv2}}]", "contradicts the policy at"),
        (f"{LIBVIRT}uri: qemu+tls://a/system\npolicies: [{{cpu: 80%, within: 1m}}]", "needs qemu"),
        ("provider: openstak", 'did you mean "openstack"'),
    ],
)
def test_a_site_that_cannot_work_is_refused_with_its_file(yard, text, message):
    yard.write("inventories/sites/s.yaml", text)
    with pytest.raises(InputError, match=f"(?s)s.yaml:.*{message}"):
        Project(yard.folder / yard.inventory).site("s")


def test_a_wrong_uri_is_named_and_nothing_is_written(yard):
    yard.declare('Pool("a")')
    uri = "qemu+unix:///system?socket=/nonexistent"
    (error,) = yard.batchyard("site", "init", "libvirt", "s", uri, status=1).stderr.splitlines()
    assert f"cannot reach libvirt at {uri}" in error
    assert not (yard.folder / "inventories/sites").exists()


def test_site_init_reads_a_hypervisor_and_overwrites_nothing(yard):
    yard.declare('Pool("a")')
    yard.batchyard("site", "init", "libvirt", "s", "test:///default")
    site = Project(yard.folder / yard.inventory).site("s")
    assert (site.storage_pool, str(site.subnet)) == ("default-pool", "10.20.0.0/22")
    assert "exists already" in yard.batchyard("site", "init", "lab", "s", status=2).stderr


def test_a_third_partys_provider_registers_by_an_entry_point(yard):
    yard.write("packages/third.py", THIRD)
    yard.write("packages/third-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: third\nVersion: 1\n")
    yard.write("packages/third-1.dist-info/entry_points.txt", "[batchyard.providers]\nthird = third:Site\n")
    yard.environment["PYTHONPATH"] = os.fspath(yard.folder / "packages")
    yard.declare('Pool("a")', site="s")
    assert "# Of the racks\n  colour: green" in yard.batchyard("site", "init", "third", "s").stdout
    assert ("a-1", "create", "machine") in yard.changes()


def test_domains_are_found_by_their_leases_and_keep_their_nodes():
    found = Domains("test:///default", 10).matching({"w": "te*", "other": "x*"}, IPv4Network("192.168.0.0/16"))
    assert len(found["w"]) == 1 and not found["other"]
    assert named({"w": ["a", "b", "c"]}, {"w-2": "a"}) == {"w-1": "b", "w-2": "a", "w-3": "c"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lab", "s", "hypervisors=three"], "hypervisors: should be a valid integer"),
        (["libvirt", "s", "ssh://host/system"], "a libvirt URI such as qemu+ssh://"),
        (["ec2", "s", "region=eu-central-1a"], "is not a region"),
        (["openstack", "s"], "credentials are not whole"),
    ],
)
def test_site_init_writes_no_wrong_value(yard, words, message):
    yard.declare('Pool("a")')
    yard.environment["OS_AUTH_URL"] = "http://127.0.0.1:1/v3"
    assert message in yard.batchyard("site", "init", *words, status=2).stderr
    assert not (yard.folder / "inventories/sites").exists()


def test_a_site_that_was_not_asked_says_so(yard):
    yard.declare('Pool("a")')
    yard.environment |= {"ONE_XMLRPC": "http://127.0.0.1:1/RPC2", "ONE_AUTH": "nowhere"}
    assert "# The site was not asked: cannot read" in yard.batchyard("site", "init", "opennebula", "s").stdout

"""Three real libvirtd, each in namespaces of its own: by qemu+ssh, and as the lab offers them."""

import os
import signal
from contextlib import closing

import pytest

from batchsite import Site
from hypervisors import Far
from yard import Yard, eventually

pytestmark = pytest.mark.long
HOSTS = ("hv1", "hv2", "hv3")
BOOT = "cat /proc/sys/kernel/random/boot_id"
SITE = """
provider: libvirt
hypervisors:
  - {name: hv1, uri: "qemu+ssh://192.168.255.1/system"}
  - {name: hv2, uri: "qemu+ssh://192.168.255.2/system"}
  - {name: hv3, uri: "qemu+ssh://192.168.255.3/system"}
image_repository: images
bridge: br0
subnet: 192.168.255.0/24
addresses: 192.168.255.50-192.168.255.59
gateway: 192.168.255.1
ssh_key: ../../private/me
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if os.geteuid():
        pytest.skip("these hypervisors run QEMU as their owner, who cannot read root's disks")
    with Yard(base := tmp_path_factory.mktemp("three")) as yard, pytest.MonkeyPatch.context() as patch:
        site = Site(yard, "slurm", "three")
        site.far = Far(base, yard)
        try:
            for name, value in yard.environment.items():
                patch.setenv(name, value)
            site.declare(head='memory="512M"', worker='memory="512M", apart=True')
            yard.write("inventories/sites/three.yaml", SITE)
            yard.write("keys/me.pub", yard.key("me")[1])
            (repository := site.far.lab.folder / "repository").mkdir()
            for host in HOSTS[:2]:
                site.far.virsh("pool-define-as", "images", "dir", "--target", repository, host=host)
            site.said = yard.batchyard("up").all
            site.connect()
            yield site
            site.live.close()
            yard.batchyard("down", "-y", "--delete-data", "demo")
            for host in HOSTS:
                assert site.far.virsh("list", "--all", "--name", host=host).stdout.strip() == ""
                assert all(name.startswith("batchyard-image.") for name in site.far.files(host))
        finally:
            site.far.close()


def test_nodes_are_spread_and_each_host_has_only_its_image(site):
    hosts = site.yard.nodes("host")
    assert "a job ran on worker-1, worker-2" in site.said
    assert site.said.count("The image repository failed") == site.said.count("so hv3 gets a copy from here") > 0
    assert len(list((site.far.lab.folder / "repository").glob("*M.qcow2"))) == 1  # for both workers
    assert sorted(hosts.values()) == list(HOSTS)
    for node, host in hosts.items():
        assert site.far.domains(host) == {f"demo-{node}"}
        assert len([name for name in site.far.files(host) if name.endswith("M.qcow2")]) == 1
    assert site.on("head-1", "cat /sys/class/net/eth0/address") == "02:ff:c0:a8:ff:32"
    assert "must stay apart" in site.yard.batchyard("migrate", "worker-1", hosts["worker-2"], status=2).stderr
    assert "known: hv1, hv2, hv3" in site.yard.batchyard("migrate", "worker-1", "hv4", status=2).stderr


def test_a_hosts_load_is_read_over_ssh(site):
    fleet, host = site.live.sites.home, site.yard.nodes("host")["worker-1"]
    with closing(fleet.load_reader(host)) as reader:
        before = reader.read()
        guests = fleet.hosts[host].guests(site.live.record.cluster_id)
        site.on("worker-1", "true")
        after = reader.read()
    assert after.cores == os.cpu_count() and after.counters.cpu > before.counters.cpu
    assert list(guests) == ["worker-1"] and 100 << 20 < guests["worker-1"].counters.memory < after.counters.memory


def test_hosts_of_two_generations_share_the_older_model(site):
    host = site.far.hosts["hv1"]
    if "type='kvm'" not in site.far.virsh("capabilities", host="hv1").stdout:
        pytest.skip("libvirt compares CPU models only where it offers KVM")
    models = [f"<cpu mode='custom' match='exact'><model>{name}</model></cpu>" for name in ("Haswell", "Nehalem")]
    assert "avx" not in (common := host.common_cpu(models)) and "<model" in common and "Haswell" not in common


def test_a_job_runs_on_while_its_worker_and_its_head_move(site):
    yard, far, hosts = site.yard, site.far, site.yard.nodes("host")
    site.run("worker-1", "moved")
    booted = {node: site.on(node, BOOT) for node in hosts}
    yard.batchyard("migrate", "worker-1", hosts["head-1"])
    assert not [name for name in far.files(hosts["worker-1"]) if name.startswith("demo-")]
    site.declare(head='memory="512M", apart="worker"', worker='memory="512M", apart=True')
    assert "head-1, worker-1 are to stay apart" in yard.batchyard("plan").all
    site.declare(head='memory="512M"', worker='memory="512M", apart=True')
    yard.batchyard("evacuate", hosts["head-1"])
    assert f"{hosts['head-1']} is evacuated" in yard.batchyard("status").stderr
    assert far.domains(hosts["head-1"]) == set()
    assert yard.nodes("host")["worker-1"] == hosts["worker-1"]
    site.finish("moved")
    yard.batchyard("evacuate", "--undo", hosts["head-1"])

    with yard.background("migrate", "head-1", hosts["head-1"], status=None) as moving:
        eventually(lambda: far.domains(hosts["head-1"]))
        moving.process.kill()
    yard.batchyard("up")
    yard.batchyard("migrate", "head-1", hosts["head-1"])
    assert {host: far.domains(host) for host in HOSTS} == {host: {f"demo-{node}"} for node, host in hosts.items()}
    assert booted == {node: site.on(node, BOOT) for node in hosts}
    assert site.notes("moved") == ["start a b", "end"] and yard.changes() == set()


def test_a_dead_hypervisor_blocks_nothing_else_and_its_fenced_copies_go(site):
    yard, far = site.yard, site.far
    node, host = next(pair for pair in yard.nodes("host").items() if pair[0] != "head-1" and pair[1] != "hv1")
    site.run(node, "fenced")
    assert "answers, so it is not off" in yard.batchyard("rebuild", "-y", "--fenced", host, status=2).stderr
    far.switch_off(host)
    states = {each["name"]: each["machine"] for each in yard.json("status", status=1)["nodes"]}
    assert states == {"head-1": "running", "worker-1": "running", "worker-2": "running", node: "unknown"}
    assert "left alone" in yard.batchyard("rebuild", "-y", node, status=1).stderr
    assert "nothing was destroyed" in yard.batchyard("down", "-y", "--now", status=1).stderr
    site.declare(head='memory="512M"', worker='memory="512M", apart=True', time={"servers": ["192.168.255.1"]})
    outcome = yard.json("up", status=1)
    assert "head-1" in {change["node"] for change in outcome["changes"]}

    yard.batchyard("rebuild", "-y", "--fenced", host)
    site.live.close()
    site.connect()
    eventually(lambda: len(site.notes("fenced")) == 2, 200)
    site.finish("fenced")
    far.switch_on(host)
    assert far.domains(host) == {f"demo-{node}"} and far.virsh("list", "--name", host=host).stdout.strip() == ""
    yard.batchyard("up")
    assert far.domains(host) == set() and not [name for name in far.files(host) if name.startswith("demo-")]


def test_the_labs_hypervisors_migrate_over_shared_storage(yard):
    yard.declare('Pool("node", memory="256M")', site="three")
    yard.batchyard("site", "init", "lab", "three", "shared_storage=true")
    yard.batchyard("up")
    booted, before = yard.on("node-1", BOOT), sorted((yard.home / "lab/hypervisors/storage").iterdir())
    yard.batchyard("evacuate", yard.nodes("host")["node-1"])
    yard.batchyard("migrate", "node-1", "hv3")
    assert (yard.nodes("host"), yard.on("node-1", BOOT)) == ({"node-1": "hv3"}, booted)
    assert sorted((yard.home / "lab/hypervisors/storage").iterdir()) == before
    checks = {check["name"]: check["detail"] for check in yard.json("site", "check", "three")["checks"]}
    assert checks["the way to the head"].endswith("answers")
    assert yard.changes() == set() and sorted((yard.home / "lab/hypervisors/storage").iterdir()) == before


def test_an_interrupted_site_check_leaves_nothing(yard):
    yard.declare('Pool("none")')
    yard.write("inventories/sites/three.yaml", "provider: lab\nhypervisors: 3\n")
    with yard.background("site", "check", "three", status=130) as checking:
        eventually(lambda: list(yard.home.glob("lab/hypervisors/*/storage/site-check-*")), 200)
        checking.process.send_signal(signal.SIGINT)
    assert not list(yard.home.glob("lab/hypervisors/*/libvirt/etc/qemu/*.xml"))
    assert not list(yard.home.glob("lab/hypervisors/*/storage/*"))

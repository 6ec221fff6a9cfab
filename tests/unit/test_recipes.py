"""What the shipped recipes yield, with no node."""

import pytest

from batchyard import File, Package, Service
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.images import order_of
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.wanted import Need
from batchyard.project.files import read_inventory
from yard import HEAD, WORKERS


@pytest.fixture
def live(yard):
    def make(*pools, site="lab", **attributes):
        yard.declare(*pools, site=site, **attributes)
        return LiveCluster(read_inventory(yard.inventory))

    return make


def files(cluster, node):
    return {file.name: file.data.decode() for file in cluster.wanted(node).of(File) if "authorized" not in file.name}


@pytest.mark.parametrize(
    ("site", "node", "services"),
    [
        ("lab", "head-1", "dnsmasq chrony nfs-server home.mount munge slurmctld ganglia-monitor gmetad apache2"),
        ("lab", "worker-1", "chrony home.mount munge slurmd ganglia-monitor"),
        ("containers", "head-1", "dnsmasq home.mount munge slurmctld ganglia-monitor gmetad apache2"),
        ("containers", "worker-1", "home.mount munge slurmd ganglia-monitor"),
    ],
)
def test_services_in_order(live, site, node, services):
    found = [service.name for service in live(site=site).wanted(node).of(Service)]
    assert found == ["batchyard-volumes", "ssh", *services.split()]


@pytest.mark.parametrize(
    ("attributes", "node", "path", "text"),
    [
        ({}, "worker-2", "/etc/hosts", "10.64.0.4 worker-2\n10.64.0.2 head-1\n"),
        ({}, "worker-1", "/etc/systemd/system/home.mount", "What=10.64.0.2:/\n"),
        ({}, "worker-1", "/etc/ganglia/gmond.conf", "deaf = yes"),
        ({}, "head-1", "/etc/exports.d/batchyard.exports", "/srv/data/home 10.64.0.3(rw,sync,root_squash,"),
        ({"time": {"servers": ["ntp.example.org"]}}, "head-1", "/etc/chrony/chrony.conf", "server ntp.example.org"),
        ({"time": {"servers": ["ntp.example.org"]}}, "worker-1", "/etc/chrony/chrony.conf", "server 10.64.0.2"),
        ({"names": {"forwarders": ["192.0.2.53"]}}, "head-1", "/etc/batchyard/dnsmasq.conf", "server=192.0.2.53"),
        ({"slurm": {"queues": {"physics": {}}}}, "head-1", "/etc/slurm/slurm.conf", "PartitionName=physics "),
    ],
)
def test_settings_reach_their_files(live, attributes, node, path, text):
    assert text in files(live(**attributes), node)[path]


def test_ganglia_never_multicasts(live):
    assert not any("mcast" in text for text in files(live(), "head-1").values())


def test_agents_take_the_port_from_the_collector(live):
    cluster = live(HEAD.replace("])", '], attributes={"ganglia": {"port": 9000}})'), WORKERS)
    assert "host = 10.64.0.2\n  port = 9000" in files(cluster, "worker-1")["/etc/ganglia/gmond.conf"]


def test_a_new_worker_changes_only_the_heads_lists_of_members(live):
    small, large = live(), live(HEAD, WORKERS.replace("count=2", "count=300"))
    assert files(small, "worker-1") == files(large, "worker-1")
    differing = {path for path, text in files(large, "head-1").items() if files(small, "head-1")[path] != text}
    assert differing == {
        "/etc/batchyard/firewall.nft",
        "/etc/batchyard/members",
        "/etc/ganglia/members",
        "/etc/exports.d/batchyard.exports",
    }
    assert {large.wanted("head-1").resources[f"file {path}"].phase for path in differing} == {"join"}


def test_workers_wait_only_for_what_they_use(live):
    needs = set().union(*live().wanted("worker-1").needs.values())
    assert needs == {Need("head-1", name) for name in ("names.server", "home", "slurm.server", "ganglia.collector")}


def test_an_image_depends_on_the_install_phase_alone(live):
    plain, other = live(), live(site="containers", users={"bob": {}}, slurm={"queues": {"x": {}}})
    assert order_of(plain, "worker-1").keys == order_of(other, "worker-2").keys
    assert order_of(plain, "head-1").keys == order_of(other, "head-1").keys
    fewer = order_of(live(HEAD, 'Pool("worker", roles=["slurm_worker"])'), "worker-1")
    assert "ganglia-monitor" not in [package.name for package in fewer.install.of(Package)]
    assert [a == b for a, b in zip(fewer.keys, order_of(plain, "worker-1").keys, strict=True)] == [True, False]


def test_a_recipe_that_reads_no_name_runs_once_for_its_pool(live):
    cluster = live()
    one, two = (cluster.wanted(node).resources for node in ("worker-1", "worker-2"))
    assert one["file /etc/batchyard/slurmd"] is two["file /etc/batchyard/slurmd"]
    assert one["file /etc/hostname"].data != two["file /etc/hostname"].data


def test_a_named_shell_is_installed(live):
    assert "package tcsh" in live(users={"bob": {"shell": "/bin/tcsh"}}).wanted("worker-1").resources


def test_a_misspelt_override_is_pointed_out(live, yard):
    for name in ("names/resolve.conf.j2", "names/hosts.j2", "mine/other.j2"):
        yard.write(f"templates/{name}", "x")
    assert decide(live()).notes == [
        'templates/names/resolve.conf.j2 is not used (did you mean "names/resolv.conf.j2"?)'
    ]

"""What a site's rules become, and which are refused, with no node."""

import hashlib
import json
import re
import shutil
import uuid
from ipaddress import IPv4Network

import libvirt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard import Command, File, InputError, certificates
from batchyard.batch.protocol import Demand
from batchyard.lifecycle.decide import decide
from batchyard.model.naming import HostNames, stencil
from batchyard.model.schema import GIB
from batchyard.model.sites.hypervisors import LibvirtSite
from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.census import Domain
from batchyard.providers.libvirt.hypervisor import Hypervisor
from batchyard.providers.libvirt.room import free_gpus
from batchyard.providers.placement import Room, place
from batchyard.providers.protocol import Image, NoRoomError, Shape
from batchyard.providers.seed import Seed
from batchyard.providers.stored import Record
from batchyard.recipes.watch import Settings
from batchyard.watch.demand import workers_for
from batchyard.watch.world import PoolFacts
from yard import REPOSITORY

HEAD, WORKER = 'Pool("head", roles=["slurm_server"])', 'Pool("worker", roles=["slurm_worker"])'
LDAP = {"servers": "ldaps://ldap.example.org", "base": "dc=x", "allowed_groups": "physics"}
HOME = {"source": "files:/home"}
JOIN = {"join": {"address": "192.0.2.1", "key": {"file": "key"}, "queues": ["trial"]}}
JOINING = {"slurm": JOIN, "home": HOME, "users": {"al": {"uid": 2000}}, "verify": {"account": "al"}}
SUM = "0" * 64
VENDOR = "provider: lab\nimage: v\nimages: {{v: {{path: x, sha256: '" + SUM + "', os: {}}}}}"


@pytest.fixture
def render(yard):
    yard.write("key", "k" * 32)

    def make(*pools, site="provider: lab", **attributes):
        yard.write("inventories/sites/s.yaml", site)
        yard.declare(*pools or (HEAD, WORKER), site="s", **attributes)
        return yard.rendered()

    return make


def text(live, path, node="worker-1"):
    return live.wanted(node).resources[f"file {path}"].data.decode()


def commands(live, node="worker-1"):
    return "\n".join(command.run for command in live.wanted(node).of(Command))


@pytest.mark.parametrize(
    ("message", "attributes"),
    [
        ("everybody in the directory could log in", {"sssd": {**LDAP, "allowed_groups": []}}),
        ('the key "servers" is missing', {"sssd": {"base": "dc=x"}}),
        ("batchyard sets ldap_tls_reqcert itself", {"sssd": {**LDAP, "config": {"ldap_tls_reqcert": "never"}}}),
        ("go together", {"sssd": {**LDAP, "bind_dn": "cn=a"}}),
        ("is not a group's name", {"sssd": {**LDAP, "allowed_groups": ["a)(cn=*"]}}),
        ("uid.*at the site: bob", {"home": HOME, "users": {"al": {"uid": 2000}, "bob": {}}}),
        ("files in /data have the site's uids", {"nfs": {"mounts": {"/data": "f:/d"}}, "users": {"bob": {}}}),
        ("as verify.account", {"home": HOME}),
        ('verify.account: unknown user "bob"', {"verify": {"account": "bob"}}),
        ("for the homes, set home.source", {"nfs": {"mounts": {"/home": "f:/d"}}}),
        ("/srv/data and /srv would lie in one another", {"nfs": {"mounts": {"/srv/data": "f:/d"}}}),
        ("/a and /a/b would lie in one another", {"nfs": {"mounts": {"/a": "f:/d", "/a/b": "f:/e"}}}),
        ('add the option "nolock"', {"home": {**HOME, "options": ["vers=3"]}}),
        ('unknown group "atlas"', {"users": {"al": {"groups": ["atlas"]}}}),
        ('"disk" belongs to the system', {"users": {"al": {"groups": ["disk"]}}}),
        ("al and bob both have gid 3000", {"users": {"al": {"gid": 3000}, "bob": {"gid": 3000}}}),
        ("pools head and worker would share host names", {"names": {"pattern": "node{number}"}}),
        ("is not a pattern", {"names": {"pattern": "{number}-{pool}"}}),
        ("longer than 63", {"names": {"pattern": "x" * 60 + "{pool}{number}"}}),
        ("neither a port nor a range", {"firewall": {"open": {"70000/tcp": []}}}),
        ("write 10.0.0.0/8", {"firewall": {"trusted": "10.0.0.1/8"}}),
        ("no security updates", {"sources": {"mirrors": {"debian": "http://m/debian"}}}),
        ("is no certificate", {"network": {"authorities": ["key"]}}),
        ('unknown pool of workers "wroker"', {"slurm": {"queues": {"a": {"pools": ["wroker"]}}}}),
        (
            "is longer than max_walltime",
            {"slurm": {"queues": {"a": {"max_walltime": "9:00:00", "default_walltime": "10:00:00"}}}},
        ),
        ("prolog.d", {"slurm": {"config": {"prolog": "/x"}}}),
        ("is not one line", {"slurm": {"config": {"MaxJobCount": "1\nSlurmUser=root"}}}),
        ("so head-1 cannot be one too", JOINING),
    ],
)
def test_refusals(render, message, attributes):
    with pytest.raises(InputError, match=message.replace("(", r"\(")):
        render(**attributes)


@pytest.mark.parametrize(
    ("message", "pool", "attributes"),
    [
        ("name those as home.source", WORKER, {"slurm": JOIN}),
        ("munge key is missing", WORKER, JOINING | {"slurm": {"join": {"address": "192.0.2.1", "queues": ["a"]}}}),
        ("somebody else's", WORKER, JOINING | {"slurm": JOIN | {"queues": {"a": {}}}}),
    ],
)
def test_refusals_of_joining(render, message, pool, attributes):
    with pytest.raises(InputError, match=message):
        render(pool, **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"munge": {"key": "hunter2"}},
        {"sssd": {**LDAP, "bind_dn": "cn=a", "bind_password": {"value": "hunter2"}}},
        {"network": {"proxy": "http://me:hunter2@proxy:3128"}},
    ],
)
def test_a_secret_that_was_typed_in_is_refused_and_not_repeated(render, attributes):
    with pytest.raises(InputError) as refusal:
        render(**attributes)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("saved", [b"p w", b"p w\n", b"p w\r\n", b"\xef\xbb\xbfp w\r\n\r\n"])
@pytest.mark.parametrize("source", [{"file": "secret"}, {"command": "echo >>runs; cat secret"}, {"env": "SECRET"}])
def test_a_password_is_the_same_from_any_source_however_it_was_saved(render, yard, monkeypatch, source, saved):
    yard.write("secret", saved)
    monkeypatch.setenv("SECRET", saved.decode())
    live = render(sssd={**LDAP, "bind_dn": "cn=a", "bind_password": source})
    assert text(live, "/etc/batchyard/directory.password") == "p w"
    assert "\nldap_default_authtok = p w\n" in text(live, "/etc/sssd/sssd.conf")
    holders = [file for file in live.wanted("head-1").of(File) if re.search(rb"\bp w\b", file.data)]
    assert holders and all(file.is_secret and file.mode == 0o600 and file.phase == "configure" for file in holders)
    assert "command" not in source or (yard.folder / "runs").read_text() == "\n"


def test_a_secret_that_is_not_to_be_had_is_named(render, yard):
    def lacking(source):
        return str(decide(render(munge={"key": source})).refusal)

    assert lacking({"env": "NOT_SET"}) == "the variable NOT_SET is not set"
    assert lacking({"command": "exit 3"}) == '"exit 3" gave no secret: its exit status is 3'
    with pytest.raises(InputError, match="must be one line"):
        render(sssd={**LDAP, "bind_dn": "cn=a", "bind_password": {"command": "echo pw; echo login: me"}})


def test_nothing_is_made_in_an_outside_home(render):
    live = render(home=HOME, users={"al": {"uid": 2000}}, verify={"account": "al"}, sssd=LDAP)
    for node in ("head-1", "worker-1"):
        assert not [
            key for key in live.wanted(node).resources if " /home" in key and not key.startswith("command wait")
        ]
        assert "homes" not in commands(live, node)
    assert "options=hard,nosuid,nodev\n" in text(live, "/etc/batchyard/mounts/home.mount")


@given(
    st.sampled_from(["{pool}-{number}", "{pool}{number:03}", "{cluster}-{pool}{number:02d}"]),
    st.sampled_from([None, "example.org"]),
    st.sampled_from(["a", "a-b", "ab"]),
    st.integers(0, 10_000),
)
def test_a_hosts_name_leads_back_to_its_node(pattern, domain, pool, number):
    names = HostNames({each: stencil(pattern, "c", each, domain) for each in ("a", "a-b", "ab")})
    node = f"{pool}-{number}"
    assert names.node(names.full(node)) == names.node(names.host(node)) == node
    assert names.node(f"x{names.host(node)}") is None


def test_a_worker_lists_no_member_and_the_head_lists_all(render):
    live = render(site="provider: lab\nsubnet: 10.1.0.0/24")
    assert "10.1.0.2-10.1.0.254," in text(live, "/etc/batchyard/firewall.nft")
    assert "10.1.0.3," in (head := text(live, "/etc/batchyard/firewall.nft", "head-1")) and "10.1.0.254" not in head
    assert "        tcp dport 22 accept\n" in head.partition("for_members")[0]


def test_the_login_role_takes_the_clusters_batch_system(render, yard):
    yard.write("t", "t")
    torque = {"archive": "t", "sha256": hashlib.sha256(b"t").hexdigest()}
    live = render('Pool("head", roles=["torque_server"])', 'Pool("front", roles=["login"])', torque=torque)
    assert "torque.client" in live.blueprint.slots["front-1"].recipes
    assert "tcp dport 22 accept" not in text(live, "/etc/batchyard/firewall.nft", "head-1").partition("for_members")[0]


def test_vms_hold_jobs_to_cgroups_unless_told_not_to(render):
    config = text(render(), "/etc/slurm/slurm.conf", "head-1")
    assert "TaskPlugin=task/cgroup\n" in config and "DefMemPerCPU=691\n" in config
    assert "cgroup" not in text(render(jobs={"limits": False}), "/etc/slurm/slurm.conf", "head-1")


def test_gpus_reach_each_scheduler(render, yard):
    pool = 'Pool("worker", roles=["{}"], gpus=2, count=3)'
    live = render(HEAD, pool.format("slurm_worker"))
    assert "Gres=gpu:2" in text(live, "/etc/batchyard/slurmd")
    assert "NodeName=worker-[1-3] Name=gpu File=/dev/nvidia1\n" in text(live, "/etc/slurm/gres.conf", "head-1")
    live = render('Pool("head", roles=["torque_server"])', pool.format("torque_worker"), site=VENDOR.format("el-9"))
    assert "set node worker-3 gpus = 2\n" in text(live, "/etc/batchyard/torque/members", "head-1")
    live = render('Pool("head", roles=["htcondor_manager"])', pool.format("htcondor_execute"))
    assert "use FEATURE : GPUs" in text(live, "/etc/condor/config.d/90-batchyard.config")


def test_watch_starts_the_pool_that_serves_a_jobs_queue_and_has_its_gpus():
    def pool(name, **more):
        return PoolFacts(name, 0, 9, 4, GIB, frozenset(), Settings(), True, **more)

    pools = [pool("gpu", gpus=1), pool("short", queues=frozenset(["s"])), pool("long", queues=frozenset(["l"]))]
    free = {each.name: [f"{each.name}-1", f"{each.name}-2"] for each in pools}
    assert workers_for([Demand(queues=frozenset(["l"]))], [], pools, free) == ["long-1"]
    assert workers_for([Demand(gpus=1)] * 2, [], pools, free) == ["gpu-1", "gpu-2"]


SITE = {
    "provider": "libvirt",
    "hypervisors": [{"uri": "qemu+ssh://a/system", "gpus": ["3B:00.0", "0000:d8:00.1"]}],
    "bridge": "br0",
    "vlan": 120,
    "router": "10.0.0.1",
    "subnet": "10.0.0.0/24",
    "addresses": "10.0.0.50-10.0.0.59",
    "routes": {"10.5.0.0/16": "10.1.0.1"},
    "interfaces": {
        "store": {"bridge": "br1", "mtu": 9000, "subnet": "10.1.0.0/24", "addresses": "10.1.0.10-10.1.0.19"}
    },
}


def seed_at(site):
    record = Record(cluster="c", cluster_id=str(uuid.uuid4()), head="h-1", subnet=IPv4Network("10.0.0.0/24"))
    return Seed(record, Shape("h-1", "10.0.0.52", 1, GIB, GIB, gpus=1), [], "10.0.0.1", site)


def test_a_vendors_image_gets_the_vlan_and_the_further_interface():
    config = json.loads(json.dumps(seed_at(LibvirtSite.model_validate(SITE))._for_cloud_init()))
    routes = [{"to": "0.0.0.0/0", "via": "10.0.0.1"}]
    assert config["vlans"] == {
        "eth0.120": {"id": 120, "link": "eth0", "mtu": 1500, "addresses": ["10.0.0.52/24"], "routes": routes}
    }
    assert "addresses" not in config["ethernets"]["eth0"]
    assert config["ethernets"]["eth1"] == {
        "match": {"macaddress": "02:ff:0a:01:00:0c"},
        "set-name": "eth1",
        "mtu": 9000,
        "addresses": ["10.1.0.12/24"],
        "routes": [{"to": "10.5.0.0/16", "via": "10.1.0.1"}],
    }


def test_a_gpu_is_passed_through_to_one_domain_only():
    site = LibvirtSite.model_validate(SITE)
    seed = seed_at(site)
    hardware = xml.Hardware(False, cards=seed.cards[1:], gpus=free_gpus(site, "a", [])[:1])
    made = xml.domain("c-h-1", seed.tags(Image("i")), xml.Files("/r", "/s", "/c", {}), ("bridge", "br0"), hardware)
    testable = made.replace('type="qemu"', 'type="test"', 1).replace('arch="x86_64" machine="pc"', 'arch="i686"')
    with libvirt.open("test:///default") as connection:
        domain = connection.defineXMLFlags(testable, libvirt.VIR_DOMAIN_DEFINE_VALIDATE)
        stored = domain.XMLDesc()
        domain.undefine()
    assert "<hostdev mode='subsystem' type='pci' managed='yes'>" in stored and "<source bridge='br1'/>" in stored
    assert free_gpus(site, "a", [Domain(xml.parse_domain(stored), running=False)]) == ["0000:d8:00.1"]


def test_machines_with_gpus_go_where_those_are_and_others_elsewhere():
    def rooms():
        return [Room("plain", 8, 8 * GIB, [99 * GIB]), Room("fast", 8, 64 * GIB, [99 * GIB], gpus=["x"])]

    one, two = (Shape(f"g-{n}", "", 1, GIB, GIB, gpus=1) for n in (1, 2))
    assert place([Shape("w-1", "", 1, GIB, GIB)], rooms(), "spread", {}) == {"w-1": "plain"}
    assert place([one], rooms(), "pack", {}) == {"g-1": "fast"}
    with pytest.raises(NoRoomError, match="fast has 0 GPUs left"):
        place([one, two], rooms(), "spread", {})


def test_the_labs_shortcuts_reach_no_real_hypervisor(monkeypatch):
    monkeypatch.setattr(Hypervisor, "cpu", lambda _: None)
    hardware = Hypervisor.hardware(Hypervisor.__new__(Hypervisor), "", shared=False)
    seed = seed_at(LibvirtSite.model_validate(SITE))
    made = xml.domain(
        "d", seed.tags(Image("i")), xml.Files("/r", "/s", "/c", {}, "/k", "/i"), ("bridge", "b"), hardware
    )
    assert "<cmdline>root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 no_timer_check</cmdline>" in made
    assert "seclabel" not in made


def test_enterprise_linux_gets_its_labels_and_its_mirrors(render, yard):
    mirrors = {"el": "http://m/alma/", "epel": "http://m/epel"}
    live = render(site=VENDOR.format("el-9"), slurm={"accounting": {}}, sssd=LDAP, sources={"mirrors": mirrors})
    for rule in ("-e /home /srv/data/home", "-t mysqld_db_t '/srv/state/mariadb(/.*)?'", "authselect select sssd"):
        assert rule in commands(live, "head-1")
    rows = ["mirrorlist=https://x/y", "# baseurl=https://repo.almalinux.org/almalinux/$releasever/CRB/$basearch/os/"]
    files = [yard.write("repos/almalinux-crb.repo", "\n".join(rows))]
    rows = ["#baseurl=https://download.example/pub/epel/9/Everything/$basearch/", "metalink=https://x/y"]
    files += [yard.write("repos/epel.repo", "\n".join(rows))]
    for command in [each for each in live.wanted("head-1").of(Command) if "mirror" in each.name] * 2:
        yard.run("sh", "-ec", f"{command.run}\n{command.unless}".replace("/etc/yum.repos.d", "repos"))
    assert [file.read_text().splitlines() for file in files] == [
        ["#mirrorlist=https://x/y", "baseurl=http://m/alma/$releasever/CRB/$basearch/os/"],
        ["baseurl=http://m/epel/9/Everything/$basearch/", "#metalink=https://x/y"],
    ]


def test_ubuntu_is_of_debians_family_with_its_own_archive(render):
    live = render(site=VENDOR.format("ubuntu-24.04"), sources={"mirrors": {"ubuntu": "http://m/ubuntu"}})
    assert "deb http://m/ubuntu noble-security main universe\n" in text(live, "/etc/apt/batchyard-mirrors.list")
    assert text(live, "/etc/apt/sources.list.d/ubuntu.sources") == ""
    with pytest.raises(InputError, match=r"has Slurm 21\.08"):
        render(site=VENDOR.format("ubuntu-22.04"))


def test_the_campus_example_names_what_it_lacks_and_then_plans(yard):
    shutil.copytree(REPOSITORY / "inventories", yard.folder / "inventories")
    yard.environment["BATCHYARD_INVENTORY"] = "inventories/campus.py"
    said = yard.batchyard("plan", status=2).stderr
    assert all(word in said for word in ("private/munge.key", "private/campus-ca.pem", "LDAP_BIND_PASSWORD"))
    yard.write("private/munge.key", "short")
    assert "munge.key has 5 bytes, and needs at least 32" in yard.batchyard("plan", status=2).stderr
    yard.write("private/munge.key", "k" * 32)
    yard.write("private/login.keytab", b"\5\2")
    yard.write("private/campus-ca.pem", certificates.authority("x"))
    yard.environment["LDAP_BIND_PASSWORD"] = "x"
    assert {("login-1", "start", "service sssd"), ("head-1", "start", "service slurmdbd")} <= yard.changes()

"""Nodes under AppArmor and SELinux, with Debian's policies."""

import json

import pytest

from batchyard.api import LiveCluster, read_inventory, up
from batchyard.providers.lab import machines

pytestmark = pytest.mark.long

RECIPE = """
from batchyard import Link, Package, recipe

@recipe("confined")
def confined(node, settings):
    yield from {}
"""


def declare(yard, resources, **attributes):
    yard.write("recipes/confined.py", RECIPE.format(resources))
    yard.write("roles/confined.yaml", "recipes: [confined]")
    yard.write("inventories/sites/slow.yaml", "provider: lab\nboot_timeout: 10m")  # SELinux first labels every file
    yard.declare('Pool("node", roles=["confined", "slurm_server", "slurm_worker"])', site="slow", **attributes)


def test_under_apparmor(yard):
    unit = '"/etc/systemd/system/sysinit.target.wants/apparmor.service", "/lib/systemd/system/apparmor.service"'
    declare(yard, f'[Package("apparmor"), Link({unit}, phase="install")]', users={"alice": {}})
    assert yard.json("up")["proven"] == ["node-1"]
    assert "(enforce)" in yard.on("node-1", "cat /proc/$(pgrep -o chronyd)/attr/current")
    assert yard.failed_checks() == {}
    assert "DENIED" not in yard.on("node-1", "dmesg")


def test_what_is_written_under_selinux_has_the_policys_labels(yard, monkeypatch):
    monkeypatch.setattr(machines, "LAB_MASKS", f"{machines.LAB_MASKS} security=selinux")
    packages = 'map(Package, ["selinux-policy-default", "policycoreutils"])'
    declare(yard, packages)
    with LiveCluster(read_inventory(yard.inventory)) as live:
        assert not up(live).failures
    # A baked disk has no labels at all, where a vendor's has them.
    yard.on("node-1", "restorecon -R /etc /var /srv /usr/local /usr/sbin /usr/bin; restorecon /")
    owned = json.loads(yard.on("node-1", "cat /var/lib/batchyard/manifest"))["owned"]
    paths = [key.partition(" ")[2] for key in owned if key.startswith(("file ", "link ")) and "keys/root" not in key]
    yard.on("node-1", f"rm {' '.join(path for path in paths if '/ssh' not in path)}")

    declare(yard, packages, users={"alice": {"keys": [yard.key("alice")[1]]}}, groups={"atlas": 5000})
    yard.batchyard("up")
    written = [*paths, "/etc/passwd", "/etc/shadow", "/etc/group", "/etc/pam.d/sshd", "/etc/ssh/authorized_keys/alice"]
    assert yard.on("node-1", f"restorecon -nv {' '.join(written)}") == ""
    assert "net_conf_t" in yard.on("node-1", "ls -Z /etc/resolv.conf") and "shadow_t" in yard.on(
        "node-1", "ls -Z /etc/shadow"
    )

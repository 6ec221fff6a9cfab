"""What the host needs, in one list. `batchyard doctor` shows it and installs from it."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from batchyard.model.errors import BatchyardError, listed

PURPOSES = {
    "ssh": "ssh to nodes",
    "containers": "containers, and baking images",
    "libvirt": "libvirt sites",
    "lab": "VMs in the lab",
    "backup": "backup and restore",
    "ec2": "EC2 sites",
    "openstack": "OpenStack sites",
    "opennebula": "OpenNebula sites",
    "tests": "batchyard's own tests",
}
ON_REQUEST = {"ec2", "openstack", "opennebula", "tests"}


@dataclass(frozen=True)
class Need:
    name: str
    purposes: tuple[str, ...]
    present: Callable[[], object]
    debian: tuple[str, ...] = ()
    pip: str = ""


def _program(name: str, package: str, *purposes: str) -> Need:
    path = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
    return Need(name, purposes, lambda: shutil.which(name, path=path), (package,))


def _has_module(name: str) -> object:
    invalidate_caches()
    return find_spec(name)


def _python_headers() -> tuple[str, ...]:
    return () if Path(sysconfig.get_path("include"), "Python.h").exists() else ("python3-dev",)


NEEDS = (
    _program("ssh", "openssh-client", "ssh"),
    _program("ip", "iproute2", "containers", "lab"),
    _program("mount", "mount", "containers", "lab"),
    _program("mmdebstrap", "mmdebstrap", "containers"),
    _program("gpg", "gpg", "containers"),
    Need(
        "Debian's archive keys",
        ("containers",),
        Path("/usr/share/keyrings/debian-archive-keyring.gpg").exists,
        ("debian-archive-keyring",),
    ),
    _program("systemd-nspawn", "systemd-container", "containers"),
    _program("mke2fs", "e2fsprogs", "libvirt", "lab"),
    _program("qemu-img", "qemu-utils", "libvirt", "lab"),
    _program("libvirtd", "libvirt-daemon", "lab"),
    _program("qemu-system-x86_64", "qemu-system-x86", "lab"),
    _program("iptables", "iptables", "lab"),
    _program("dnsmasq", "dnsmasq-base", "lab"),
    Need(
        "libvirt-python",
        ("libvirt", "lab"),
        partial(_has_module, "libvirt"),
        ("libvirt-dev", "pkg-config", "gcc", "libc6-dev", *_python_headers()),
        pip="libvirt-python>=9",
    ),
    Need("boto3", ("ec2",), partial(_has_module, "boto3"), pip="boto3>=1.40"),
    Need("openstacksdk", ("openstack",), partial(_has_module, "openstack"), pip="openstacksdk>=4"),
    Need("pyone", ("opennebula",), partial(_has_module, "pyone"), pip="pyone>=6.10"),
    _program("rclone", "rclone", "backup"),
    _program("shellcheck", "shellcheck", "tests"),
    _program("git", "git", "tests"),
    _program("gpg-agent", "gpg-agent", "tests"),
    _program("ps", "procps", "tests"),
    _program("virsh", "libvirt-clients", "tests"),
)


def needs_for(purposes: Collection[str]) -> list[Need]:
    return [need for need in NEEDS if not set(need.purposes).isdisjoint(purposes)]


def require(purpose: str) -> None:
    if lacking := [need.name for need in needs_for([purpose]) if not need.present()]:
        raise BatchyardError(
            f"for {PURPOSES[purpose]}, this host lacks {listed(lacking)}.\nInstall that with: batchyard doctor --fix"
        )

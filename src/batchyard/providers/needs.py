"""What the host needs, in one list. `batchyard doctor` shows it and installs from it."""

import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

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

Family = Literal["debian", "el9", "macos"]

_ROOT = Path("/")
_NOT_ON_MACOS = {
    "containers": "macOS runs no containers and bakes no images. Give a libvirt site a vendor's qcow2 under `images`.",
    "lab": "macOS has no lab. Use a libvirt site, existing machines or a cloud.",
}


@dataclass(frozen=True)
class Source:
    """Where one family of systems gets a need. With no packages, `advice` says what to do."""

    packages: tuple[str, ...] = ()
    repository: Literal["crb", "epel"] | None = None
    advice: str = ""


@dataclass(frozen=True)
class Need:
    name: str
    purposes: tuple[str, ...]
    present: Callable[[], object]
    sources: Mapping[Family, Source]
    pip: str = ""
    only_to_bake: bool = False  # of a libvirt site, which does without when it boots a vendor's image

    @property
    def source(self) -> Source:
        return self.sources.get(family(), Source())


def family() -> Family:
    """Ubuntu has Debian's names. So has a system that we do not know, as a hint for its user."""
    if platform.system() == "Darwin":
        return "macos"
    with suppress(OSError):
        if platform.freedesktop_os_release().get("PLATFORM_ID") == "platform:el9":
            return "el9"
    return "debian"


def _sources(debian: str, el9: str | Source, macos: str | Source = "") -> dict[Family, Source]:
    given: dict[Family, str | Source] = {"debian": debian, "el9": el9, "macos": macos}
    return {key: Source(tuple(value.split())) if isinstance(value, str) else value for key, value in given.items()}


def _has_program(name: str) -> object:
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:{_ROOT / 'usr/sbin'}:{_ROOT / 'sbin'}")


def _has_qemu() -> object:
    """Enterprise Linux keeps it off the PATH and under another name, where libvirt finds it."""
    return _has_program("qemu-system-x86_64") or (_ROOT / "usr/libexec/qemu-kvm").exists()


def _has_module(name: str) -> object:
    invalidate_caches()
    return find_spec(name)


def _program(name: str, purposes: str, sources: Mapping[Family, Source], *, only_to_bake: bool = False) -> Need:
    return Need(name, tuple(purposes.split()), partial(_has_program, name), sources, only_to_bake=only_to_bake)


def _python_headers(suffix: str) -> tuple[str, ...]:
    """By version, since the python3 of Enterprise Linux 9 and of Ubuntu 22.04 is too old to be the one that runs us."""
    if Path(sysconfig.get_path("include"), "Python.h").exists():
        return ()
    return (f"python3.{sys.version_info.minor}-{suffix}",)


_NO_MMDEBSTRAP = Source(
    advice="Enterprise Linux 9 has no package of mmdebstrap. Use a vendor's qcow2, or bake on Debian or Ubuntu."
)
_NO_KEYS = Source(
    advice="Enterprise Linux 9 does not ship Debian's archive keys. "
    "To bake, copy /usr/share/keyrings/debian-archive-keyring.gpg from a Debian host."
)
# The lab loads these four drivers, and each is a package here.
_EL_LIBVIRTD = (
    "libvirt-daemon",
    *(f"libvirt-daemon-driver-{driver}" for driver in ("qemu", "network", "storage-core", "secret")),
)
_NO_LAB = Source(advice="Run the tests on Linux, as most of them need the lab.")

NEEDS = (
    _program("ssh", "ssh", _sources("openssh-client", "openssh-clients", "openssh")),
    _program("ip", "containers lab", _sources("iproute2", "iproute")),
    _program("mount", "containers lab", _sources("mount", "util-linux")),
    _program("mmdebstrap", "containers", _sources("mmdebstrap", _NO_MMDEBSTRAP)),
    _program("gpg", "containers", _sources("gpg", "gnupg2")),
    Need(
        "Debian's archive keys",
        ("containers",),
        lambda: (_ROOT / "usr/share/keyrings/debian-archive-keyring.gpg").exists(),
        _sources("debian-archive-keyring", _NO_KEYS),  # Ubuntu has the package, and does not install it by itself
    ),
    _program("systemd-nspawn", "containers", _sources("systemd-container", "systemd-container")),
    _program("mke2fs", "libvirt lab", _sources("e2fsprogs", "e2fsprogs"), only_to_bake=True),
    _program("qemu-img", "libvirt lab", _sources("qemu-utils", "qemu-img"), only_to_bake=True),
    _program("libvirtd", "lab", _sources("libvirt-daemon", Source(_EL_LIBVIRTD))),
    Need("qemu-system-x86_64", ("lab",), _has_qemu, _sources("qemu-system-x86", "qemu-kvm")),
    _program("iptables", "lab", _sources("iptables", "iptables-nft")),
    _program("dnsmasq", "lab", _sources("dnsmasq-base", "dnsmasq")),
    Need(
        "libvirt-python",
        ("libvirt", "lab"),
        partial(_has_module, "libvirt"),
        {
            "debian": Source(("libvirt-dev", "pkg-config", "gcc", "libc6-dev", *_python_headers("dev"))),
            "el9": Source(("libvirt-devel", "pkgconf-pkg-config", "gcc", *_python_headers("devel")), "crb"),
            "macos": Source(("libvirt", "pkgconf")),
        },
        pip="libvirt-python>=9",
    ),
    Need("boto3", ("ec2",), partial(_has_module, "boto3"), {}, pip="boto3>=1.40"),
    Need("openstacksdk", ("openstack",), partial(_has_module, "openstack"), {}, pip="openstacksdk>=4"),
    Need("pyone", ("opennebula",), partial(_has_module, "pyone"), {}, pip="pyone>=6.10"),
    _program("chromium", "tests", _sources("chromium", Source(("chromium",), "epel"), _NO_LAB)),
    _program("chromedriver", "tests", _sources("chromium-driver", Source(("chromedriver",), "epel"), _NO_LAB)),
    _program("rclone", "backup", _sources("rclone", Source(("rclone",), "epel"), "rclone")),
    _program("shellcheck", "tests", _sources("shellcheck", Source(("ShellCheck",), "epel"), "shellcheck")),
    _program("git", "tests", _sources("git", "git-core", "git")),
    _program("gpg-agent", "tests", _sources("gpg-agent", "gnupg2", "gnupg")),
    _program("ps", "tests", _sources("procps", "procps-ng", Source(advice="macOS has it in /bin; add that to PATH."))),
    _program("virsh", "tests", _sources("libvirt-clients", "libvirt-client", "libvirt")),
)


def _all_for(purpose: str) -> list[Need]:
    return [need for need in NEEDS if purpose in need.purposes]


def obstacles(purpose: str) -> list[str]:
    """Why no package would fit this host for the purpose. Empty if packages would, or if it is fit."""
    if family() == "macos" and purpose in _NOT_ON_MACOS:
        return [_NOT_ON_MACOS[purpose]]
    return [need.source.advice for need in _all_for(purpose) if need.source.advice and not need.present()]


def needs_for(purposes: Collection[str]) -> list[Need]:
    """Without what would be of no use here: Linux's programs on macOS, and those for baking where none can be done."""
    wanted = set(purposes) - (_NOT_ON_MACOS.keys() if family() == "macos" else set())
    to_bake = wanted - {"libvirt"} if obstacles("containers") else wanted
    return [need for need in NEEDS if (to_bake if need.only_to_bake else wanted).intersection(need.purposes)]


def require(purpose: str) -> None:
    """Refuse unless the host has all for the purpose. For "libvirt", that includes what bakes a disk."""
    needs = _all_for(purpose)
    if family() == "macos" and (purpose in _NOT_ON_MACOS or any(need.only_to_bake for need in needs)):
        raise BatchyardError(_NOT_ON_MACOS.get(purpose, _NOT_ON_MACOS["containers"]))
    if lacking := [need.name for need in needs if not need.present()]:
        advice = obstacles(purpose) or ["Install that with: batchyard doctor --fix"]
        raise BatchyardError("\n".join([f"for {PURPOSES[purpose]}, this host lacks {listed(lacking)}.", *advice]))

"""`doctor` on each family of systems. The PATH holds only stand-ins, so nothing is ever installed."""

import json
import os
import platform
import shutil
import sys

import pytest
import typer
from typer.testing import CliRunner

from batchyard.cli.host import doctor
from batchyard.model.errors import BatchyardError
from batchyard.providers import needs

RELEASES = {
    "debian": {"ID": "debian"},
    "ubuntu": {"ID": "ubuntu", "ID_LIKE": "debian"},
    "el9": {"ID": "almalinux", "PLATFORM_ID": "platform:el9"},
    "fedora": {"ID": "fedora", "PLATFORM_ID": "platform:f42"},
}
DNF = "dnf --quiet --assumeyes --setopt=install_weak_deps=False"
ENV, CHMOD = shutil.which("env"), shutil.which("chmod")
LAB = ("ip", "mount", "mke2fs", "qemu-img", "libvirtd", "iptables", "dnsmasq")


class Host:
    """A system with nothing installed, and a user who is not root."""

    def __init__(self, root, monkeypatch):
        self.root, self.modules, self.user = root, set(), 1000
        self._monkeypatch, self._log = monkeypatch, root / "calls"
        self.has_file("calls")
        self.has_program("python")
        self.has_program("sudo", 'exec "$@"')
        (root / "bin/env").symlink_to(ENV)
        monkeypatch.setenv("PATH", str(root / "bin"))
        monkeypatch.setattr(sys, "executable", str(root / "bin/python"))
        monkeypatch.setattr(os, "geteuid", lambda: self.user)
        monkeypatch.setattr(needs, "_ROOT", root)
        monkeypatch.setattr(needs, "find_spec", lambda name: name in self.modules)

    def runs(self, system):
        def release():
            if system not in RELEASES:
                raise FileNotFoundError
            return RELEASES[system]

        self._monkeypatch.setattr(platform, "system", lambda: "Darwin" if system == "macos" else "Linux")
        self._monkeypatch.setattr(platform, "freedesktop_os_release", release)

    def has_file(self, path, text=""):
        (file := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def has_program(self, name, script=""):
        self.has_file(f"bin/{name}", f'#!/bin/sh\necho "{name} $*" >>"{self._log}"\n{script}\n').chmod(0o755)

    def has(self, *programs):
        for name in programs:
            self.has_program(name)

    def has_dnf(self, *repositories, script=""):
        rows = "".join(f"{name}  Its name  disabled\n" for name in repositories)
        self.has_program("dnf", f'case "$*" in *repolist*) echo "{rows}"; exit;; esac\n{script}')

    def calls(self, start=""):
        return [row for row in self._log.read_text().splitlines() if row.startswith(start)]


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


@pytest.fixture
def run(capfd):
    """Gives the exit status, stdout and stderr."""

    def call(*purposes, **options):
        with pytest.raises(typer.Exit) as ended:
            doctor(purposes=list(purposes) or None, **options)
        return ended.value.exit_code, *capfd.readouterr()

    return call


@pytest.mark.parametrize("system", ["debian", "ubuntu", "with no os-release"])
def test_apt_installs_debians_keys_with_the_rest(host, run, system):
    host.runs(system)
    host.has("apt-get")
    run("containers", fix=True)
    update, install = host.calls("apt-get")
    assert update.endswith(" update")
    assert install.endswith("recommends iproute2 mount mmdebstrap gpg debian-archive-keyring systemd-container")
    assert len(host.calls("sudo")) == 2


@pytest.mark.parametrize(
    ("purpose", "repositories", "installs"),
    [
        ("ssh", ["crb"], ["install openssh-clients"]),
        ("backup", ["crb-debuginfo", "crb"], ["install epel-release", "--enablerepo=crb install rclone"]),
        ("backup", ["crb", "epel-testing", "epel"], ["--enablerepo=crb --enablerepo=epel install rclone"]),
        (
            "backup",
            ["codeready-builder-for-rhel-9-x86_64-debug-rpms", "codeready-builder-for-rhel-9-x86_64-rpms", "epel"],
            ["--enablerepo=codeready-builder-for-rhel-9-x86_64-rpms --enablerepo=epel install rclone"],
        ),
        ("backup", ["epel"], ["--enablerepo=epel install rclone"]),
    ],
)
def test_dnf_gets_the_repositories_that_a_need_is_in(host, run, purpose, repositories, installs):
    host.runs("el9")
    host.has_dnf(*repositories)
    host.has("apt-get")
    run(purpose, fix=True)
    assert [row for row in host.calls("sudo") if "repolist" not in row] == [f"sudo {DNF} {row}" for row in installs]


def test_el9_gets_libvirts_headers_from_crb_before_pip_builds(host, run):
    host.runs("el9")
    host.user = 0
    host.has_dnf("crb")
    run("libvirt", fix=True)
    _, install, pip = host.calls()
    assert install.startswith(f"{DNF} --enablerepo=crb install libvirt-devel pkgconf-pkg-config gcc")
    assert pip == "python -m pip install --quiet libvirt-python>=9"


def test_el9_has_qemu_in_libexec(host, run):
    host.runs("el9")
    host.has(*LAB)
    host.modules.add("libvirt")
    assert "qemu-system-x86_64 is missing" in run("lab")[1]
    host.has_file("usr/libexec/qemu-kvm")
    assert run("lab")[0] == 0
    needs.require("lab")


def test_el9_says_what_it_has_no_package_for(host, run):
    host.runs("el9")
    host.has("ip", "mount", "gpg", "systemd-nspawn")
    host.has_dnf()
    status, said, _ = run("containers", fix=True)
    assert status == 1
    assert "no package of mmdebstrap" in said and "debian-archive-keyring.gpg" in said
    assert "--fix" not in said and not host.calls()
    with pytest.raises(BatchyardError, match="no package of mmdebstrap"):
        needs.require("containers")


def test_a_libvirt_site_needs_disk_tools_only_where_images_can_be_baked(host, run):
    host.runs("el9")
    host.modules.add("libvirt")
    assert run("libvirt")[0] == 0
    assert "qemu-img is missing" in run("lab")[1]
    host.has("mmdebstrap")
    host.has_file("usr/share/keyrings/debian-archive-keyring.gpg")
    assert "mke2fs is missing" in run("libvirt")[1]


@pytest.mark.parametrize(("system", "programs", "notes"), [("macos", (), 2), ("el9", (*LAB, "qemu-system-x86_64"), 1)])
def test_what_a_system_cannot_do_is_a_note(host, run, system, programs, notes):
    host.runs(system)
    host.has("ssh", "rclone", *programs)
    host.modules.add("libvirt")
    status, said, aside = run(json=True)
    assert status == 0
    assert {check["name"] for check in json.loads(said)["checks"]} == {"ssh", "rclone", "libvirt-python", *programs}
    assert aside.count("note: not checked") == notes


def test_macos_uses_homebrew_and_no_sudo(host, run):
    host.runs("macos")
    host.has("ssh", "brew")
    status, said, _ = run(fix=True)
    assert host.calls() == ["brew install libvirt pkgconf rclone", "python -m pip install --quiet libvirt-python>=9"]
    assert status == 1 and "Could not install libvirt-python, rclone." in said


def test_a_fix_that_works_ends_well_and_is_not_repeated(host, run):
    host.runs("macos")
    host.has_program("brew", f': >"$PATH/$2"; {CHMOD} +x "$PATH/$2"')
    assert [run("backup", fix=True)[0] for _ in range(2)] == [0, 0]
    assert host.calls() == ["brew install rclone"]


@pytest.mark.parametrize("purpose", ["lab", "containers"])
def test_macos_fails_when_asked_for_what_it_cannot_do(host, run, purpose):
    host.runs("macos")
    host.has("brew")
    status, said, _ = run(purpose, fix=True, json=True)
    [check] = json.loads(said)["checks"]
    assert (status, check["name"], check["ok"], host.calls()) == (1, purpose, False, [])


@pytest.mark.parametrize(("purpose", "said"), [("lab", "no lab"), ("containers", "qcow2"), ("libvirt", "qcow2")])
def test_macos_never_starts_the_lab_whatever_is_installed(host, purpose, said):
    host.runs("macos")
    host.has(*LAB, "qemu-system-x86_64")
    host.modules.add("libvirt")
    with pytest.raises(BatchyardError, match=said):
        needs.require(purpose)


@pytest.mark.parametrize(
    ("system", "programs", "user", "said"),
    [
        ("fedora", ["dnf"], 0, "Install what Debian calls: rclone"),
        ("el9", [], 0, "there is no dnf here"),
        ("el9", ["dnf"], 1000, "As root, run: dnf install sudo rclone"),
        ("ubuntu", ["apt-get"], 1000, "As root, run: apt-get install sudo rclone"),
        ("macos", [], 1000, "brew install rclone"),
        ("macos", ["brew"], 0, "without sudo"),
    ],
)
def test_a_fix_that_cannot_start_says_what_to_do(host, system, programs, user, said):
    host.runs(system)
    host.has(*programs)
    host.user = user
    (host.root / "bin/sudo").unlink()
    with pytest.raises(BatchyardError, match=said):
        doctor(fix=True, purposes=["backup"])
    assert not host.calls()


def test_a_vendor_without_epel_release_is_left_to_the_user(host):
    host.runs("el9")
    host.has_dnf(script="exit 1")
    with pytest.raises(BatchyardError, match="epel-release\nAdd EPEL"):
        doctor(fix=True, purposes=["backup"])


def test_the_advice_repeats_the_purposes(host):
    host.runs("macos")
    (app := typer.Typer()).command()(doctor)
    assert "Install boto3 with: batchyard doctor --fix --for ec2\n" in CliRunner().invoke(app, ["--for", "ec2"]).output


@pytest.mark.parametrize("system", ["debian", "el9", "macos"])
def test_every_need_has_a_package_or_advice(host, system):
    host.runs(system)
    for need in needs.needs_for(needs.PURPOSES):
        assert need.source.packages or need.source.advice or need.pip, need.name

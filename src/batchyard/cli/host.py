"""The commands that prepare the controller: a new project, and the programs that it needs."""

import getpass
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.cli.context import Json, write_json
from batchyard.cli.display import show
from batchyard.model.errors import BatchyardError, InputError, listed, unknown

if TYPE_CHECKING:
    from batchyard.providers.needs import Need

# Each vendor has its own ids for these in `dnf repolist`.
_CRB = re.compile(r"^(?:crb|ol9_codeready_builder|codeready-builder-for-rhel-9-\w+-rpms)(?=\s)", re.MULTILINE)
_EPEL = re.compile(r"^(?:epel|ol9_developer_EPEL)(?=\s)", re.MULTILINE)


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)],
    site: Annotated[str, typer.Option(help="lab for VMs, or containers.")] = "lab",
) -> None:
    """Make a project: an inventory, a deploy, and your SSH key."""
    from batchyard.model.site import BUILT_IN_SITES
    from batchyard.project.files import shipped

    if site not in BUILT_IN_SITES:
        raise InputError(unknown("built-in site", site, BUILT_IN_SITES))
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).lstrip("-0123456789")[:30].rstrip("-") or "cluster"
    inventory = (shipped("templates") / "init/inventory.py.j2").read_text()
    files = {
        f"inventories/{name}.py": inventory.replace("{{ name }}", name).replace("{{ site }}", site),
        "deploys/cluster.py": (shipped("templates") / "init/deploy.py.j2").read_text(),
    }
    if keys := [
        key.read_text().strip() for key in sorted(Path.home().glob(".ssh/id_*.pub")) if "-cert" not in key.name
    ]:
        files[f"keys/{getpass.getuser()}.pub"] = "\n".join(keys) + "\n"
    if standing := [path for path in files if (folder / path).exists()]:
        raise InputError(f"{folder} already has {listed(standing)}; nothing was written")
    try:
        for part in ("inventories/sites", "deploys", "roles", "recipes", "templates", "probes", "keys"):
            (folder / part).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {error.filename}: {error.strerror}") from None
    for path, text in files.items():
        (folder / path).write_text(text)
        print(f"wrote {folder / path}")
    if not keys:
        print("You have no SSH key in ~/.ssh. The labs need none; for any other site, put a public key in keys/.")
    steps = [
        shlex.join(["cd", str(folder)]),
        "batchyard doctor --fix",
        f"pyinfra inventories/{name}.py deploys/cluster.py",
    ]
    print("Next:", *steps, sep="\n  ")


def doctor(
    fix: Annotated[bool, typer.Option("--fix", help="Install what is lacking, with apt, dnf or Homebrew.")] = False,
    purposes: Annotated[
        list[str] | None,
        typer.Option(
            "--for", help="Only for: ssh, containers, libvirt, lab, backup; or also ec2, openstack, opennebula, tests."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Name what this host lacks, and install it with --fix."""
    from batchyard.providers.needs import ON_REQUEST, PURPOSES, needs_for, obstacles

    for purpose in purposes or ():
        if purpose not in PURPOSES:
            raise InputError(unknown("purpose", purpose, PURPOSES))
    asked = purposes or [purpose for purpose in PURPOSES if purpose not in ON_REQUEST]
    barred = {purpose: " ".join(reasons) for purpose in asked if (reasons := obstacles(purpose))}
    # What this system cannot do is a failure only for one who asks for it by name.
    needs = needs_for(purposes or [purpose for purpose in asked if purpose not in barred])
    if fix:
        _install([need for need in needs if not need.present()])
    checks = [
        {
            "name": need.name,
            "ok": bool(need.present()),
            "detail": f"for {'; '.join(PURPOSES[p] for p in need.purposes if purposes or p not in barred)}",
        }
        for need in needs
    ]
    lines = [f"FAIL  {check['name']} is missing, {check['detail']}" for check in checks if not check["ok"]]
    if purposes:
        checks += [{"name": purpose, "ok": False, "detail": why} for purpose, why in barred.items()]
        lines += [f"FAIL  {why}" for why in barred.values()]
    else:
        show((f"note: not checked for {PURPOSES[purpose]}: {why}" for purpose, why in barred.items()), sys.stderr)
    if json:
        write_json({"checks": checks})
    elif lines:
        show(lines)
        if names := [need.name for need in needs if not (need.source.advice or need.present())]:
            command = " --for ".join(["batchyard doctor --fix", *(purposes or ())])
            print(f"Could not install {listed(names)}." if fix else f"Install {listed(names)} with: {command}")
    else:
        print(f"This host has all {len(checks)} things that batchyard needs.")
    raise typer.Exit(bool(lines))


def _install(needs: list["Need"]) -> None:
    from batchyard.providers.needs import family

    if packages := list(dict.fromkeys(package for need in needs for package in need.source.packages)):
        match family():
            case "debian":
                _install_with_apt(packages)
            case "el9":
                _install_with_dnf(packages, {need.source.repository for need in needs if need.source.repository})
            case "macos":
                _install_with_brew(packages)
    if requirements := [need.pip for need in needs if need.pip]:
        _run(sys.executable, "-m", "pip", "install", "--quiet", *requirements)


def _as_root(manager: str, packages: list[str]) -> list[str]:
    """The words to put before the package manager. Says first what they will be used for."""
    root = ["sudo"] if os.geteuid() else []
    if root and not shutil.which("sudo"):
        raise BatchyardError(f"there is no sudo here. As root, run: {manager} install sudo {' '.join(packages)}")
    print(f"Installing{' with sudo' * len(root)}: {' '.join(packages)}", file=sys.stderr)
    return root


def _install_with_apt(packages: list[str]) -> None:
    if not shutil.which("apt-get"):
        raise BatchyardError(
            "--fix knows apt, dnf on Enterprise Linux 9, and Homebrew on macOS.\n"
            f"Install what Debian calls: {' '.join(packages)}"
        )
    root = _as_root("apt-get", packages)
    apt = [*root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    subprocess.run([*apt, "update"], stdout=sys.stderr)  # an unrelated source may fail; the install will tell
    _run(*apt, "install", "--yes", "--no-install-recommends", *packages)


def _install_with_dnf(packages: list[str], repositories: set[str]) -> None:
    if not shutil.which("dnf"):
        raise BatchyardError(f"there is no dnf here. Install, with CRB and EPEL enabled: {' '.join(packages)}")
    dnf = [*_as_root("dnf", packages), "dnf", "--quiet", "--assumeyes", "--setopt=install_weak_deps=False"]
    enabled = []
    if repositories:  # either needs CRB, as EPEL's packages may depend on it
        listing = subprocess.run([*dnf, "repolist", "--all"], stdout=subprocess.PIPE, text=True).stdout
        enabled = _CRB.findall(listing)[:1]
        if "epel" in repositories:
            if not (epel := _EPEL.findall(listing)[:1]):
                print("Adding the repository EPEL.", file=sys.stderr)
                _run(*dnf, "install", "epel-release", advice="Add EPEL as your vendor describes, and run this again.")
            enabled += epel
    _run(*dnf, *(f"--enablerepo={name}" for name in enabled), "install", *packages)


def _install_with_brew(packages: list[str]) -> None:
    command = ["brew", "install", *packages]
    if not shutil.which("brew"):
        raise BatchyardError(f"there is no Homebrew here. Get it from https://brew.sh, and run: {shlex.join(command)}")
    if not os.geteuid():
        raise BatchyardError("Homebrew does not run as root. Run this again without sudo.")
    print(f"Installing: {' '.join(packages)}", file=sys.stderr)
    _run(*command)


def _run(*command: str, advice: str = "") -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise BatchyardError(f"this failed: {shlex.join(command)}\n{advice}".rstrip())

"""The commands that prepare the controller: a new project, and the programs that it needs."""

import getpass
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from batchyard.cli.context import Json, write_json
from batchyard.cli.display import show
from batchyard.model.errors import BatchyardError, InputError, listed, unknown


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
        for part in ("inventories/sites", "deploys", "roles", "recipes", "templates", "keys"):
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
    fix: Annotated[bool, typer.Option("--fix", help="Install what is lacking, with sudo and apt.")] = False,
    purposes: Annotated[
        list[str] | None,
        typer.Option(
            "--for", help="Only for: ssh, containers, libvirt, lab, backup; or also ec2, openstack, opennebula, tests."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Name what this host lacks, and install it with --fix."""
    from batchyard.providers.needs import ON_REQUEST, PURPOSES, needs_for

    for purpose in purposes or ():
        if purpose not in PURPOSES:
            raise InputError(unknown("purpose", purpose, PURPOSES))
    needs = needs_for(purposes or PURPOSES.keys() - ON_REQUEST)
    if fix and (lacking := [need for need in needs if not need.present()]):
        if packages := list(dict.fromkeys(package for need in lacking for package in need.debian)):
            _install_debian(packages)
        if requirements := [need.pip for need in lacking if need.pip]:
            _run(sys.executable, "-m", "pip", "install", "--quiet", *requirements)
    checks = [
        {
            "name": need.name,
            "ok": bool(need.present()),
            "detail": f"for {'; '.join(PURPOSES[p] for p in need.purposes)}",
        }
        for need in needs
    ]
    missing = [check for check in checks if not check["ok"]]
    if json:
        write_json({"checks": checks})
    elif missing:
        show(f"FAIL  {check['name']} is missing, {check['detail']}" for check in missing)
        print("These could not be installed." if fix else "Install them with: batchyard doctor --fix")
    else:
        print(f"This host has all {len(checks)} things that batchyard needs.")
    raise typer.Exit(bool(missing))


def _install_debian(packages: list[str]) -> None:
    if not shutil.which("apt-get"):
        raise BatchyardError(f"--fix knows only apt. Install what Debian calls: {' '.join(packages)}")
    root = ["sudo"] if os.geteuid() else []
    if root and not shutil.which("sudo"):
        raise BatchyardError(f"there is no sudo here. As root, run: apt-get install sudo {' '.join(packages)}")
    print(f"Installing{' with sudo' * len(root)}: {' '.join(packages)}", file=sys.stderr)
    apt = [*root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    subprocess.run([*apt, "update"], stdout=sys.stderr)  # an unrelated source may fail; the install will tell
    _run(*apt, "install", "--yes", "--no-install-recommends", *packages)


def _run(*command: str) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise BatchyardError(f"this failed: {shlex.join(command)}")

"""Which state of the project this folder holds, and whether it lacks what was last applied."""

import hashlib
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

from batchyard.lifecycle.lock import operator
from batchyard.model.blueprint import Blueprint
from batchyard.model.errors import InputError, listed
from batchyard.model.schema import shown_time
from batchyard.providers.stored import Revision

OVERRIDE = "BATCHYARD_SUPERSEDE"
_FOLDERS = ("keys", "roles", "recipes", "templates", "deploys", "probes")
_REMEMBERED = 50


def _git(folder: Path, *words: str) -> str | None:
    """None if it fails, as outside a clone."""
    if not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *words]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    return None if done.returncode else os.fsdecode(done.stdout)


def _is_input(path: str) -> bool:
    return not re.search(r"(^|/)(\.|__pycache__/)|~$", path)


def _blobs(folder: Path, paths: list[str]) -> dict[str, str]:
    present = [path for path in paths if (folder / path).is_file()]
    hashes = (_git(folder, "hash-object", "--", *present) or "").split() if present else []
    return dict.fromkeys(paths, "") | dict(zip(present, hashes, strict=False))


def _inputs(blueprint: Blueprint) -> list[str]:
    sources = (blueprint.cluster.source, *(site.source for site in blueprint.sites.values()))
    return sorted({*(os.path.relpath(source.file, blueprint.folder) for source in sources), *_FOLDERS})


def digest_of(blueprint: Blueprint) -> str:
    digest = hashlib.sha256()
    for name in _inputs(blueprint):
        top = blueprint.folder / name
        for file in sorted([top, *top.rglob("*")], key=str):
            if _is_input(inside := str(file).removeprefix(str(top))) and file.is_file():
                content = file.read_bytes().replace(b"\r\n", b"\n")
                digest.update(os.fsencode(name + inside) + hashlib.sha256(content).digest())
    return digest.hexdigest()[:12]


def read_revision(blueprint: Blueprint) -> Revision:
    folder, inputs = blueprint.folder, _inputs(blueprint)
    commit, _, prefix = (_git(folder, "rev-parse", "HEAD", "--show-prefix") or "").removesuffix("\n").partition("\n")
    status = _git(folder, "status", "--porcelain", "-z", "-uall", "--no-renames", "--", *inputs) if commit else ""
    changed = [path for row in (status or "").split("\0") if row and _is_input(path := row[3:].removeprefix(prefix))]
    clone = hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{folder.resolve()}")).hexdigest()[:12]
    return Revision(
        digest=digest_of(blueprint),
        commit=commit,
        uncommitted=_blobs(folder, changed),
        clone=clone,
        by=operator(),
        at=time.time(),
    )


def successor(applied: Revision | None, here: Revision) -> Revision:
    """What the record holds once this folder is applied."""
    if not applied:
        return here
    if (applied.digest, applied.commit, applied.uncommitted) == (here.digest, here.commit, here.uncommitted):
        return applied
    earlier = dict.fromkeys((*applied.earlier, applied.digest))
    return here.model_copy(update={"earlier": tuple(earlier)[-_REMEMBERED:]})


def _lack(folder: Path, applied: Revision, here: Revision) -> str:
    """What this folder lacks of the applied revision, and how to get it."""
    if not applied.commit:
        outdated = here.digest != applied.digest and here.digest in applied.earlier and here.clone != applied.clone
        return "This folder holds an earlier state of the project. Get the present one." if outdated else ""
    if not here.commit:
        return f"That was the commit {applied.commit[:12]}, and git finds no clone here; try: git -C {folder} status"
    if here.commit != applied.commit and _git(folder, "merge-base", "--is-ancestor", applied.commit, "HEAD") is None:
        rewritten = here.digest == applied.digest and _git(folder, "rev-list", f"{applied.commit}..HEAD")
        return "" if rewritten else f"This clone lacks the commit {applied.commit[:12]}. Get it with: git pull"
    if here.clone == applied.clone or not applied.uncommitted:
        return ""
    log = _git(
        folder,
        "log",
        "-m",
        "--raw",
        "--no-abbrev",
        "--no-renames",
        "--relative",
        "-z",
        "--format=",
        f"{applied.commit}..HEAD",
    )
    since = {(path, blob.strip("0") and blob) for blob, path in re.findall(r" (\w+) \w\0([^\0]+)", log or "")}
    since |= _blobs(folder, list(applied.uncommitted)).items()
    lacking = [path for path, blob in applied.uncommitted.items() if (path, blob) not in since]
    return f"They had not committed {listed(lacking)}. Have them commit and push, then: git pull" if lacking else ""


def refuse_if_behind(folder: Path, applied: Revision | None, here: Revision) -> None:
    if applied and os.environ.get(OVERRIDE) != applied.digest and (lack := _lack(folder, applied, here)):
        raise InputError(
            f"this project is behind the revision that {applied.by} applied at {shown_time(applied.at)}, "
            f"so nothing was changed.\n{lack}\n"
            f"To discard that revision on purpose, run once with {OVERRIDE}={applied.digest}"
        )

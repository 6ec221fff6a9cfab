"""Finds the probes, and checks the features and requirements that read them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from re import fullmatch

from batchyard.model.blueprint import Profile
from batchyard.model.cluster import Cluster
from batchyard.model.errors import InputError, unknown
from batchyard.model.query import PROBED, Query
from batchyard.model.role import Found
from batchyard.model.schema import MIB, shown_path, shown_size
from batchyard.project.files import shipped

MOST_PROBES = 200
LARGEST = 16 * MIB
_NO_PROGRAMS = (".md", ".txt", ".rst", ".pyc", ".bak", ".orig", ".swp")
# A worker's own attributes, and the words of the ClassAd language. Neither has letter case.
_OF_HTCONDOR = """activity admitted arch batchyardfeatures cpus disk draining error false gpus is isnt kflops loadavg
machine memory microarch mips my name opsys owner parent pool rank requirements start state target true undefined unfit
""".split()  # noqa: SIM905


def _in_folder(folder: Path) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("[!._#]*")):
        is_note = file.name.endswith("~") or file.suffix.lower() in _NO_PROGRAMS or file.stem.upper() == "README"
        if file.is_file() and not is_note:
            files.setdefault(file.stem, []).append(file)
    return files


def probe_files(project: Path) -> dict[str, list[Path]]:
    """By name. The project's own win. Each is checked when it is to run, so a stray file stops nothing else."""
    return _in_folder(shipped("probes")) | _in_folder(project / "probes")


def _program(file: Path, *namesakes: Path) -> bytes:
    if namesakes:
        raise InputError(f"both {shown_path(file)} and {shown_path(namesakes[0])} exist; keep one")
    if not fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", file.stem):
        raise InputError(f"{shown_path(file)}: name a probe with up to 64 letters, digits, - and _")
    if file.stat().st_size > LARGEST:
        raise InputError(f"{shown_path(file)} is past the limit of {shown_size(LARGEST)} for a probe")
    if (data := file.read_bytes()).startswith(b"\x7fELF"):
        return data
    if not (data := data.removeprefix(b"\xef\xbb\xbf")).startswith(b"#!"):
        raise InputError(f"{shown_path(file)} is no program: begin it with a line such as #!/bin/sh")
    return data.replace(b"\r\n", b"\n")


def read_probes(project: Path, only: Collection[str] | None = None) -> dict[str, bytes]:
    chosen = {name: files for name, files in probe_files(project).items() if only is None or name in only}
    if len(chosen) > MOST_PROBES:
        raise InputError(f"{len(chosen)} probes are past the limit of {MOST_PROBES}")
    return {name: _program(*files) for name, files in chosen.items()}


def _checked(text: str, where: str, probes: Collection[str]) -> Query:
    try:
        (query := Query(text)).probes(probes)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return query


def requirements(roles: Mapping[str, Found], project: Path) -> dict[Query, str]:
    found = {}
    for name, (role, source) in roles.items():
        for index, text in enumerate(role.requires):
            where, probes = source.at("requires", index), probe_files(project)
            if (query := _checked(text, where, probes)).words:
                if query.text not in probes:
                    raise InputError(f"{where}: {unknown('probe', query.text, probes)}")
                query = Query(f'{PROBED}["{query.text}"]')
            found[query] = name
    return found


def _refuse_clashes(name: str, where: str, others: Iterable[str], profiles: Sequence[Profile], system: str) -> None:
    if system == "htcondor" and name.lower() in _OF_HTCONDOR:
        raise InputError(f"{where}: HTCondor has its own use for that name")
    if any(other != name and other.lower() == name.lower() for other in others):
        raise InputError(f"{where}: another feature differs from it only in letter case")
    for profile in (profile for profile in profiles if name in profile.features):
        raise InputError(f"{where}: all workers of the pool {profile.pool.name} have a feature of that name already")


def features(cluster: Cluster, profiles: Sequence[Profile], system: str | None, project: Path) -> dict[str, Query]:
    found, probes = {}, probe_files(project) if cluster.features else {}
    for name, text in cluster.features.items():
        where = f"{cluster.source.at()}: features.{name}"
        if not system:
            raise InputError(f"{where}: features are for a batch system, and {cluster.name} has none")
        _refuse_clashes(name, where, cluster.features, [each for each in profiles if each.is_worker], system)
        found[name] = _checked(text, where, probes)
        labels = {"all", *(label for each in profiles for label in (each.pool.name, *each.roles, *each.pool.slots))}
        for word in (word for word in found[name].words if not any(fnmatchcase(label, word) for label in labels)):
            advice = f'; for what that probe finds, write {PROBED}["{word}"]' * (word in probes)
            raise InputError(f"{where}: {unknown('node, pool or role', word, labels)}{advice}")
    return found

"""Finds the cached layer from which a new one takes the least work."""

import json
from dataclasses import dataclass
from pathlib import Path

from batchyard import folders
from batchyard.images import cache
from batchyard.model.resources import Command, Package
from batchyard.model.wanted import Wanted

_CONTENT = "content.json"


@dataclass(frozen=True)
class Kin:
    layer: Path
    packages: frozenset[str]


def _content(base: str, wanted: Wanted) -> dict[str, list[str]]:
    """A file is brought up to date in place. What a command or a repository has left in a layer is there for good."""
    rest = [each for each in wanted.resources.values() if not isinstance(each, Package) or each.phase == "sources"]
    return {
        "same": [base, *sorted(each.fingerprint for each in rest if each.phase == "sources")],
        "kept": [each.fingerprint if isinstance(each, Command) else each.key for each in rest],
        "packages": [package.name for package in wanted.of(Package)],
    }


def describe(key: str, base: str, wanted: Wanted) -> None:
    folders.store(cache.folder(key) / _CONTENT, json.dumps(_content(base, wanted)))


def nearest(base: str, wanted: Wanted) -> Kin | None:
    """It has nothing that is not wanted but packages, and more of those are wanted than not."""
    own, best, most = _content(base, wanted), None, (0, 0)
    for file in sorted(cache.folder("").glob(f"*/{_CONTENT}")):
        other, layer = json.loads(file.read_text()), file.with_name(cache.LAYER)
        if other["same"] == own["same"] and set(other["kept"]) <= set(own["kept"]) and layer.exists():
            packages = frozenset(other["packages"])
            reused = len(packages.intersection(own["packages"]))
            if 2 * reused > len(packages) and (worth := (reused, -len(packages))) > most:
                best, most = Kin(layer, packages), worth
    return best

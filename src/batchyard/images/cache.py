"""The image cache: a folder of plain files for each layer, named by a hash of all that went into it."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from batchyard import folders
from batchyard.tasks import blocking, file_lock

LAYER = "layer.tar"
_ABOUT = "about.json"


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Cached:
    key: str
    description: str
    created: float
    size: int


def folder(key: str) -> Path:
    return folders.cache() / "images" / key


def log(key: str) -> Path:
    return folders.cache() / "logs" / f"{key}.log"


def _lock(key: str) -> Path:
    return folders.cache() / "locks" / key


def ensure(key: str, name: str, description: str, make: Callable[[Path], None]) -> Path:
    """The file, made first if it is not there. `make` writes a draft, so a killed bake leaves nothing that counts."""
    file = folder(key) / name
    if not file.exists():
        with file_lock(_lock(key)):
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                # The lab may still be writing the draft of a run that was killed.
                for stale in file.parent.glob("draft.*"):
                    stale.unlink()
                draft = file.with_name(f"draft.{os.getpid()}")
                try:
                    make(draft)
                    blocking(_flush, draft)
                    if not (about := file.with_name(_ABOUT)).exists():
                        about.write_text(json.dumps({"description": description, "created": time.time()}))
                    draft.rename(file)
                finally:
                    draft.unlink(missing_ok=True)
                    if not any(file.parent.iterdir()):
                        file.parent.rmdir()
    return file


def _flush(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())


def created(key: str) -> float:
    return float(json.loads((folder(key) / _ABOUT).read_text())["created"])


def entries() -> list[Cached]:
    found = []
    for about in folders.cache().glob(f"images/*/{_ABOUT}"):
        size = sum(file.stat().st_size for file in about.parent.iterdir())
        found.append(Cached(about.parent.name, size=size, **json.loads(about.read_text())))
    return sorted(found, key=lambda entry: entry.created)


def delete(keys: Collection[str]) -> None:
    for key in keys:
        with file_lock(_lock(key)):
            shutil.rmtree(folder(key))
            log(key).unlink(missing_ok=True)

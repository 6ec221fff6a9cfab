"""Where batchyard keeps things on the controller."""

import os
from pathlib import Path

import platformdirs


def _from_environment(name: str) -> Path | None:
    return Path(value).expanduser().resolve() if (value := os.environ.get(name)) else None


def home() -> Path:
    """The lab, its key and the files that `ssh` needs."""
    return _from_environment("BATCHYARD_HOME") or platformdirs.user_data_path("batchyard").resolve()


def cache() -> Path:
    """Baked images. Deleting this folder harms no machine."""
    if chosen := _from_environment("BATCHYARD_CACHE"):
        return chosen
    return home() / "cache" if os.environ.get("BATCHYARD_HOME") else platformdirs.user_cache_path("batchyard").resolve()


def store(file: Path, text: str) -> Path:
    """Write by rename, so that no reader sees half of it, even after a power cut."""
    draft = file.with_name(f"{file.name}.{os.getpid()}")
    with draft.open("w") as opened:
        opened.write(text)
        opened.flush()
        os.fsync(opened.fileno())
    return draft.replace(file)


def private(folder: Path) -> Path:
    """The folder, made if need be, closed to other users."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder

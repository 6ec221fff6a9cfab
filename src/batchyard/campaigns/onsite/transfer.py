"""Moves one file under its endpoint's limit, and checks it."""

from __future__ import annotations

import hashlib
import os
import random
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from batchyard.campaigns.onsite.locks import transferring
from batchyard.streams import UnavailableError, chunks

_PAUSES = (0.1, 0.3, 1, 2, 4)

R = TypeVar("R")


class WrongContentError(OSError):
    """The file is not the one that the dataset describes."""


def patiently(source: str, most: int, work: Callable[[], R]) -> R:
    """A server may be busy with readers whom we do not count. The slot is given up during each pause."""
    for pause in _PAUSES:
        try:
            with transferring(source, most):
                return work()
        except (UnavailableError, FileNotFoundError, PermissionError, WrongContentError):
            raise
        except OSError:
            time.sleep(pause * random.uniform(0.5, 1.5))
    with transferring(source, most):
        return work()


def _require_size(found: int, size: int) -> None:
    if size not in (-1, found):
        raise WrongContentError(f"it has {found} bytes, and should have {size}")


def _checked(pieces: Iterable[bytes], size: int, checksum: str) -> Iterator[bytes]:
    kind, _, wanted = checksum.partition(":")
    count, adler, digest = 0, 1, hashlib.new(kind, usedforsecurity=False) if kind not in ("", "adler32") else None
    for piece in pieces:
        count += len(piece)
        if digest:
            digest.update(piece)
        elif kind:
            adler = zlib.adler32(piece, adler)
        yield piece
    _require_size(count, size)
    if kind and (found := digest.hexdigest() if digest else f"{adler:08x}") != wanted:
        raise WrongContentError(f"its {kind} is {found}, and should be {wanted}")


def fetch(source: str, size: int, checksum: str, target: Path, most: int) -> Path:
    def copy() -> None:
        with target.open("wb") as file:
            file.writelines(_checked(chunks(source), size, checksum))

    patiently(source, most, copy)
    target.chmod(0o400)  # no analysis changes it for the next
    return target


def check_in_place(source: str, size: int, checksum: str, most: int) -> Path:
    _require_size(Path(source).stat().st_size, size)
    if checksum:
        patiently(source, most, lambda: sum(map(len, _checked(chunks(source), size, checksum))))
    return Path(source)


def _files_of(path: Path) -> list[Path]:
    return [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def publish(made: Path, draft: Path, output: Path, most: int) -> int:
    """Put a file or a folder in place, whole or not at all. Gives its size."""
    size = sum(file.stat().st_size for file in _files_of(made))
    with transferring(str(draft), most):
        if made.resolve() == draft.resolve():
            pass
        elif made.is_dir():
            shutil.copytree(made, draft)
        else:
            shutil.copyfile(made, draft)
        for file in _files_of(draft):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
    if (copied := sum(file.stat().st_size for file in _files_of(draft))) != size:
        raise OSError(f"only {copied} of its {size} bytes arrived")
    output.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(output)
    return size

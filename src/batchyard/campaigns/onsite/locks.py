"""Locks on a shared file system. The kernel or the file server frees those of a holder that died."""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from batchyard.model.errors import BatchyardError

MOST_TRANSFERS = 1023
OF_THE_CLUSTER = Path("/home/.batchyard-transfers")
_FLOCK = struct.Struct("hhqqi4x")


def lock(file: int, byte: int = 0, *, wait: bool = False) -> bool:
    """It belongs to the open file, so threads exclude each other, and a child can inherit it."""
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0))
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise BatchyardError(f"the shared file system has no locks ({error.strerror}); Lustre needs `flock`") from None
    return True


def is_locked(file: int) -> bool:
    kind: int = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 1, 0)))[0]
    return kind != fcntl.F_UNLCK


@lru_cache(1024)
def _mount_of(folder: Path) -> str:
    real = folder.resolve()
    return str(next((each for each in (real, *real.parents) if each.is_mount()), "/"))


def endpoint_of(source: str) -> str:
    """A server by its name, whatever the protocol, or a file system by where it is mounted."""
    return _mount_of(Path(source).parent) if source.startswith("/") else urlsplit(source).hostname or ""


def _gates() -> int:
    """All users' where the cluster has such a file, and else all of this user's runs share one."""
    if os.access(OF_THE_CLUSTER, os.W_OK):
        return os.open(OF_THE_CLUSTER, os.O_RDWR)
    (own := Path.home() / ".batchyard").mkdir(mode=0o700, exist_ok=True)
    return os.open(own / "transfers", os.O_RDWR | os.O_CREAT, 0o600)


@contextmanager
def transferring(source: str, most: int) -> Iterator[None]:
    """Wait for one of the endpoint's slots, each a byte. Only the first in the queue polls them."""
    queue, file = zlib.crc32(endpoint_of(source).encode()) * (MOST_TRANSFERS + 1), _gates()
    try:
        lock(file, queue, wait=True)
        while not any(lock(file, queue + 1 + slot) for slot in range(most)):
            time.sleep(0.01)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, queue, 1, 0))
        yield
    finally:
        os.close(file)

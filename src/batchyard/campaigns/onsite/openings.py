"""Tells which files a program opens, by inotify. Their times of access would not: many scratch disks keep none."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_IN_OPEN, _IN_ONESHOT = 0x20, 1 << 31
_EVENT = struct.Struct("iIII")


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


@contextmanager
def openings(files: Sequence[Path]) -> Iterator[set[Path]]:
    """When the block has ended, the set holds those that were opened in it."""
    libc, opened = ctypes.CDLL(None, use_errno=True), set[Path]()
    with os.fdopen(_checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)), "rb") as events:
        mask = ctypes.c_uint32(_IN_OPEN | _IN_ONESHOT)
        watched = {_checked(libc.inotify_add_watch(events.fileno(), bytes(file), mask)): file for file in files}
        yield opened
        opened.update(watched[watch] for watch, kind, *_ in _EVENT.iter_unpack(events.read() or b"") if kind & _IN_OPEN)

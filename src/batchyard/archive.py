"""Files as one tar stream, which any node can unpack."""

import tarfile
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(4096)
def _header(name: str, size: int, mode: int) -> bytes:
    """Most are the same for all nodes of a pool."""
    info = tarfile.TarInfo(name)
    info.size, info.mode = size, mode
    return info.tobuf(tarfile.GNU_FORMAT)


def archive(members: Iterable[tuple[str, bytes, int]]) -> bytes:
    """From each file's name, content and mode. All are root's."""
    parts = []
    for name, data, mode in members:
        parts += [_header(name, len(data), mode), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    return b"".join([*parts, bytes(2 * tarfile.BLOCKSIZE)])

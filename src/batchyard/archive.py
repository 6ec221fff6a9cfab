"""Files as one tar stream, which any node can unpack."""

import tarfile
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

_LARGE = 1 << 18


@lru_cache(4096)
def _header(name: str, size: int, mode: int) -> bytes:
    """Most are the same for all nodes of a pool."""
    info = tarfile.TarInfo(name)
    info.size, info.mode = size, mode
    return info.tobuf(tarfile.GNU_FORMAT)


def archive(members: Iterable[tuple[str, bytes, int]]) -> list[bytes]:
    """In pieces, from each file's name, content and mode. All are root's. A large content is not copied."""
    parts = []
    for name, data, mode in members:
        parts += [_header(name, len(data), mode), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    runs = groupby([*parts, bytes(2 * tarfile.BLOCKSIZE)], lambda part: len(part) > _LARGE)
    return [piece for is_large, run in runs for piece in (run if is_large else [b"".join(run)])]

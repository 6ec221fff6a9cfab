"""Files as one tar stream, which any node can unpack."""

import io
import tarfile
from collections.abc import Iterable


def archive(members: Iterable[tuple[str, bytes, int]]) -> bytes:
    """From each file's name, content and mode. All are root's."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, data, mode in members:
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(data), mode
            tar.addfile(info, io.BytesIO(data))
    return stream.getvalue()

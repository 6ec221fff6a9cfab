"""Reads the files that a site supplies, such as an archive or a host's key."""

import hashlib
from pathlib import Path

from batchyard.model.errors import InputError
from batchyard.model.schema import MIB, shown_path, shown_size
from batchyard.model.secret import Supplied

MOST_BYTES = 256 * MIB


class Supplies:
    """A file that is not there counts as empty and is noted, so that a plan can still be shown."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Supplied, bytes] = {}
        self.lacking: list[str] = []

    def content(self, supplied: Supplied) -> bytes:
        if supplied not in self._read:
            self._read[supplied] = self._checked(self._folder / Path(supplied.path).expanduser(), supplied.sha256)
        return self._read[supplied]

    def _checked(self, file: Path, sha256: str) -> bytes:
        try:
            with file.open("rb") as opened:
                data = opened.read(MOST_BYTES + 1) if file.stat().st_size <= MOST_BYTES else None
        except FileNotFoundError:
            self.lacking.append(f"there is no file {shown_path(file)}")
            return b""
        except OSError as error:
            raise InputError(f"cannot read {shown_path(file)}: {error.strerror}") from None
        if not data or len(data) > MOST_BYTES:
            raise InputError(f"{shown_path(file)} must hold from one byte to {shown_size(MOST_BYTES)}")
        if sha256 and (actual := hashlib.sha256(data).hexdigest()) != sha256:
            raise InputError(f"{shown_path(file)} has the SHA-256 sum {actual}, not {sha256}")
        return data

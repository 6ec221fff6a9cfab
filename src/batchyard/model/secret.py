"""Handles for values that recipes may place but never see."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from batchyard.model.errors import InputError

# Random, so that no attribute or template can spell a handle by itself.
_MARK = f"<secret-{os.urandom(8).hex()}:"
_HANDLE = re.compile(_MARK.encode() + rb"([\w.-]+)>")


@dataclass(frozen=True)
class Secret:
    """128 random hex digits, made once per cluster. Use it as a file's content or as a value in a template."""

    name: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_.-]{0,63}", self.name):
            raise InputError(f"{self.name!r} is not a name for a secret: use lower-case letters, digits, - _ and .")

    def __str__(self) -> str:
        return f"{_MARK}{self.name}>"


def secrets_in(content: bytes) -> frozenset[str]:
    return frozenset(name.decode() for name in _HANDLE.findall(content))


def reveal(content: bytes, values: Mapping[str, str]) -> bytes:
    return _HANDLE.sub(lambda handle: values[handle[1].decode()].encode(), content)

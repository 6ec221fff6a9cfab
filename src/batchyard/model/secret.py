"""Handles for values that recipes may place but never see."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, cast, get_args

from batchyard.model.errors import InputError, unknown

# hex: 128 random digits. tls: a PEM key and a certificate that is its own authority.
# ssh-authority: the public key of an SSH authority. ssh-certificate: its signature on this node's host key.
# tls-authority: that certificate alone. tls-key, tls-certificate: this node's own, signed by it.
# wireguard, wireguard-public: the two halves of a key.
Form = Literal[
    "hex",
    "tls",
    "tls-authority",
    "tls-key",
    "tls-certificate",
    "ssh-authority",
    "ssh-certificate",
    "wireguard",
    "wireguard-public",
]

# Random, so that no attribute or template can spell a handle by itself.
_MARK = f"<secret-{os.urandom(8).hex()}:"
_HANDLE = re.compile(_MARK.encode() + rb"([\w.-]+):([\w-]+)>")


@dataclass(frozen=True)
class Secret:
    """A value that is made once per cluster. Use it as a file's content or as a value in a template."""

    name: str
    form: Form = "hex"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_.-]{0,63}", self.name):
            raise InputError(f"{self.name!r} is not a name for a secret: use lower-case letters, digits, - _ and .")
        if self.form not in get_args(Form):
            raise InputError(unknown("form of a secret", str(self.form), get_args(Form)))

    def __str__(self) -> str:
        return f"{_MARK}{self.name}:{self.form}>"

    @property
    def is_public(self) -> bool:
        return self.form.endswith(("-authority", "-certificate", "-public"))


@dataclass(frozen=True)
class Supplied:
    """A file on the controller, as a `File`'s content. One with no checksum is treated as a secret."""

    path: str  # from the project's folder
    sha256: str = ""


def _secret(handle: re.Match[bytes]) -> Secret:
    return Secret(handle[1].decode(), cast(Form, handle[2].decode()))


def secrets_in(content: bytes) -> frozenset[Secret]:
    return frozenset(map(_secret, _HANDLE.finditer(content)))


def reveal(content: bytes, value_of: Callable[[Secret], str]) -> bytes:
    return _HANDLE.sub(lambda handle: value_of(_secret(handle)).encode(), content)

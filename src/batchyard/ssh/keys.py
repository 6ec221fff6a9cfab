"""Key pairs that batchyard makes, and the keys that it logs in with."""

import io
import os
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import paramiko
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from batchyard.model.errors import InputError


@dataclass(frozen=True)
class KeyPair:
    public: str
    private: str = field(repr=False)

    @classmethod
    def generate(cls, *, provisional: bool = False) -> "KeyPair":
        """A provisional host key is of another type, so that sshd can show it beside the machine's lasting one."""
        key = ec.generate_private_key(ec.SECP256R1()) if provisional else Ed25519PrivateKey.generate()
        return cls(
            key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode(),
            key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()).decode(),
        )

    @property
    def kind(self) -> str:
        return "ed25519" if is_lasting(self.public) else "ecdsa"

    def signer(self) -> paramiko.PKey:
        return paramiko.Ed25519Key.from_private_key(io.StringIO(self.private))


def is_lasting(host_key: str) -> bool:
    """Whether it is of the one type that a configured node shows."""
    return host_key.startswith("ssh-ed25519 ")


def public_line(key: paramiko.PKey) -> str:
    return f"{key.get_name()} {key.get_base64()}"


def ensure_key_file(file: Path) -> None:
    """Make a private key, unless there is one. Of two runs that race, both end up with the winner's."""
    if file.exists():
        return
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
        draft.write(KeyPair.generate().private)
        draft.flush()
        os.fsync(draft.fileno())
        try:
            file.hardlink_to(draft.name)
        except FileExistsError:
            return


class Login:
    """Finds the private half of an administrator's key: in the named file, or else in `~/.ssh` or the agent."""

    def __init__(self, file: Path | None, admin_keys: tuple[str, ...] | None = None) -> None:
        self.file = file
        self._accepted = None if admin_keys is None else {" ".join(key.split()[:2]) for key in admin_keys}

    @cached_property
    def _key_from_file(self) -> paramiko.PKey | None:
        for file in [self.file] if self.file else sorted(Path.home().glob(".ssh/id_*")):
            try:
                key = paramiko.PKey.from_path(file)
            except (OSError, ValueError, TypeError, paramiko.SSHException, paramiko.pkey.UnknownKeyType):
                continue  # not a private key, or one with a passphrase, which the agent may hold
            if self._accepts(key):
                return key
        return None

    def _accepts(self, key: paramiko.PKey) -> bool:
        return self._accepted is None or public_line(key) in self._accepted

    def signer(self) -> paramiko.PKey:
        # An agent's connection carries one request at a time, so each login opens its own.
        key = self._key_from_file or next(filter(self._accepts, paramiko.Agent().get_keys()), None)
        if key is None:
            raise InputError(
                f"no private key in {self.file or '~/.ssh'} or in your SSH agent belongs to a public key in keys/.\n"
                'Load yours with ssh-add, or name it as "ssh_key" in the site file.'
            )
        return key

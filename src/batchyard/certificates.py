"""TLS certificates that follow from a secret. The same secret gives the same bytes, so they can be compared."""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_AUTHORITY = x509.Name.from_rfc4514_string("CN=batchyard")
_ALWAYS = datetime(2000, 1, 1), datetime(9999, 12, 31)


def _key(secret: str, purpose: str) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(hashlib.sha256(f"{purpose} {secret}".encode()).digest())


def _private(key: Ed25519PrivateKey) -> str:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


@cache
def authority(secret: str) -> str:
    key = _key(secret, "tls")
    return (
        x509.CertificateBuilder(_AUTHORITY, _AUTHORITY, key.public_key(), 1, *_ALWAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, None)
        .public_bytes(Encoding.PEM)
        .decode()
    )


def authority_with_key(secret: str) -> str:
    return _private(_key(secret, "tls")) + authority(secret)


def host_key(secret: str, names: Sequence[str]) -> str:
    return _private(_key(secret, f"tls {names[0]}"))


def _alternative(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def host_certificate(secret: str, names: Sequence[str]) -> str:
    """Good for a server and for a client."""
    digest = hashlib.sha256(" ".join(names).encode()).hexdigest()[:32]
    subject, key = x509.Name.from_rfc4514_string(f"CN={digest}"), _key(secret, f"tls {names[0]}")
    return (
        x509.CertificateBuilder(_AUTHORITY, subject, key.public_key(), int(digest, 16), *_ALWAYS)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(map(_alternative, names)), critical=False)
        .sign(_key(secret, "tls"), None)
        .public_bytes(Encoding.PEM)
        .decode()
    )

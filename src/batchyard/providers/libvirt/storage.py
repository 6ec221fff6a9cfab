"""Volumes in one libvirt storage pool. All goes through the API, so the hypervisor may be anywhere."""

import hashlib
import io
from collections.abc import Callable
from typing import IO, Any

import libvirt

from batchyard.providers.libvirt import xml
from batchyard.providers.stored import Stored

_CHUNK = 1 << 18


def found(look_up: Any, name: object) -> Any:
    """What a `lookupByName` gives, or None when there is no such thing."""
    try:
        return look_up(name)
    except libvirt.libvirtError as error:
        absent = ("NO_DOMAIN", "NO_NETWORK", "NO_STORAGE_POOL", "NO_STORAGE_VOL")
        if error.get_error_code() in [getattr(libvirt, f"VIR_ERR_{code}") for code in absent]:
            return None
        raise


def set_note(domain: Any, kind: str, stored: Stored) -> None:
    flags = libvirt.VIR_DOMAIN_AFFECT_CONFIG | (libvirt.VIR_DOMAIN_AFFECT_LIVE if domain.isActive() else 0)
    domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, xml.note(kind, stored), "batchyard", xml.NAMESPACE, flags)


class Storage:
    def __init__(self, pool: Any, owner: tuple[int, int] | None) -> None:
        self._pool = pool
        self._owner = owner

    def names(self) -> set[str]:
        """As they are on disk: libvirt's own list misses files that were added or deleted by hand."""
        self._pool.refresh()
        return set(self._pool.listVolumes())

    def path(self, name: str) -> str:
        return str(self._pool.storageVolLookupByName(name).path())

    def size(self, name: str) -> int:
        return int(self._pool.storageVolLookupByName(name).info()[1])

    def exists(self, name: str) -> bool:
        return found(self._pool.storageVolLookupByName, name) is not None

    def create(self, name: str, size: int, form: str = "qcow2", backing: str | None = None) -> str:
        return str(self._pool.createXML(xml.volume(name, size, form, self._owner, backing)).path())

    def resize(self, name: str, size: int) -> None:
        self._pool.storageVolLookupByName(name).resize(size)

    def copy(self, name: str, to: str, source: "Storage | None" = None) -> str:
        """By the host itself. The copy stands alone, without the image that is under the original."""
        original = (source or self)._pool.storageVolLookupByName(name)
        definition = xml.volume(to, original.info()[1], "qcow2" if to.endswith(".qcow2") else "raw", self._owner)
        return str(self._pool.createXMLFrom(definition, original).path())

    def delete(self, name: str) -> None:
        if volume := found(self._pool.storageVolLookupByName, name):
            volume.delete()

    def upload(self, name: str, source: IO[bytes]) -> str:
        size = source.seek(0, io.SEEK_END)
        source.seek(0)
        path = self.create(name, size, "raw")
        stream = self._pool.connect().newStream()
        self._pool.storageVolLookupByName(name).upload(stream, 0, size)
        stream.sendAll(lambda _stream, count, file: file.read(count), source)
        stream.finish()
        return path

    def download(self, name: str, take: Callable[[bytes], object]) -> None:
        stream = self._pool.connect().newStream()
        self._pool.storageVolLookupByName(name).download(stream, 0, 0)
        while chunk := stream.recv(_CHUNK):
            take(chunk)
        stream.finish()

    def sha256(self, name: str) -> str:
        digest = hashlib.sha256()
        self.download(name, digest.update)
        return digest.hexdigest()

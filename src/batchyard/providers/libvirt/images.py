"""Brings each image to each hypervisor once. libvirt cannot rename a volume, so a mark beside each file says that it
arrived whole, and holds its checksum in its name."""

import hashlib
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from batchyard.model.errors import BatchyardError
from batchyard.progress import Progress
from batchyard.providers.libvirt.connection import remote
from batchyard.providers.libvirt.hosts import Hosts
from batchyard.providers.libvirt.hypervisor import Hypervisor
from batchyard.providers.libvirt.names import IMAGE, image_key
from batchyard.providers.libvirt.storage import Storage
from batchyard.providers.protocol import Image
from batchyard.tasks import Once, Semaphore

_MARK = ".whole-"
_LINKED = "linked"  # in place of the checksum of a file that was never copied


def files_of(image: Image) -> dict[str, Path]:
    """Named after their disk: one of another size may be from another day's bake, with another kernel."""
    assert image.disk
    stem = f"{IMAGE}{image.key}.{image.disk.stem}"
    return {
        f"{stem}{file.suffix or f'.{file.name}'}": file for file in (image.disk, image.kernel, image.initrd) if file
    }


def whole(files: Collection[str]) -> dict[str, str]:
    """The files that arrived whole, with their checksums."""
    marks = (mark.partition(_MARK) for mark in files if mark.startswith(IMAGE))
    return {name: checksum for name, _, checksum in marks if checksum and name in files}


class ImagePool:
    """A pool, as a place for images."""

    def __init__(self, host: Hypervisor, repository: str | None = None) -> None:
        self.connection = host.connection
        self._storage = partial(host.storage, repository)
        self._place = f"the repository {repository}" if repository else host.name

    @remote
    def whole(self) -> dict[str, str]:
        return whole(self._storage().names())

    def _cleared(self, name: str) -> Storage:
        storage = self._storage()
        for file in sorted((file for file in storage.names() if file.partition(_MARK)[0] == name), reverse=True):
            storage.delete(file)
        return storage

    @remote
    def mark(self, name: str, checksum: str = _LINKED) -> None:
        (storage := self._storage()).names()
        storage.delete(f"{name}{_MARK}{checksum}")
        storage.create(f"{name}{_MARK}{checksum}", 0, "raw")

    @remote
    def put(self, name: str, source: IO[bytes]) -> None:
        """It is read back before it is marked."""
        source.seek(0)
        checksum = hashlib.file_digest(source, "sha256").hexdigest()  # type: ignore[call-overload]
        (storage := self._cleared(name)).upload(name, source)
        if storage.sha256(name) != checksum:
            storage.delete(name)
            raise BatchyardError(f"{name} was damaged on its way to {self._place}; is its storage full?")
        self.mark(name, checksum)

    @remote
    def get(self, name: str, checksum: str, sink: IO[bytes]) -> None:
        self._storage().download(name, sink.write)
        sink.seek(0)
        if checksum not in (_LINKED, hashlib.file_digest(sink, "sha256").hexdigest()):  # type: ignore[call-overload]
            raise BatchyardError(f"the copy of {name} on {self._place} is damaged")

    @remote
    def is_sound(self, name: str, checksum: str) -> bool:
        return self._storage().sha256(name) == checksum

    @remote
    def clone(self, name: str, source: "ImagePool") -> None:
        """qemu-img lays a disk out anew as it copies, so the copy has a checksum of its own, which is not taken."""
        (theirs := source._storage()).names()
        self._cleared(name).copy(name, name, theirs)
        self.mark(name)


def _link(host: Hypervisor, name: str, file: Path | None) -> bool:
    if is_linked := bool(file and file.exists() and host.link_in(name, file)):
        ImagePool(host).mark(name)
    return is_linked


class Carrier:
    """From the site's repository, else from this machine's cache, else from another hypervisor."""

    def __init__(self, hosts: Hosts, repository: str | None, progress: Progress) -> None:
        self._hosts = hosts
        self._repository = repository
        self._progress = progress
        self._once = Once()
        self._repository_turn = Semaphore()

    def bring(self, host: Hypervisor, files: Mapping[str, Path | None]) -> None:
        def work() -> None:
            with host.pool_turn:
                present = ImagePool(host).whole()
                lacking = {name: file for name, file in files.items() if name not in present}
                if copies := [name for name, file in lacking.items() if not _link(host, name, file)]:
                    self._progress.step(f"image for {host.name}", f"copying {image_key(copies[0])}")
                    for name in copies:
                        file = given if (given := lacking[name]) and given.exists() else None
                        if not self._from_repository(host, name, file):
                            self._put(ImagePool(host), name, file)
                    self._progress.step(f"image for {host.name}", "done", last=True)

        self._once((host.name, *files), work)

    def _from_repository(self, host: Hypervisor, name: str, file: Path | None) -> bool:
        if not self._repository:
            return False
        repository = ImagePool(host, self._repository)

        def stock() -> None:
            if not ((checksum := repository.whole().get(name)) and repository.is_sound(name, checksum)):
                self._put(repository, name, file)

        try:
            with self._repository_turn:
                if name not in repository.whole():
                    self._put(repository, name, file)
                    self._once(name, lambda: None)
                self._once(name, stock)
                ImagePool(host).clone(name, repository)
        except BatchyardError as error:
            self._progress.say(f"The image repository failed, so {host.name} gets a copy from here: {error}")
            return False
        return True

    def _put(self, pool: ImagePool, name: str, file: Path | None) -> None:
        if file:
            with file.open("rb") as source:
                pool.put(name, source)
            return
        for other in self._hosts.answering:
            with tempfile.TemporaryFile(dir="/var/tmp") as kept:
                checksum = None
                with suppress(BatchyardError):  # the next host may have a sound copy
                    if found := (theirs := ImagePool(self._hosts[other])).whole().get(name):
                        theirs.get(name, found, kept)
                        checksum = found
                if checksum:
                    pool.put(name, kept)
                    return
        raise BatchyardError(f"no sound copy of {name} is at hand; bake it anew with: batchyard upgrade --refresh")

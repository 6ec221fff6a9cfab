"""What an image is to be, and the keys under which its layers are cached."""

import hashlib
from dataclasses import dataclass
from functools import cache as memoized
from functools import cached_property
from pathlib import Path

from batchyard.images import cache
from batchyard.model.errors import InputError
from batchyard.model.resources import Build
from batchyard.model.schema import MIB, shown_path
from batchyard.model.site import SiteImage, VendorImage
from batchyard.model.system import System
from batchyard.model.wanted import Wanted
from batchyard.tasks import blocking

SCRIPTS = Path(__file__).parent
BASE_PACKAGES = (
    *("systemd", "systemd-sysv", "udev", "dbus", "kmod", "linux-image-cloud-amd64", "tiny-initramfs", "e2fsprogs"),
    *("openssh-server", "iproute2", "procps", "sudo", "ca-certificates", "netbase", "less", "nano", "rsync"),
)
BASE_FILES = {"boot.sh": "/usr/local/sbin/batchyard-boot", "batchyard-boot.service": "/etc/systemd/system/"}
BASE_SCRIPTS = ("base.sh", "seal.sh")


@memoized
def base_key(system: System, edition: str) -> str:
    texts = [(SCRIPTS / name).read_text() for name in (*BASE_FILES, *BASE_SCRIPTS)]
    return cache.key_of(system.name, BASE_PACKAGES, texts, *([edition] if edition else []))


@dataclass(frozen=True)
class Order:
    """With no `install` the image is naked: the node installs its packages after it boots."""

    system: System
    vendor: SiteImage | None = None
    install: Wanted | None = None
    label: str = ""
    edition: str = ""  # a new one has the same recipes baked again, with the packages of its day

    @cached_property
    def builds(self) -> list[Build]:
        """Each is a layer of its own, which images share whatever else they hold."""
        return list(self.install.of(Build)) if self.install else []

    @cached_property
    def baked(self) -> Wanted | None:
        """What the layer over the base holds."""
        rest = self.install.only(lambda resource: not isinstance(resource, Build)) if self.install else None
        return rest if rest and rest.resources else None

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """Of the base, the baked layer and the builds. The last key names the image."""
        keys = [self.vendor.key if self.vendor else base_key(self.system, self.edition)]
        if self.baked:
            resources = sorted((key, resource.fingerprint) for key, resource in self.baked.resources.items())
            keys.append(cache.key_of(keys[0], resources, sorted(self.baked.watches.items())))
        if self.builds:
            keys += [build.id for build in self.builds]
            keys.append(cache.key_of(keys))
        return tuple(keys)

    def disk_name(self, size: int | None) -> str:
        return "" if not size else "vendor.qcow2" if self.vendor else f"disk-{size // MIB}M.qcow2"


def check_vendor_image(vendor: VendorImage) -> None:
    if (cache.folder(vendor.key) / "vendor.qcow2").exists():
        return
    name = shown_path(vendor.path)
    if not vendor.path.is_file():
        raise InputError(f"there is no image {name}")
    with vendor.path.open("rb") as file:
        header = file.read(16)
        file.seek(0)
        if (actual := blocking(hashlib.file_digest, file, "sha256").hexdigest()) != vendor.sha256:
            raise InputError(f"the image {name} has the SHA-256 sum {actual}, not {vendor.sha256}")
    if header[:4] != b"QFI\xfb" or any(header[8:]):
        raise InputError(f"the image {name} is not a qcow2 disk that stands alone; use qemu-img convert -O qcow2")

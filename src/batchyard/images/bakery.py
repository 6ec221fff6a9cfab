"""Makes the image that a node boots: a base system, and over it a layer with the node's install phase."""

import hashlib
import shlex
import shutil
import uuid
from dataclasses import dataclass
from functools import cache as memoized
from functools import partial
from pathlib import Path

from batchyard.converge import hostapt
from batchyard.converge.probe import probe
from batchyard.converge.stages import install
from batchyard.converge.target import Target
from batchyard.images import cache
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.model.resources import Package
from batchyard.model.schema import GIB, MIB, shown_size
from batchyard.model.site import VendorImage
from batchyard.model.system import System
from batchyard.model.wanted import Wanted
from batchyard.progress import Progress
from batchyard.providers.boot import await_ssh
from batchyard.providers.containers import Containers
from batchyard.providers.lab.client import Lab, free_lab_subnet
from batchyard.providers.protocol import Image, Shape
from batchyard.providers.stored import Record
from batchyard.ssh.keys import KeyPair
from batchyard.ssh.link import Link
from batchyard.tasks import Once, blocking

_HERE = Path(__file__).parent
_BASE_PACKAGES = (
    *("systemd", "systemd-sysv", "udev", "dbus", "kmod", "linux-image-cloud-amd64", "tiny-initramfs", "e2fsprogs"),
    *("openssh-server", "iproute2", "procps", "sudo", "ca-certificates", "netbase", "less", "nano", "rsync"),
)
_BASE_FILES = {"boot.sh": "/usr/local/sbin/batchyard-boot", "batchyard-boot.service": "/etc/systemd/system/"}
_BASE_SCRIPTS = ("base.sh", "seal.sh")


@memoized
def _base_key(system: System) -> str:
    return cache.key_of(
        system.name, _BASE_PACKAGES, [(_HERE / name).read_text() for name in (*_BASE_FILES, *_BASE_SCRIPTS)]
    )


@dataclass(frozen=True)
class Order:
    """What an image is to be. With no `install` it is naked: the node installs its packages after it boots."""

    system: System
    vendor: VendorImage | None = None
    install: Wanted | None = None
    label: str = ""

    @property
    def keys(self) -> tuple[str, ...]:
        """Of each layer, from the base up. The last names the image."""
        base = self.vendor.sha256[:16] if self.vendor else _base_key(self.system)
        if not self.install:
            return (base,)
        resources = sorted((key, resource.fingerprint) for key, resource in self.install.resources.items())
        return base, cache.key_of(base, resources, sorted(self.install.watches.items()))


def check_vendor_image(vendor: VendorImage) -> None:
    if (cache.folder(vendor.sha256[:16]) / "vendor.qcow2").exists():
        return
    if not vendor.path.is_file():
        raise InputError(f"there is no image {vendor.path}")
    with vendor.path.open("rb") as file:
        header = file.read(16)
        file.seek(0)
        if (actual := blocking(hashlib.file_digest, file, "sha256").hexdigest()) != vendor.sha256:
            raise InputError(f"the image {vendor.path} has the SHA-256 sum {actual}, not {vendor.sha256}")
    if header[:4] != b"QFI\xfb" or any(header[8:]):
        raise InputError(
            f"the image {vendor.path} is not a qcow2 disk that stands alone; use qemu-img convert -O qcow2"
        )


class Bakery:
    def __init__(self, lab: Lab, progress: Progress) -> None:
        self._lab = lab
        self._progress = progress
        self._once = Once()

    def image(self, order: Order, disk: int | None) -> Image:
        """The image, from the cache or baked now. VMs need it as a disk of the given size."""
        keys = order.keys
        return self._once((keys, disk), lambda: self._image(order, keys, disk))

    def _image(self, order: Order, keys: tuple[str, ...], size: int | None) -> Image:
        if vendor := order.vendor:
            copy = cache.ensure(keys[0], "vendor.qcow2", vendor.path.name, lambda draft: self._copy(vendor, draft))
            return Image(keys[0], disk=copy)
        bootstrap = partial(self._bootstrap, order.system)
        base = self._once(keys[0], lambda: cache.ensure(keys[0], cache.LAYER, order.system.name, bootstrap))
        layers = [base]
        description = f"{order.system.name} for {order.label}"
        if order.install:
            layers.append(cache.ensure(keys[1], cache.LAYER, description, lambda draft: self._bake(order, base, draft)))
        if size is None:
            return Image(keys[-1], tuple(layers))

        def make_disk(draft: Path) -> None:
            self._begin(subject := f"disk for {order.label}", f"writing a file system of {shown_size(size)}", "libvirt")
            self._lab.run("disk", self._lab.unpack(layers), size, draft)
            self._progress.step(subject, "done", last=True)

        disk = cache.ensure(keys[-1], f"disk-{size // MIB}M.qcow2", description, make_disk)
        return Image(keys[-1], tuple(layers), disk, base.with_name("kernel"), base.with_name("initrd"))

    def _begin(self, subject: str, text: str, purpose: str = "containers") -> None:
        self._lab.start(self._progress, purpose)
        self._progress.step(subject, text)

    def _copy(self, vendor: VendorImage, draft: Path) -> None:
        check_vendor_image(vendor)
        blocking(shutil.copyfile, vendor.path, draft)

    def _bootstrap(self, system: System, draft: Path) -> None:
        self._begin(subject := f"image {system.name}", "fetching the base system; this happens once")
        key = draft.parent.name
        hooks = [f'install -m 644 {shlex.quote(str(_HERE / name))} "$1"{path}' for name, path in _BASE_FILES.items()]
        hooks += [f'chroot "$1" sh <{shlex.quote(str(_HERE / name))}' for name in _BASE_SCRIPTS]
        self._lab.run(
            "bootstrap",
            key,
            draft,
            "--variant=minbase",
            f"--include={','.join(_BASE_PACKAGES)}",
            *(f"--aptopt={option}" for option in hostapt.options()),
            *(f"--customize-hook={hook}" for hook in hooks),
            system.codename,
            key,
            *hostapt.sources(system),
            environment={f"{scheme}_proxy": url for scheme, url in hostapt.proxies().items()},
        )
        self._progress.step(subject, "done", last=True)

    def _bake(self, order: Order, base: Path, draft: Path) -> None:
        """Boot the base in a container, and converge its install phase as any naked node's."""
        assert order.install
        packages = [package.name for package in order.install.of(Package)]
        self._begin(subject := f"image for {order.label}", f"installing {listed(packages, 4) or 'files'}")
        name, node, key = f"_{draft.parent.name}", "builder", KeyPair.generate()
        builder = Containers(name, self._lab)
        builder.release(delete_data=True)
        subnet = free_lab_subnet("10.0.0.0/10", builder.observe().other_subnets.values())
        shape = Shape(node, str(subnet[2]), cpus=1, memory=GIB, disk=GIB)
        try:
            builder.claim(Record(cluster=name, cluster_id=str(uuid.uuid4()), head=node, subnet=subnet), [shape])
            machine = builder.create(shape, Image(base.parent.name, (base,)), [key.public])
            link = Link(f"the {subject}", shape.address, machine.tags.host_key, self._lab, key.signer)
            await_ssh(link, builder, node, seconds=120)
            install(
                Target(link, order.system, disposable=True), order.install, probe(link, order.install), lambda *_: None
            )
            link.script((_HERE / "seal.sh").read_text(), "be sealed")
            link.close()
            builder.export(node, draft)
        except BatchyardError:
            self._progress.step(subject, "failed", last=True)
            raise
        finally:
            builder.release(delete_data=True)
        self._progress.step(subject, "done", last=True)

"""A site: where clusters can run."""

from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from batchyard.model.errors import unknown
from batchyard.model.schema import Schema, Sha256, matching
from batchyard.model.system import SYSTEMS


def _known_system(name: str) -> str:
    if name not in SYSTEMS:
        raise ValueError(unknown("operating system", name, SYSTEMS))
    return name


class VendorImage(Schema):
    """A qcow2 disk that boots its own kernel and runs cloud-init."""

    path: Path
    sha256: Sha256
    os: Annotated[str, AfterValidator(_known_system)] = "debian-12"


class Site(Schema):
    provider: Literal["lab", "containers", "libvirt"]
    uri: str | None = None
    subnet: IPv4Network | None = None
    nat: bool = True
    storage_pool: str = "default"
    gateway: Annotated[str, matching(r"\w[\w.@:/\[\]%-]*", "an SSH destination such as user@host")] | None = None
    ssh_key: Path | None = None
    image: str = "debian-12"
    images: dict[str, VendorImage] = Field(default_factory=dict)
    bake: bool = True
    boot_timeout: int = Field(default=180, ge=1)
    attributes: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fits_provider(self) -> Self:
        if self.embedded:
            for key in sorted(self.model_fields_set & {"uri", "nat", "storage_pool", "gateway", "ssh_key"}):
                raise ValueError(f'the key "{key}" is for "provider: libvirt", not for "{self.provider}"')
        elif not (self.uri and self.subnet):
            raise ValueError('"provider: libvirt" needs the keys "uri" and "subnet"')
        if self.provider == "containers" and self.images:
            raise ValueError('containers cannot boot the disks under "images"; use "provider: lab"')
        return self

    @property
    def embedded(self) -> bool:
        return self.provider != "libvirt"

    @property
    def routed(self) -> bool:
        """Whether nodes have a way out of their subnet."""
        return self.nat and not self.embedded


BUILT_IN_SITES = ("lab", "containers")

"""What the site files of all clouds have in common."""

import hashlib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from batchyard.model.errors import InputError, unknown
from batchyard.model.schema import Duration, Line
from batchyard.model.site import RemoteSite, SiteImage


class CloudImage(SiteImage):
    """An image at the cloud that runs cloud-init."""

    id: Line

    @model_validator(mode="before")
    @classmethod
    def _has_an_id(cls, data: Any) -> Any:
        if isinstance(data, str | int):
            raise ValueError(f"say which system it is too: {{id: {data}, os: debian-12}}")
        return data

    @property
    def key(self) -> str:
        return hashlib.sha256(self.id.encode()).hexdigest()[:16]


class CloudSite(RemoteSite):
    network: Line
    images: Mapping[str, CloudImage] = Field(default_factory=dict)
    flavours: tuple[Line, ...] = ()
    public: bool | None = None
    containers: bool = False
    boot_timeout: Duration = Field(default=600, gt=0)

    @model_validator(mode="after")
    def _has_a_way_in(self) -> Self:
        if self.subnet or self.addresses:
            raise ValueError('the cloud gives out the addresses, so "subnet" and "addresses" do not apply')
        if not (self.ssh_from or self.gateway):
            raise ValueError(
                'nobody could reach the nodes: list your own networks under "ssh_from", such as [192.0.2.0/24]'
            )
        return self

    @property
    def is_public(self) -> bool:
        return not self.gateway if self.public is None else self.public

    @property
    def has_gpus(self) -> bool:
        return bool(self.flavours)

    @property
    def has_containers(self) -> bool:
        return self.containers

    def image_named(self, name: str, where: str) -> CloudImage:
        if name not in self.images:
            raise InputError(f"{where}: {unknown('image', name, self.images)}. Add it to {self.source.at('images')}")
        return self.images[name]

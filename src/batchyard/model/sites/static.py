"""A site of machines that exist already."""

from collections import Counter
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from batchyard.model.errors import InputError, unknown
from batchyard.model.keys import PublicKey
from batchyard.model.resources import ACCOUNT
from batchyard.model.schema import Line, Name, Schema, matching
from batchyard.model.site import RemoteSite, SiteImage
from batchyard.model.sites.hypervisors import Uri
from batchyard.model.system import SYSTEMS

Account = Annotated[str, matching(ACCOUNT, "a user name")]
NodeName = Annotated[str, matching(r"[a-z][a-z0-9-]*-[1-9]\d*", "a node's name, such as worker-1")]


class Existing(Schema):
    address: IPv4Address
    user: Account | None = None
    host_key: PublicKey | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_address(cls, data: Any) -> Any:
        return {"address": data} if isinstance(data, str) else data


class Discovery(Schema):
    """Running libvirt domains whose names match a pool's pattern are its machines."""

    uri: Uri
    pools: dict[Name, Line]


class StaticSite(RemoteSite):
    driver = "batchyard.providers.static.provider:Static"
    borrows = True

    user: Account = "root"
    machines: dict[NodeName, Existing] = Field(default_factory=dict)
    discover: Discovery | None = None
    containers: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.subnet and (self.machines or self.discover)):
            raise ValueError('"provider: static" needs the key "subnet", and "machines" or "discover"')
        if self.images or self.addresses:
            raise ValueError(
                'existing machines keep their system and address, so "images" and "addresses" do not apply'
            )
        return self

    @field_validator("machines")
    @classmethod
    def _addresses_differ(cls, machines: dict[str, Existing], known: ValidationInfo) -> dict[str, Existing]:
        for address, times in Counter(machine.address for machine in machines.values()).items():
            if times > 1:
                raise ValueError(f"{address} stands twice")
            if (subnet := known.data.get("subnet")) and address not in subnet:
                raise ValueError(f"{address} is not in {subnet}")
        return machines

    @property
    def has_containers(self) -> bool:
        return self.containers

    def fellows(self, subnet: IPv4Network) -> tuple[str, ...]:
        return (str(subnet),) if self.discover else tuple(str(machine.address) for machine in self.machines.values())

    def image_named(self, name: str, where: str) -> SiteImage:
        if name not in SYSTEMS:
            raise InputError(f"{where}: {unknown('operating system', name, SYSTEMS)}")
        return SiteImage(os=name)

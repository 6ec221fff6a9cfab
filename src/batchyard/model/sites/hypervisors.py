"""Sites of libvirt hosts, and the lab's."""

from collections import Counter
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from batchyard.model import layout
from batchyard.model.schema import Schema, Size, matching
from batchyard.model.site import RemoteSite, Site, VendorImage

Uri = Annotated[
    str, matching(r"(qemu|test)(\+[a-z0-9]+)?://[^\s/]*/\S+", "a libvirt URI such as qemu+ssh://host/system")
]
HostLabel = Annotated[str, matching(r"[\w][\w.:-]{0,252}", "a hypervisor's name")]
Interface = Annotated[str, matching(r"[A-Za-z0-9][\w.-]{0,14}", "the name of a network interface")]
MOST_HYPERVISORS = 500
_SDK = ("libvirt", "libvirt-python; install it with: batchyard doctor --fix")


class Overcommit(Schema):
    """How much may be promised to guests, for each unit that a host has."""

    cpus: float = Field(default=4, gt=0)
    memory: float = Field(default=1, gt=0)
    disk: float = Field(default=2, gt=0)


class Host(Schema):
    uri: Uri
    name: HostLabel = "localhost"
    migration_address: HostLabel | None = None
    storage_pool: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_by_uri(cls, data: Any) -> Any:
        data = {"uri": data} if isinstance(data, str) else data
        if isinstance(data, Mapping) and isinstance(uri := data.get("uri"), str):
            return {"name": urlsplit(uri).hostname or "localhost", **data}
        return data

    @property
    def address(self) -> str:
        """Where other hypervisors reach it."""
        return self.migration_address or urlsplit(self.uri).hostname or self.name

    @property
    def ssh(self) -> str | None:
        """The destination, if libvirt goes there by SSH."""
        parts = urlsplit(self.uri)
        return f"ssh://{parts.netloc}" if parts.scheme.endswith(("ssh", "ssh2")) else None


class HypervisorSite(Site):
    places = True
    needs = _SDK

    images: Mapping[str, VendorImage] = Field(default_factory=dict)
    placement: Literal["spread", "pack"] = "spread"
    overcommit: Overcommit = Overcommit()
    reserved_memory: Size = Field(default="1G")  # type: ignore[assignment]
    shared_storage: bool = False


class LabSite(HypervisorSite):
    driver = "batchyard.providers.lab.machines:LabMachines"
    embedded = True

    hypervisors: int = Field(default=1, ge=1, le=16)
    # Its disks are thin and its guests mostly idle.
    overcommit: Overcommit = Overcommit(cpus=1024, disk=1024)


class ContainerSite(Site):
    driver = "batchyard.providers.containers:Containers"
    embedded = True
    places = True  # so that any inventory can be tried

    @model_validator(mode="before")
    @classmethod
    def _no_disks(cls, data: Any) -> Any:
        if data.get("images"):
            raise ValueError('containers cannot boot the disks under "images"; use "provider: lab"')
        return data

    @property
    def has_containers(self) -> bool:
        return True


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class LibvirtSite(HypervisorSite, RemoteSite):
    driver = "batchyard.providers.libvirt.remote:Libvirt"

    uri: Uri | None = None
    hypervisors: Annotated[tuple[Host, ...], BeforeValidator(_listed)] = Field(default=(), max_length=MOST_HYPERVISORS)
    storage_pool: str = "default"
    image_repository: str | None = None
    bridge: Interface | None = None
    network: str | None = None
    router: IPv4Address | None = None
    nat: bool = True
    migration_tls: bool = True

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.uri) == bool(self.hypervisors):
            raise ValueError('"provider: libvirt" needs one of the keys "uri" and "hypervisors"')
        if not self.subnet:
            raise ValueError('the key "subnet" is missing')
        for key in ("name", "uri"):
            if twice := [text for text, times in Counter(getattr(h, key) for h in self.hosts).items() if times > 1]:
                raise ValueError(f'two hypervisors have the {key} "{twice[0]}"')
        if self.bridge and self.network:
            raise ValueError('choose one of "bridge" and "network"')
        if self.is_managed and len(self.hosts) > 1:
            raise ValueError('guests on several hypervisors need one network: name the "bridge" that each host has')
        if self.is_managed and self.router:
            raise ValueError('"router" is for a "bridge" or a "network"; else the hypervisor is the router')
        if not (self.is_managed or self.addresses):
            raise ValueError('other machines share that network, so say which "addresses" are yours: FIRST-LAST')
        if self.router and self.subnet and self.router not in self.subnet:
            raise ValueError(f"the router {self.router} is not in the subnet {self.subnet}")
        router = self.router or (layout.router(self.subnet) if self.is_managed else None)
        if router and self.addresses and self.addresses.first <= router <= self.addresses.last:
            raise ValueError(f"the addresses {self.addresses} include the router's, {router}")
        return self

    @property
    def hosts(self) -> tuple[Host, ...]:
        return self.hypervisors or (Host.model_validate(self.uri),)

    @property
    def is_managed(self) -> bool:
        """Whether each cluster gets a libvirt network of its own."""
        return not (self.bridge or self.network)

    def resolver(self, subnet: IPv4Network) -> str | None:
        router = layout.router(subnet) if self.is_managed and self.nat else self.router
        return str(router) if router else None

"""Sites of libvirt hosts, and the lab's."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from batchyard.model import layout
from batchyard.model.schema import Line, Schema, Size, Source, matching
from batchyard.model.site import RemoteSite, VendorImage
from batchyard.model.sites.policies import MOST_POLICIES, Policy, Terms, check_policies
from batchyard.model.wiring import Interface, WiredSite

Uri = Annotated[
    Line,
    matching(
        r"(qemu|test)(\+[a-z0-9]+)?://([\w\[][\w.@:\[\]%-]*)?/\S+", "a libvirt URI such as qemu+ssh://host/system"
    ),
]
HostLabel = Annotated[str, matching(r"[\w][\w.:-]{0,252}", "a hypervisor's name")]
PciAddress = Annotated[
    str,
    matching(r"([0-9a-fA-F]{4}:)?[0-9a-fA-F]{2}:[01][0-9a-fA-F]\.[0-7]", "a PCI address such as 0000:3b:00.0"),
    AfterValidator(lambda text: f"0000:{text}".lower()[-12:]),
]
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
    storage_pool: Line | None = None
    gpus: tuple[PciAddress, ...] = ()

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


class HypervisorSite(WiredSite):
    places = True
    needs = _SDK

    images: Mapping[str, VendorImage] = Field(default_factory=dict)
    placement: Literal["spread", "pack"] = "spread"
    overcommit: Overcommit = Overcommit()
    reserved_memory: Size = Field(default="1G")  # type: ignore[assignment]
    shared_storage: bool = False
    policies: tuple[Policy, ...] = Field(default=(), max_length=MOST_POLICIES)
    leases: Terms = Terms()

    @property
    @abstractmethod
    def host_names(self) -> list[str]: ...

    @cached_property
    def lent(self) -> Mapping[str, list[Policy]]:
        """The hosts that have policies. Only leased nodes go there."""
        found = {host: [policy for policy in self.policies if policy.covers(host)] for host in self.host_names}
        return {host: policies for host, policies in found.items() if policies}

    def declared_as(self, name: str, source: Source) -> Self:
        check_policies(self.policies, self.host_names, source.at)
        return super().declared_as(name, source)

    def gpus_of(self, host: str) -> tuple[str, ...]:
        return ()


class LabSite(HypervisorSite):
    driver = "batchyard.providers.lab.machines:LabMachines"
    embedded = True

    hypervisors: int = Field(default=1, ge=1, le=16)
    # Its disks are thin and its guests mostly idle.
    overcommit: Overcommit = Overcommit(cpus=1024, disk=1024)

    @model_validator(mode="after")
    def _fits_the_lab(self) -> Self:
        if self.vlan:
            raise ValueError('the lab\'s own end has no VLAN; give "vlan" to one of the "interfaces"')
        if self.hypervisors > 1 and (self.mtu or any(each.bridge or each.mtu for each in self.interfaces.values())):
            raise ValueError('a lab of several hypervisors has one wire, with no "mtu" and no further "bridge"')
        if self.policies and self.hypervisors == 1:
            raise ValueError('"policies" are for a lab of several "hypervisors"')
        return self

    @property
    def host_names(self) -> list[str]:
        return [f"hv{number}" for number in range(1, self.hypervisors + 1)]


class ContainerSite(WiredSite):
    driver = "batchyard.providers.containers:Containers"
    embedded = True
    places = True  # so that any inventory can be tried

    @model_validator(mode="before")
    @classmethod
    def _no_disks(cls, data: Any) -> Any:
        if data.get("images"):
            raise ValueError('containers cannot boot the disks under "images"; use "provider: lab"')
        if wired := [key for key in ("vlan", "mtu", "interfaces") if data.get(key)]:
            raise ValueError(f'containers have one plain interface; for "{wired[0]}", use "provider: lab"')
        return data

    @property
    def has_containers(self) -> bool:
        return True


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class LibvirtSite(HypervisorSite, RemoteSite):
    driver = "batchyard.providers.libvirt.site:Libvirt"

    uri: Uri | None = None
    hypervisors: Annotated[tuple[Host, ...], BeforeValidator(_listed)] = Field(default=(), max_length=MOST_HYPERVISORS)
    storage_pool: Line = "default"
    image_repository: Line | None = None
    bridge: Interface | None = None
    network: Line | None = None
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
        if self.is_managed and self.vlan:
            raise ValueError('"vlan" is for a "bridge" or a "network" that carries it tagged')
        if not (self.is_managed or self.router or all(self.routes.values())):
            raise ValueError('a route that names no router needs the key "router"')
        for name in (name for name, extra in self.interfaces.items() if not extra.addresses):
            raise ValueError(f'other machines share the network of "{name}", so say which "addresses" are yours')
        if not (self.is_managed or self.addresses):
            raise ValueError('other machines share that network, so say which "addresses" are yours: FIRST-LAST')
        if self.router and self.subnet and self.router not in self.subnet:
            raise ValueError(f"the router {self.router} is not in the subnet {self.subnet}")
        router = self.router or (layout.router(self.subnet) if self.is_managed else None)
        if router and self.addresses and self.addresses.first <= router <= self.addresses.last:
            raise ValueError(f"the addresses {self.addresses} include the router's, {router}")
        for host in self.hosts:
            if urlsplit(host.uri).hostname and not host.ssh and host.name in self.lent:
                raise ValueError(
                    f"libvirt does not tell all of a host's load, so for its policy {host.name} needs qemu+ssh"
                )
        return self

    @property
    def host_names(self) -> list[str]:
        return [host.name for host in self.hosts]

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

    def first_hop(self, subnet: IPv4Network) -> IPv4Address:
        return self.router or layout.router(subnet)

    def operators(self, subnet: IPv4Network) -> tuple[IPv4Network, ...]:
        hypervisor = (IPv4Network(layout.router(subnet)),) if self.is_managed else ()
        return (*hypervisor, *super().operators(subnet))

    def gpus_of(self, host: str) -> tuple[str, ...]:
        return next((tuple(dict.fromkeys(each.gpus)) for each in self.hosts if each.name == host), ())

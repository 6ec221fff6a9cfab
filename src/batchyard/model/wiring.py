"""The network interfaces of the machines that batchyard makes itself."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import Annotated, Self

from pydantic import Field, model_validator

from batchyard.model import layout
from batchyard.model.errors import InputError
from batchyard.model.layout import Network, Span, Subnet
from batchyard.model.schema import Name, Schema, matching
from batchyard.model.site import Site

Interface = Annotated[str, matching(r"[A-Za-z0-9][\w.-]{0,14}", "the name of a network interface")]
Vlan = Annotated[int, Field(ge=1, le=4094)]
Mtu = Annotated[int, Field(ge=1280, le=9216)]


class Extra(Schema):
    """A further network. With no bridge of its own it is a VLAN on the first one."""

    subnet: Subnet
    addresses: Span | None = None
    bridge: Interface | None = None
    vlan: Vlan | None = None
    mtu: Mtu | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.bridge or self.vlan):
            raise ValueError('a further interface needs a "bridge", a "vlan" or both')
        if self.addresses and not all(end in self.subnet for end in self.addresses):
            raise ValueError(f"{self.addresses} are not all in the subnet {self.subnet}")
        return self

    @property
    def span(self) -> Span:
        return self.addresses or layout.usable(self.subnet)


@dataclass(frozen=True)
class Leg:
    """A machine's address in one network."""

    address: IPv4Interface
    vlan: int | None = None
    mtu: int | None = None


@dataclass(frozen=True)
class Card:
    bridge: str  # empty for the first card
    legs: tuple[Leg, ...]

    @property
    def mac(self) -> str:
        return layout.mac_address(str(self.legs[0].address.ip))

    @property
    def mtu(self) -> int | None:
        return max(leg.mtu or 1500 for leg in self.legs) if any(leg.mtu for leg in self.legs) else None


class WiredSite(Site):
    """A machine gets all this when it is made, so a change is an upgrade."""

    vlan: Vlan | None = None
    mtu: Mtu | None = None
    interfaces: Mapping[Name, Extra] = Field(default_factory=dict, max_length=8)
    routes: Mapping[Network, IPv4Address | None] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _networks_differ(self) -> Self:
        wires, subnets = [(None, self.vlan)], [self.subnet] if self.subnet else []
        for name, extra in self.interfaces.items():
            if (wire := (extra.bridge, extra.vlan)) in wires or any(map(extra.subnet.overlaps, subnets)):
                raise ValueError(f'the interface "{name}" has the wire or the subnet of another')
            wires.append(wire)  # type: ignore[arg-type]
            subnets.append(extra.subnet)
        for network, via in self.routes.items():
            if via and not any(via in subnet for subnet in subnets):
                raise ValueError(f"the route to {network} goes by {via}, which is in none of the site's subnets")
        return self

    @property
    def wiring(self) -> str:
        if not (self.vlan or self.mtu or self.interfaces or self.routes):
            return ""
        digest = hashlib.sha256(repr((self.mtu, sorted(self.interfaces.items()), self.routes)).encode()).hexdigest()
        return f"{self.vlan or ''}/{digest[:8]}"

    def fellows(self, subnet: IPv4Network) -> tuple[str, ...]:
        return (str(self.span(subnet)), *(str(extra.span) for extra in self.interfaces.values()))

    def further_addresses(self, address: str, subnet: IPv4Network) -> dict[str, IPv4Address]:
        """In each further network, a node has the place that it has in the first."""
        place = int(IPv4Address(address)) - int(self.span(subnet).first)
        for name, extra in self.interfaces.items():
            if not 0 <= place < extra.span.size:
                raise InputError(
                    f"{self.source.at('interfaces', name)}: {extra.span} has no address to match {address}"
                )
        return {name: extra.span.first + place for name, extra in self.interfaces.items()}

    def cards(self, address: str, subnet: IPv4Network) -> list[Card]:
        legs = {"": [Leg(IPv4Interface((address, subnet.prefixlen)), self.vlan, self.mtu)]}
        for name, own in self.further_addresses(address, subnet).items():
            extra = self.interfaces[name]
            leg = Leg(IPv4Interface((own, extra.subnet.prefixlen)), extra.vlan, extra.mtu)
            legs.setdefault(extra.bridge or "", []).append(leg)
        return [Card(bridge, tuple(own)) for bridge, own in legs.items()]

    def first_hop(self, subnet: IPv4Network) -> IPv4Address:
        return layout.router(subnet)

    def ways(self, subnet: IPv4Network) -> dict[str, str]:
        """The routes. One that names no router goes by the site's."""
        return {str(network): str(via or self.first_hop(subnet)) for network, via in self.routes.items()}

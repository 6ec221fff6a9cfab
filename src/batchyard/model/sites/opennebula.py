"""An OpenNebula site."""

import re
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from batchyard.model.schema import Duration, Line, matching
from batchyard.model.sites.cloud import CloudSite

_OURS = {"NAME", "CPU", "VCPU", "MEMORY", "DISK", "NIC", "NIC_ALIAS", "NIC_DEFAULT", "CONTEXT", "BATCHYARD"}
_Key = Annotated[str, matching(r"[A-Z][A-Z0-9_]*", "an attribute's name in capitals, such as CPU_MODEL")]
# oned stores each value in a CDATA section, and escapes nothing.
_Value = Annotated[Line, matching(r"(?!.*\]\]>).*", 'a text without "]]>", which OpenNebula cannot store')]


def checked_url(url: str) -> str:
    """The message leaves the URL out, since it may hold a password."""
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w.~%/-]*)?", url):
        raise ValueError("must be a URL with no login in it, such as https://one.example.org/RPC2")
    return url


class OpenNebulaSite(CloudSite):
    driver = "batchyard.providers.opennebula.platform:OpenNebula"
    needs = ("pyone", "pyone; install it with: batchyard doctor --fix --for opennebula")

    url: Annotated[str, AfterValidator(checked_url)] | None = None
    datastore: Line
    public_network: Line | None = None
    dns: IPv4Address | None = None
    unfiltered: bool = False
    pending_timeout: Duration = Field(default="2m", gt=0)  # type: ignore[assignment]
    template: Mapping[_Key, _Value | Mapping[_Key, _Value]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fits_opennebula(self) -> Self:
        if self.flavours:
            raise ValueError('OpenNebula makes machines of any size, so "flavours" does not apply')
        if self.public and not self.public_network:
            raise ValueError('a public address needs "public_network", the network that it comes from')
        if ours := sorted(_OURS.intersection(self.template)):
            raise ValueError(f'batchyard sets {", ".join(ours)} itself, so "template" cannot')
        return self

    @property
    def is_public(self) -> bool:
        return bool(self.public_network) and self.public is not False

    def resolver(self, subnet: IPv4Network) -> str | None:
        return str(self.dns) if self.dns else None

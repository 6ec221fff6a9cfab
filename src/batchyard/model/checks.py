"""What must be true of a working node, beyond its resources."""

from dataclasses import dataclass
from ipaddress import IPv4Network
from typing import Literal

from batchyard.model.errors import InputError
from batchyard.model.layout import port_range

ANYBODY = (IPv4Network("0.0.0.0/0"),)
Transport = Literal["tcp", "udp"]


@dataclass(frozen=True)
class Listening:
    """A TCP port. `up` waits for it after starting the recipe's services. Unless `local`, members may reach it."""

    port: int
    local: bool = False


@dataclass(frozen=True)
class Port:
    """An opening in the node's firewall, for members and for `guests`. `ports` is a number or "FIRST-LAST".

    With `exact`, the node keeps a list of the members' addresses: for a daemon that cannot tell who calls.
    """

    ports: int | str
    protocol: Transport = "tcp"
    guests: tuple[IPv4Network, ...] = ()
    exact: bool = False
    purpose: str = ""

    def __post_init__(self) -> None:
        try:
            vars(self).update(ports=port_range(self.ports), guests=tuple(map(IPv4Network, self.guests)))
        except ValueError as error:
            raise InputError(str(error)) from None
        if self.protocol not in ("tcp", "udp"):
            raise InputError(f'{self.protocol!r} is neither "tcp" nor "udp"')


@dataclass(frozen=True)
class Reserved:
    """A daemon's TCP port, from which no user may answer: any could listen there while the daemon restarts.

    It is not for a server in the kernel, whose sockets may get a user's uid.
    """

    port: int
    account: str = ""  # the daemon's, if its uid is as high as a user's


@dataclass(frozen=True)
class Uncallable:
    """A TCP port of other nodes that no user may call from this one, as its server believes this address."""

    port: int


PortRule = Port | Reserved | Uncallable


@dataclass(frozen=True)
class Reaches:
    """A server outside the cluster that the node calls. `site check` lists it for the site's firewall."""

    host: str
    ports: int | str
    purpose: str
    protocol: str = "tcp"


@dataclass(frozen=True)
class Vetting:
    """The head runs this before any node gets a new account. It reads rows `user|group|former NAME NUMBER`, and
    prints why some must not be. The head has only its recipe's files by then, and the recipes that it `needs`.
    """

    command: str
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Succeeds:
    """A read-only shell command that `verify` runs."""

    name: str
    command: str


@dataclass(frozen=True)
class Roster:
    """A server must know these nodes: the command prints the names that it knows. `up` waits for that."""

    name: str
    command: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Page:
    """A web page on the node's loopback, for `batchyard open`."""

    name: str
    port: int
    path: str


Check = Listening | PortRule | Reaches | Vetting | Succeeds | Roster | Page

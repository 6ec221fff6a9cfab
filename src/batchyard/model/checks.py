"""What must be true of a working node, beyond its resources."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Listening:
    """A TCP port. `up` waits for it after starting the recipe's services."""

    port: int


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


Check = Listening | Succeeds | Roster | Page

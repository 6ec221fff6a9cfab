"""What a cloud holds, in terms that fit them all."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from typing import Literal

from batchyard.model.errors import BatchyardError, InputError, listed, unknown
from batchyard.model.schema import shown_size
from batchyard.providers.protocol import Entry, NoRoomError, Shape, SiteUnreachableError
from batchyard.providers.stored import Tags

PREFIX = "batchyard:"
OWNER, NODE, VOLUME, IMAGE = (PREFIX + key for key in ("cluster_id", "node", "volume", "image"))
SSH_FROM = Entry(
    "ssh_from", None, "Your own networks. Only these reach SSH, and nothing else is open.", ["192.0.2.0/24"]
)

Labels = Mapping[str, str]


class QuotaError(NoRoomError):
    """The cloud has no room, by the account's quota or its own capacity."""


class NoCredentialsError(SiteUnreachableError):
    """None were found, so the cloud was not asked."""


class LostReplyError(BatchyardError):
    """The request may or may not have been carried out."""


@dataclass(frozen=True)
class Instance:
    id: str
    labels: Labels
    # changing: on its way to being stopped or gone. It may still run jobs.
    state: Literal["running", "stopped", "changing"]
    host: str = ""


@dataclass(frozen=True)
class Port:
    """A node's address. It outlives the node's machines, so that no other tenant gets it in between."""

    id: str
    node: str
    address: str
    instance: str = ""  # that it is attached to
    public: str | None = None


@dataclass(frozen=True)
class Volume:
    id: str
    node: str
    name: str
    size: int
    devices: tuple[str, ...] = ()  # the paths under which a guest may find it


@dataclass(frozen=True)
class Flavour:
    id: str
    name: str
    cpus: int
    memory: int


@dataclass(frozen=True)
class Room:
    """What is left of the quota. None is no limit, or none that the account may see."""

    instances: int | None = None
    cpus: int | None = None
    memory: int | None = None
    storage: int | None = None
    public_addresses: int | None = None


@dataclass(frozen=True)
class Rule:
    """What comes in, besides all traffic between the members."""

    protocol: Literal["tcp", "udp", "all"]
    port: int | None
    source: IPv4Network


@dataclass(frozen=True)
class Launch:
    name: str
    labels: Labels
    token: str  # the same for each try to make this one machine
    image: str
    flavour: Flavour
    disk: int
    port: Port
    volumes: Sequence[Volume] = ()
    user_data: str = field(default="", repr=False)


def labels_of(tags: Tags) -> dict[str, str]:
    """One for each field, since clouds allow 255 characters in each."""
    fields = tags.model_dump(mode="json")
    return {PREFIX + key: value if isinstance(value, str) else json.dumps(value) for key, value in fields.items()}


def tags_of(instance: Instance) -> Tags:
    fields: dict[str, object] = {}
    for key, about in Tags.model_fields.items():
        if (text := instance.labels.get(PREFIX + key)) is not None:
            try:
                fields[key] = text if about.annotation is str else json.loads(text)
            except ValueError:
                fields[key] = text
    return Tags.read(json.dumps(fields), f"the instance {instance.id}")


def choose_flavour(shape: Shape, flavours: Iterable[Flavour], allowed: Sequence[str], where: str) -> Flavour:
    """The smallest that is large enough. Among equals, the first."""
    by_name = {flavour.name: flavour for flavour in flavours}
    for name in allowed:
        if name not in by_name:
            raise InputError(f"{where}: {unknown('flavour', name, by_name)}")
    choices = [by_name[name] for name in allowed or by_name]
    if fitting := [each for each in choices if each.cpus >= shape.cpus and each.memory >= shape.memory]:
        return min(fitting, key=lambda flavour: (flavour.cpus, flavour.memory))
    raise InputError(
        f"{where}: {shape.node} needs {shape.cpus} cores and {shown_size(shape.memory)}, "
        f"which no flavour has ({listed(flavour.name for flavour in choices)})"
    )

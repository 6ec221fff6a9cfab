"""What the lifecycle asks of a provider. `batchyard.testing.contract` holds each to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

from batchyard.model.errors import BatchyardError, InputError
from batchyard.model.site import Site
from batchyard.progress import Progress
from batchyard.providers.lab.client import Lab
from batchyard.providers.stored import Holder, Record, Tags
from batchyard.ssh.gateway import Direct, Gateway
from batchyard.ssh.keys import Login

S = TypeVar("S", bound=Site)
MachineState = Literal["running", "stopped", "absent", "unknown"]


class SiteUnreachableError(BatchyardError):
    """The site did not answer. Its machines are unknown, not absent."""


class NoRoomError(InputError):
    """The site is full."""


def foreign(what: str, name: str, place: str) -> InputError:
    return InputError(
        f'the {what} "{name}" {place} is not this cluster\'s, so it was left untouched.\n'
        "Rename or remove it, or give the cluster another name."
    )


@dataclass(frozen=True)
class Machine:
    tags: Tags
    state: MachineState
    host: str


@dataclass(frozen=True)
class Observation:
    record: Record | None = None
    machines: Mapping[str, Machine] = field(default_factory=dict)
    other_subnets: Mapping[str, IPv4Network] = field(default_factory=dict)  # of clusters with a network of their own
    taken: frozenset[str] = frozenset()  # addresses that others have, in a network that is shared
    offered: Mapping[str, str] = field(default_factory=dict)  # addresses that are not ours to choose, by node
    unknown: Mapping[str, str] = field(default_factory=dict)  # nodes that may have a machine, and why nobody can tell
    problems: tuple[str, ...] = ()  # parts of the site that do not answer
    untidy: bool = False  # `tidy` has work


@dataclass(frozen=True)
class Image:
    """Containers boot the layers. VMs boot the disk: with our kernel or, having none, with its own and cloud-init."""

    key: str
    layers: tuple[Path, ...] = ()
    disk: Path | None = None
    kernel: Path | None = None
    initrd: Path | None = None
    system: str = ""
    baked: float = 0
    origin: str = ""  # a cloud boots this, by its own id


@dataclass(frozen=True)
class Shape:
    """A machine to be made, as far as it is known before its image is."""

    node: str
    address: str
    cpus: int
    memory: int
    disk: int
    volumes: Mapping[str, int] = field(default_factory=dict)
    group: str = ""  # its nodes share no hypervisor
    gpus: int = 0
    host: str = ""  # the lent one that its lease has got


@dataclass(frozen=True)
class Means:
    """What the controller lends a provider."""

    lab: Lab
    login: Login
    progress: Progress = field(default_factory=Progress)
    groups: Mapping[str, str] = field(default_factory=dict)  # as in `Shape`, by pool
    head: str = ""  # if it is at this site


@dataclass(frozen=True)
class Entry:
    """A key of a new site file. With no value it is written as a comment, with its `example`."""

    key: str
    value: Any
    comment: str = ""
    example: Any = None


def undiscovered(why: object) -> Entry:
    """Heads a file that the site could not be asked for."""
    return Entry("provider", None, f"The site was not asked: {why}")


class LockStore(Protocol):
    """The place of a cluster's lock. Each call is atomic, and acts only on the holding that it names."""

    def holder(self) -> Holder | None: ...

    def take(self, holder: Holder) -> bool:
        """False if somebody has it."""

    def renew(self, holder: Holder) -> bool:
        """False if this holding has ended."""

    def drop(self, holder: Holder) -> None: ...


class Provider(ABC, Generic[S]):
    """One cluster's share of a site. Only `open` and what follows it may create anything."""

    gateway: Gateway = Direct()
    locks: LockStore
    needs_disk = False

    def __init__(self, cluster: str, site: S, means: Means) -> None:
        """This asks the site nothing."""
        self.cluster = cluster
        self.site = site
        self.means = means

    @classmethod
    def discover(cls, given: Mapping[str, Any]) -> list[Entry]:
        """For `site init`: a site file from the keys that the user gave, and from what the site says."""
        return []

    def examinations(self) -> Mapping[str, Callable[[], str]]:
        """For `site check`, in order. Each says what it found, or raises the cause and its fix."""
        return {}

    @abstractmethod
    def observe(self) -> Observation: ...

    def free_subnet(self, taken: Collection[IPv4Network]) -> IPv4Network:
        """For a site file that names no subnet."""
        raise InputError(f'{self.site.source.at()}: the key "subnet" is missing')

    @abstractmethod
    def check(self, create: Sequence[Shape], start: Collection[str]) -> None:
        """Refuse machines that the site has no room for, and names that belong to somebody else.

        A machine to create may still exist, if it is about to be replaced.
        """

    def open(self, progress: Progress) -> None:
        """Get ready for changes."""

    def tidy(self) -> None:
        """Finish what a killed run, or a host that was away, has left. The caller holds the lock."""

    @abstractmethod
    def claim(self, record: Record, create: Sequence[Shape]) -> Record:
        """Store the record, with the disks of the machines to come, and bring up the cluster's network.

        A site that gives out addresses itself replaces those of the machines to come.
        """

    def holds(self, image: Image) -> bool:
        """Whether the site has its own copy, so that `create` needs none of the image's files."""
        return False

    @abstractmethod
    def grow(self, shape: Shape) -> None:
        """Give the node's disks and volumes at least these sizes, even while it runs."""

    @abstractmethod
    def create(self, shape: Shape, image: Image, admin_keys: Sequence[str]) -> Machine:
        """Make a machine with a new host key, and start it. Volumes that the node had before are attached again."""

    def retag(self, tags: Tags) -> None:
        """Only for a machine whose first host key travelled in user data."""
        raise BatchyardError(f"{tags.node} shows no Ed25519 host key, and its tags cannot take another")

    @abstractmethod
    def start(self, node: str) -> None: ...

    @abstractmethod
    def state(self, node: str) -> MachineState: ...

    @abstractmethod
    def shut_down(self, node: str) -> None:
        """Press the power button."""

    def save(self, node: str) -> bool:
        """Stop it with its memory on disk, so that `start` goes on from there. False if the site cannot."""
        return False

    def keep_disk(self, node: str, label: str) -> str:
        """Cut the power, and copy the system disk to a volume of the cluster's. Says where, or "" if it is gone."""
        raise InputError(f"--keep-disk does not work at a site of {self.site.provider}, so {node} was left as it is")

    @abstractmethod
    def destroy(self, nodes: Collection[str]) -> None:
        """Remove machines and their system disks, but not their volumes. One that is gone already is no error."""

    def console(self, node: str) -> str:
        return ""

    @abstractmethod
    def release(self, *, delete_data: bool) -> None:
        """With no machine left, remove the network and all leftovers; with `delete_data`, volumes and record too."""

    def shell_on(self, host: str) -> list[str]:
        """The words before a shell command that is to run on that hypervisor."""
        if self.site.embedded:
            return ["sh", "-c"]
        raise InputError(f'"{self.site.name}" is a site of {self.site.provider}, with no hypervisor that is yours')

    def has_host(self, host: str) -> bool:
        return False

    def plan_fencing(self, hosts: Collection[str]) -> dict[str, bool]:
        """The nodes that `fence` would make absent, and whether each would lose its volumes."""
        raise InputError(f'"{self.site.name}" is a site of {self.site.provider}, whose hosts are not yours to fence')

    def fence(self, hosts: Collection[str]) -> None:
        """Take the operator's word that these hosts are off. What is on them never counts as the cluster's again."""
        self.destroy(self.plan_fencing(hosts))

    def unused_images(self) -> set[str]:
        """The keys of the site's copies that no cluster with machines uses, or could roll back to."""
        return set()

    def delete_images(self, keys: Collection[str]) -> None:
        """Only those that `unused_images` gave."""

    def close(self) -> None:
        """Drop the connections."""


class Migrating(Provider[S]):
    """A provider whose hosts are the operator's own."""

    @abstractmethod
    def nodes_on(self, host: str) -> list[str]: ...

    @abstractmethod
    def plan_moves(self, nodes: Collection[str], goal: str | None, leased: Collection[str] = ()) -> dict[str, str]:
        """Another host for each of the nodes, or a refusal. Leased ones stay among the lent hosts."""

    @abstractmethod
    def migrate(self, node: str, goal: str) -> None:
        """While it runs. After a failure it runs on where it was."""

    @abstractmethod
    def set_closed(self, host: str, *, closed: bool) -> None:
        """A closed host gets only the nodes that must go there."""

"""What the lifecycle asks of a provider. `tests/cluster/test_provider_contract.py` holds each to it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from pathlib import Path
from typing import Literal, Protocol

from batchyard.model.errors import BatchyardError, InputError
from batchyard.progress import Progress
from batchyard.providers.stored import Holder, Record, Tags
from batchyard.ssh.gateway import Gateway

MachineState = Literal["running", "stopped", "absent", "unknown"]


class SiteUnreachableError(BatchyardError):
    """The site did not answer. Its machines are unknown, not absent."""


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
    other_subnets: Mapping[str, IPv4Network] = field(default_factory=dict)  # of the site's other clusters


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


@dataclass(frozen=True)
class Shape:
    """A machine to be made, as far as it is known before its image is."""

    node: str
    address: str
    cpus: int
    memory: int
    disk: int
    volumes: Mapping[str, int] = field(default_factory=dict)


class LockStore(Protocol):
    """The place of a cluster's lock. Each call is atomic, and acts only on the holding that it names."""

    def holder(self) -> Holder | None: ...

    def take(self, holder: Holder) -> bool:
        """False if somebody has it."""

    def renew(self, holder: Holder) -> bool:
        """False if this holding has ended."""

    def drop(self, holder: Holder) -> None: ...


class Provider(Protocol):
    """One cluster's share of a site. Only `open` and what follows it may create anything."""

    gateway: Gateway
    locks: LockStore
    needs_disk: bool

    def observe(self) -> Observation: ...

    def free_subnet(self, taken: Collection[IPv4Network]) -> IPv4Network:
        """For a site file that names no subnet."""

    def check(self, create: Sequence[Shape], start: Collection[str]) -> None:
        """Refuse machines that the site has no room for, and names that belong to somebody else.

        A machine to create may still exist, if it is about to be replaced.
        """

    def open(self, progress: Progress) -> None:
        """Get ready for changes."""

    def claim(self, record: Record, create: Sequence[Shape]) -> Record:
        """Store the record, with the disks of the machines to come, and bring up the cluster's network."""

    def holds(self, image: Image) -> bool:
        """Whether the site has its own copy, so that `create` needs none of the image's files."""

    def grow(self, shape: Shape) -> None:
        """Give the node's disks and volumes at least these sizes, even while it runs."""

    def create(self, shape: Shape, image: Image, admin_keys: Sequence[str]) -> Machine:
        """Make a machine with a new host key, and start it. Volumes that the node had before are attached again."""

    def start(self, node: str) -> None: ...

    def state(self, node: str) -> MachineState: ...

    def shut_down(self, node: str) -> None:
        """Press the power button."""

    def keep_disk(self, node: str, label: str) -> str:
        """Cut the power, and copy the system disk to a volume of the cluster's. Says where, or "" if it is gone."""

    def destroy(self, nodes: Collection[str]) -> None:
        """Remove machines and their system disks, but not their volumes. One that is gone already is no error."""

    def console(self, node: str) -> str: ...

    def release(self, *, delete_data: bool) -> None:
        """With no machine left, remove the network and all leftovers; with `delete_data`, volumes and record too."""

    def unused_images(self) -> set[str]:
        """The keys of the site's copies that no cluster with machines uses, or could roll back to."""

    def delete_images(self, keys: Collection[str]) -> None: ...

    def close(self) -> None: ...

"""What the lifecycle asks of a provider. `tests/cluster/test_provider_contract.py` holds each to it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from pathlib import Path
from typing import Literal, Protocol

from batchyard.model.errors import BatchyardError, InputError
from batchyard.progress import Progress
from batchyard.providers.stored import Record, Tags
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


@dataclass(frozen=True)
class Shape:
    """A machine to be made, as far as it is known before its image is."""

    node: str
    address: str
    cpus: int
    memory: int
    disk: int
    volumes: Mapping[str, int] = field(default_factory=dict)


class Provider(Protocol):
    """One cluster's share of a site. Only `open` and what follows it may create anything."""

    gateway: Gateway
    needs_disk: bool

    def observe(self) -> Observation: ...

    def free_subnet(self, taken: Collection[IPv4Network]) -> IPv4Network:
        """For a site file that names no subnet."""

    def check(self, create: Sequence[Shape], start: Collection[str]) -> None:
        """Refuse machines that the site has no room for, and names that belong to somebody else."""

    def open(self, progress: Progress) -> None:
        """Get ready for changes."""

    def claim(self, record: Record, create: Sequence[Shape]) -> Record:
        """Store the record, with the disks of the machines to come, and bring up the cluster's network."""

    def create(self, shape: Shape, image: Image, admin_keys: Sequence[str]) -> Machine:
        """Make a machine with a new host key, and start it. Volumes that the node had before are attached again."""

    def start(self, node: str) -> None: ...

    def state(self, node: str) -> MachineState: ...

    def shut_down(self, node: str) -> None:
        """Press the power button."""

    def destroy(self, nodes: Collection[str]) -> None:
        """Remove machines and their system disks, but not their volumes. One that is gone already is no error."""

    def console(self, node: str) -> str: ...

    def release(self, *, delete_data: bool) -> None:
        """With no machine left, remove the network and all leftovers; with `delete_data`, volumes and record too."""

    def unused_images(self) -> set[str]:
        """The keys of the site's copies that no machine of any cluster uses."""

    def delete_images(self, keys: Collection[str]) -> None: ...

    def close(self) -> None: ...

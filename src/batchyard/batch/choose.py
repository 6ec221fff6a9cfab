"""The adapter for a batch system, by the name that its recipes declare."""

from collections.abc import Callable

from batchyard.batch.protocol import Batch
from batchyard.batch.slurm import Slurm
from batchyard.ssh.link import Link

ADAPTERS: dict[str, Callable[[Link], Batch]] = {"slurm": Slurm}

"""The adapter for a batch system, by the name that its recipes declare."""

from collections.abc import Callable

from batchyard.batch.htcondor import HTCondor
from batchyard.batch.protocol import Batch
from batchyard.batch.slurm import Slurm
from batchyard.batch.torque import Torque
from batchyard.ssh.link import Link

ADAPTERS: dict[str, Callable[[Link], Batch]] = {"htcondor": HTCondor, "slurm": Slurm, "torque": Torque}

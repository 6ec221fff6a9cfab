"""Make the inventory's cluster exist, configure it, and prove it with a job on each new worker."""

from batchyard.deploy import up

up(name="Bring the cluster up")

"""A head and two workers, as VMs on this machine."""

from batchyard import Cluster, Pool

cluster = Cluster(
    name="sclab",
    site="lab",
    pools=[
        Pool("head", roles=["slurm_server", "ganglia_collector"], cpus=1, memory="1G"),
        Pool("worker", roles=["slurm_worker", "ganglia_agent", "root"], count=2),
    ],
    attributes={"users": {"alice": {}}},
)
head, worker = cluster.groups("head", "worker")

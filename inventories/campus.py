"""A cluster that fits into a site. `batchyard -i inventories/campus.py plan` names the files that it lacks."""

from batchyard import Cluster, Pool

WORKER = ["slurm_worker", "node_exporter"]

cluster = Cluster(
    name="campus",
    site="campus",
    pools=[
        Pool("head", roles=["slurm_server", "node_exporter"], memory="2G"),
        Pool("login", roles=["login", "node_exporter"]),
        Pool(
            "worker",
            roles=WORKER,
            count=(2, 100),
            volumes={"scratch": "10G"},
            attributes={"names": {"pattern": "wn{number:03}"}},
        ),
        Pool("gpu", roles=WORKER, count=(0, 4), cpus=4, memory="16G", gpus=1),
    ],
    attributes={
        "users": {"prod": {"uid": 4711, "gid": 4700, "groups": ["software"]}},
        "groups": {"production": 4700, "software": 4701},
        "verify": {"account": "prod"},
        "munge": {"key": {"file": "private/munge.key"}},
        "slurm": {
            "queues": {
                "short": {"max_walltime": "2:00:00", "pools": ["worker"], "priority": 10},
                "long": {"max_walltime": "72:00:00", "default_walltime": "24:00:00", "pools": ["worker"]},
                "gpu": {"max_walltime": "24:00:00", "pools": ["gpu"], "groups": ["atlas"]},
            },
            "accounting": {
                "accounts": {
                    "atlas": {"share": 60, "groups": ["atlas"], "users": ["prod"]},
                    "theory": {"share": 40, "groups": ["theory"]},
                }
            },
            "config": {"MaxArraySize": 10001},
        },
    },
)
head, login, worker, gpu = cluster.groups()

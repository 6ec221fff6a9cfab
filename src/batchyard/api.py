"""batchyard's commands as functions. Import this first: like pyinfra, it has gevent patch the standard library."""

from gevent import monkey

monkey.patch_all()

from batchyard.backup.restic import Repository
from batchyard.backup.restore import restore
from batchyard.backup.save import backup
from batchyard.campaigns.entrance import as_member, by_login
from batchyard.campaigns.run import Order, Run
from batchyard.leases.explain import explain as explain_leases
from batchyard.leases.requests import cancel as cancel_leases
from batchyard.leases.requests import leases
from batchyard.leases.requests import request as request_lease
from batchyard.lifecycle.down import down
from batchyard.lifecycle.history import history
from batchyard.lifecycle.hold import drain, resume
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.moves import evacuate, migrate, readmit, rebuild_fenced
from batchyard.lifecycle.plan import plan
from batchyard.lifecycle.rebuild import rebuild
from batchyard.lifecycle.scale import scale
from batchyard.lifecycle.status import search, status
from batchyard.lifecycle.up import up
from batchyard.lifecycle.upgrade import upgrade
from batchyard.lifecycle.verify import host_of, verify
from batchyard.onboarding.check import check_site
from batchyard.onboarding.prepare import prepare_site
from batchyard.project.files import read_inventory
from batchyard.survey.cpu import bench_cpu, predict
from batchyard.survey.probe import probe, probe_by_jobs
from batchyard.survey.storage import bench_storage
from batchyard.watch.loop import Watch

__all__ = [
    "LiveCluster",
    "Order",
    "Repository",
    "Run",
    "Watch",
    "as_member",
    "backup",
    "bench_cpu",
    "bench_storage",
    "by_login",
    "cancel_leases",
    "check_site",
    "down",
    "drain",
    "evacuate",
    "explain_leases",
    "history",
    "host_of",
    "leases",
    "migrate",
    "plan",
    "predict",
    "prepare_site",
    "probe",
    "probe_by_jobs",
    "read_inventory",
    "readmit",
    "rebuild",
    "rebuild_fenced",
    "request_lease",
    "restore",
    "resume",
    "scale",
    "search",
    "status",
    "up",
    "upgrade",
    "verify",
]

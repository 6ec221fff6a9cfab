"""batchyard's commands as functions. Import this first: like pyinfra, it has gevent patch the standard library."""

from gevent import monkey

monkey.patch_all()

from batchyard.lifecycle.down import down
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.plan import plan
from batchyard.lifecycle.status import search, status
from batchyard.lifecycle.up import up
from batchyard.lifecycle.verify import host_of, verify
from batchyard.project.files import read_inventory

__all__ = ["LiveCluster", "down", "host_of", "plan", "read_inventory", "search", "status", "up", "verify"]

"""What the benchmarks on real nodes share: timed commands, the floors, and printing."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from batchyard import folders
from batchyard.lifecycle import images, machines
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.live import LiveCluster
from batchyard.progress import Progress
from batchyard.project.files import read_inventory
from batchyard.providers.boot import await_ssh
from batchyard.tasks import each

REPOSITORY = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent


class Silent(Progress):
    def step(self, *args, **kwargs):
        pass


def timed(*command, expect=""):
    start = time.monotonic()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode or expect not in done.stdout + done.stderr:
        sys.exit(f"{command[:3]} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return time.monotonic() - start


def batchyard(inventory, *words, expect=""):
    return timed(BIN / "batchyard", "-i", inventory, *words, expect=expect)


def pyinfra(inventory, expect):
    return timed(BIN / "pyinfra", inventory, REPOSITORY / "deploys/cluster.py", "-y", expect=expect)


def destroy(inventory):
    batchyard(inventory, "down", "-y", "--now", "--delete-data", read_inventory(inventory).name)


def boot_floor(inventory):
    """From making the VMs, on a lab that already runs, until each has answered one command."""
    with LiveCluster(read_inventory(inventory), Silent()) as live, live.changing("bench"):
        decision = decide(live)
        settled = images.settle(live, decision.create)
        live.sites.open()
        powering = machines.power_on(live, decision, settled)
        start = time.monotonic()

        def answer(node):
            powering[node].result()
            await_ssh(live.link(node), live.sites.home, node, 180)
            live.link(node).script("true", "answer")

        each(powering, answer)
        return time.monotonic() - start


def ssh_floor(inventory, command="true"):
    with LiveCluster(read_inventory(inventory)) as live:
        hosts = [(machine.tags.address, machine.tags.host_key) for machine in live.observation.machines.values()]
        given = {"control": str(live.lab.sockets / "control"), "key": str(live.login.file), "nodes": hosts}
    return timed(sys.executable, Path(__file__).with_name("floor.py"), json.dumps(given), command)


@contextmanager
def scratch_home():
    """A lab of its own, with the user's image cache."""
    scratch = Path(tempfile.mkdtemp(prefix="bench-", dir=folders.private(folders.cache())))
    os.environ |= {"BATCHYARD_CACHE": str(folders.cache()), "BATCHYARD_HOME": str(scratch / "home")}
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def show(title, times, target):
    """All against the first."""
    print(f"{title} (target: {target})")
    first, unit = next((name, median(runs)) for name, runs in times.items())
    for name, runs in times.items():
        spread = f"({min(runs):.2f} to {max(runs):.2f}, {len(runs)} runs)"
        ratio = f"  {median(runs) / unit:.2f}x {first}" * (name != first)
        print(f"  {name:<18} median {median(runs):6.2f} s  {spread}{ratio}", flush=True)

"""Measures batchyard beside its floor, in turns, on the same machines. `docs/performance.md` has the method."""

from gevent import monkey

monkey.patch_all()

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from batchyard import folders
from batchyard.lifecycle import images, machines
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.live import LiveCluster
from batchyard.progress import Progress
from batchyard.project.files import read_inventory
from batchyard.providers.boot import await_ssh
from batchyard.providers.lab.client import Lab
from batchyard.tasks import each

REPOSITORY = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
TARGET = 2.0


class Silent(Progress):
    def step(self, *args, **kwargs):
        pass


def timed(*command, expect=""):
    start = time.monotonic()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode or expect not in done.stdout + done.stderr:
        sys.exit(f"{command[:3]} failed:\n{done.stdout}{done.stderr}")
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


def first_job(rounds):
    inventory = REPOSITORY / "inventories/sclab.py"
    batchyard(inventory, "image", "build")
    times = {"floor": [], "pyinfra": []}
    try:
        for _ in range(rounds):
            times["floor"].append(boot_floor(inventory))
            destroy(inventory)
            times["pyinfra"].append(pyinfra(inventory, expect="a job ran on worker-1, worker-2"))
            destroy(inventory)
    finally:
        destroy(inventory)
    return "Nothing to first job, 3 VMs, image cached", times


def rebuild(rounds):
    inventory = REPOSITORY / "inventories/sclab.py"
    times = {"floor": [], "idle": [], "dead": []}

    def take_away(*, deleted):
        with LiveCluster(read_inventory(inventory), Silent()) as live, live.changing("bench"):
            machines.remove(live, ["worker-2"]) if deleted else live.sites.home.hosts["lab"].cut_power("worker-2")

    try:
        batchyard(inventory, "up")
        for _ in range(rounds):
            take_away(deleted=True)
            times["floor"].append(boot_floor(inventory))
            batchyard(inventory, "up")
            times["idle"].append(batchyard(inventory, "rebuild", "-y", "worker-2", expect="a job ran on worker-2"))
            take_away(deleted=False)
            times["dead"].append(batchyard(inventory, "rebuild", "-y", "worker-2", expect="a job ran on worker-2"))
    finally:
        destroy(inventory)
    return "Rebuild one VM worker, against one VM's boot", times


def lab_of_two(folder):
    (folder / "sites").mkdir(exist_ok=True)
    (folder / "sites/two.yaml").write_text("provider: lab\nhypervisors: 2\nshared_storage: true\n")
    declaration = 'Cluster(name="one", site="two", pools=[Pool("node")])'
    (inventory := folder / "one.py").write_text(f"from batchyard import Cluster, Pool\ncluster = {declaration}\n")
    return inventory


def site_check(rounds, folder):
    inventory, times = lab_of_two(folder), {"floor": [], "check": []}
    try:
        batchyard(inventory, "site", "check", "two")
        for _ in range(rounds):
            times["floor"].append(boot_floor(inventory))
            destroy(inventory)
            times["check"].append(batchyard(inventory, "site", "check", "two"))
    finally:
        destroy(inventory)
    return "site check, against one VM's boot", times


def migration(rounds, folder):
    inventory, times = lab_of_two(folder), {"floor": [], "migrate": []}
    try:
        batchyard(inventory, "up")
        source, goal = (f"qemu+unix:///system?socket={Lab().sockets}/{host}/libvirt-sock" for host in ("hv2", "hv1"))
        flags = ("--live", "--persistent", "--undefinesource", "--auto-converge", "--tls", "--unsafe")
        for _ in range(rounds):
            times["migrate"].append(batchyard(inventory, "migrate", "node-1", "hv2", expect="runs on hv2"))
            back = ("migrate", *flags, "one-node-1", goal, "tcp://192.168.255.1")
            times["floor"].append(timed("virsh", "-c", source, *back))
    finally:
        destroy(inventory)
    return "Live migration over shared storage, against virsh", times


def add_one(rounds, folder):
    """The floor is the same work in a cluster of two."""
    text = (REPOSITORY / "inventories/sclab.py").read_text().replace('site="lab"', 'site="containers"')
    sizes, times = {"floor": 2, "to 100": 100}, {"floor": [], "to 100": []}
    inventories = {name: folder / f"of-{size}.py" for name, size in sizes.items()}
    try:
        for name, size in sizes.items():
            inventories[name].write_text(text.replace("count=2", f"count=({size}, 200)").replace("sclab", f"of-{size}"))
            batchyard(inventories[name], "up")
        for _ in range(rounds):
            for name, size in sizes.items():
                done = f"2 nodes changed, and a job ran on worker-{size + 1}"
                times[name].append(batchyard(inventories[name], "scale", "worker", size + 1, expect=done))
                batchyard(inventories[name], "scale", "-y", "worker", size)
    finally:
        for inventory in filter(Path.exists, inventories.values()):
            destroy(inventory)
    return "Add one worker with scale, against a cluster of 2", times, 1.5


def no_change(rounds, nodes, folder):
    inventory = folder / "many.py"
    text = (REPOSITORY / "inventories/sclab.py").read_text()
    inventory.write_text(text.replace('site="lab"', 'site="containers"').replace("count=2", f"count={nodes - 1}"))
    times = {"floor": [], "pyinfra": [], "batchyard": []}
    try:
        batchyard(inventory, "up")
        with LiveCluster(read_inventory(inventory)) as live:
            hosts = [(machine.tags.address, machine.tags.host_key) for machine in live.observation.machines.values()]
            given = {"control": str(live.lab.sockets / "control"), "key": str(live.login.file), "nodes": hosts}
        unchanged = f"nothing differed on {nodes} nodes"
        for _ in range(rounds):
            times["floor"].append(timed(sys.executable, Path(__file__).with_name("floor.py"), json.dumps(given)))
            times["pyinfra"].append(pyinfra(inventory, unchanged))
            times["batchyard"].append(batchyard(inventory, "up", expect=unchanged))
    finally:
        destroy(inventory)
    return f"No-change run, {nodes} containers", times


def show(title, times, target=TARGET):
    print(title)
    for name, runs in times.items():
        ratio = (
            "" if name == "floor" else f"  {median(runs) / median(times['floor']):.2f}x the floor (target {target}x)"
        )
        print(
            f"  {name:<10} median {median(runs):6.2f} s  ({min(runs):.2f} to {max(runs):.2f}, {len(runs)} runs){ratio}"
        )
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["first-job", "no-change", "rebuild", "add-one", "site-check", "migrate"])
    parser.add_argument("--rounds", type=int, default=3, help="on VMs; containers get three times as many")
    parser.add_argument("--nodes", type=int, default=50)
    options = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="bench-", dir=folders.private(folders.cache())))
    os.environ |= {"BATCHYARD_CACHE": str(folders.cache()), "BATCHYARD_HOME": str(scratch / "home")}
    try:
        for name, measure in {
            "first-job": lambda: first_job(options.rounds),
            "no-change": lambda: no_change(3 * options.rounds, options.nodes, scratch),
            "rebuild": lambda: rebuild(options.rounds),
            "add-one": lambda: add_one(3 * options.rounds, scratch),
            "site-check": lambda: site_check(options.rounds, scratch),
            "migrate": lambda: migration(options.rounds, scratch),
        }.items():
            if options.only in (None, name):
                show(*measure())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()

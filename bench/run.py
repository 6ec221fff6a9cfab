"""Measures batchyard beside its floor, in turns, on the same machines. `docs/performance.md` has the method."""

from gevent import monkey

monkey.patch_all()

import argparse
import os
import time
from pathlib import Path

from batchyard.lifecycle import machines
from batchyard.lifecycle.live import LiveCluster
from batchyard.project.files import read_inventory
from batchyard.providers.lab.client import Lab
from timing import BIN, REPOSITORY, Silent, batchyard, boot_floor, destroy, pyinfra, scratch_home, show, timed


def in_containers(nodes, folder):
    text = (REPOSITORY / "inventories/sclab.py").read_text().replace('site="lab"', 'site="containers"')
    (inventory := folder / "many.py").write_text(text.replace("count=2", f"count={nodes - 1}"))
    return inventory


def first_job(rounds, inventory, nodes, target):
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
    return f"Nothing to first job, {nodes}, image cached", times, target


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
    return "Rebuild one VM worker, against one VM's boot", times, "1.5x"


def standby(rounds, folder):
    """From the start of a cycle of `watch` to the job's first command."""
    text = (REPOSITORY / "inventories/sclab.py").read_text().replace("count=2", "count=(0, 1), standby=1")
    (inventory := folder / "standby.py").write_text(text)
    times = {"floor": [], "job": []}
    submit = "cd /home/alice && rm -f began && runuser -u alice -- sbatch --wrap 'touch began'"
    lead = "until [ -e /home/alice/began ]; do sleep 0.2; done; stat -c %.3Y /home/alice/began; date +%s.%N"
    try:
        for _ in range(rounds):
            batchyard(inventory, "up")
            batchyard(inventory, "exec", "head-1", submit)
            start = time.time()
            batchyard(inventory, "watch", "--once", expect='"start"')
            with LiveCluster(read_inventory(inventory), Silent()) as live, live.changing("bench"):
                began, now = map(float, live.link(live.head).script(lead, "tell the time").split())
                times["job"].append(began - now + time.time() - start)
                machines.remove(live, ["worker-1"])
            times["floor"].append(boot_floor(inventory))
            batchyard(inventory, "up")
            batchyard(inventory, "scale", "-y", "worker", 0)
    finally:
        destroy(inventory)
    return "A job starts on a standby VM, against one VM's boot", times, "0.5x"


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
    return "site check, against one VM's boot", times, "2x"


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
    return "Live migration over shared storage, against virsh", times, "2x"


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
    return "Add one worker with scale, against a cluster of 2", times, "1.5x"


def help_page(rounds):
    times = {"pyinfra --help": [], "batchyard --help": []}
    for _ in range(rounds):
        for name, runs in times.items():
            runs.append(timed(BIN / name.split()[0], "--help", expect="sage"))
    return "The help page", times, "0.5x"


def large_file(rounds, folder):
    """The floor is OpenSSH, which copies the same file."""
    files = {
        "roles/large.yaml": "recipes: [large]",
        "recipes/large.py": "from batchyard import File, Supplied, recipe\n@recipe('large')\n"
        "def large(node, settings):\n    yield File('/opt/large', Supplied('large', public=True))",
        "large.py": "from batchyard import Cluster, Pool\n"
        "cluster = Cluster(name='large', site='containers', pools=[Pool('node', roles=['large'], count=2)])",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    inventory, times = folder / "large.py", {"floor": [], "changed": [], "no change": []}
    copy = f"ssh -F {folder}/ssh.conf $0 'cat >/opt/floor' <{folder}/large"
    try:
        (folder / "large").write_bytes(b"small")
        batchyard(inventory, "up")
        timed("sh", "-c", f"{BIN}/batchyard -i {inventory} ssh-config >{folder}/ssh.conf")
        for _ in range(rounds):
            (folder / "large").write_bytes(os.urandom(1 << 20) * 1024)
            times["floor"].append(timed("sh", "-c", 'echo node-1 node-2 | xargs -n1 -P2 sh -c "$0"', copy))
            times["changed"].append(batchyard(inventory, "up", expect="2 nodes changed"))
            times["no change"].append(batchyard(inventory, "up", expect="nothing differed"))
    finally:
        destroy(inventory)
    return "A file of 1 GiB to 2 containers", times, "none"


def across(nodes, folder):
    """One job that has a task on every worker."""
    inventory = in_containers(nodes, folder)
    try:
        times = {"up": [batchyard(inventory, "up")]}
        job = f"runuser -u alice -- srun -D /tmp -N{nodes - 1} hostname | sort -u | wc -l"
        times["the job"] = [batchyard(inventory, "exec", "head-1", job, expect=str(nodes - 1))]
    finally:
        destroy(inventory)
    return f"{nodes} containers come up, and run one job together", times, "it works"


def main():
    cases = {
        "first-job": lambda: first_job(options.rounds, REPOSITORY / "inventories/sclab.py", "3 VMs", "1.5x"),
        "first-job-100": lambda: first_job(options.rounds, in_containers(100, scratch), "100 containers", "2x"),
        "rebuild": lambda: rebuild(options.rounds),
        "standby": lambda: standby(options.rounds, scratch),
        "add-one": lambda: add_one(3 * options.rounds, scratch),
        "across-200": lambda: across(200, scratch),
        "large-file": lambda: large_file(options.rounds, scratch),
        "site-check": lambda: site_check(options.rounds, scratch),
        "migrate": lambda: migration(options.rounds, scratch),
        "help": lambda: help_page(5 * options.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases, nargs="+", default=cases)
    parser.add_argument("--rounds", type=int, default=3, help="quick cases get several times as many")
    options = parser.parse_args()
    with scratch_home() as scratch:
        for name in options.only:
            show(*cases[name]())


if __name__ == "__main__":
    main()

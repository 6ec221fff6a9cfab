"""The controller's own cost at 100 to 5,000 simulated nodes. `docs/performance.md` has the method."""

import argparse
import ast
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from batchyard.ssh.keys import KeyPair

BENCH = Path(__file__).resolve().parent
BIN = Path(sys.executable).parent
OPEN_FILES = 1024
SITE = "provider: simulated\nsubnet: 10.0.0.0/16\nssh_key: ../../key\nbake: false"
ENTRY_POINT = "[batchyard.providers]\nsimulated = simulated.provider:SimulatedSite"
RECIPE = """from batchyard import File, recipe
@recipe("{0}")
def own(node, settings):
    yield File("/etc/{0}", "text")
"""
INVENTORY = """from batchyard import Cluster, Pool

cluster = Cluster(name="many", site="simulated", pools=[{pools}], attributes={attributes})
{groups}, = cluster.groups()
"""


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    megabytes: float
    calls: dict
    said: str


class Simulation:
    def __init__(self, folder):
        self.folder = folder
        pair = KeyPair.generate()
        files = {
            "keys/me.pub": pair.public,
            "key": pair.private,
            "inventories/sites/simulated.yaml": SITE,
            "plugin/simulated-0.dist-info/METADATA": "Name: simulated\nVersion: 0\n",
            "plugin/simulated-0.dist-info/entry_points.txt": ENTRY_POINT,
        }
        for path, text in files.items():
            self.write(path, text)
        own = {"SIMULATED": folder, "BATCHYARD_HOME": folder / "home", "PYTHONPATH": f"{BENCH}:{folder / 'plugin'}"}
        own["BATCHYARD_INVENTORY"] = "inventories/many.py"
        self.environment = os.environ | {name: str(value) for name, value in own.items()}

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def declare(self, nodes, pools=1, roles=(), **attributes):
        names = ["worker"] if pools == 1 else [f"pool{chr(97 + n // 26)}{chr(97 + n % 26)}" for n in range(pools)]
        rows = ['Pool("head", roles=["slurm_server", "ganglia_collector"])']
        rows += [
            f"Pool({name!r}, roles={['slurm_worker', 'ganglia_agent', *roles]}, count={(nodes - 1) // pools})"
            for name in names
        ]
        text = INVENTORY.format(
            pools=", ".join(rows), attributes={"users": {"alice": {}}} | attributes, groups=", ".join(["head", *names])
        )
        self.write("inventories/many.py", text)

    def call(self, *request):
        code = f"from simulated.provider import call; print(call(*{request!r}))"
        return subprocess.run(
            [sys.executable, "-c", code], env=self.environment, capture_output=True, text=True, check=True
        ).stdout

    def cost(self, *command, expect=""):
        def limit():
            resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))

        self.call("counted")
        with tempfile.TemporaryFile("w+") as said:
            start = time.monotonic()
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=self.environment,
                stdout=said,
                stderr=said,
                preexec_fn=limit,
            )
            _, status, usage = os.wait4(process.pid, 0)
            wall, process.returncode = time.monotonic() - start, status
            said.seek(0)
            if expect not in (text := said.read()) or status:
                sys.exit(f"{command[1:]} failed:\n{text[-3000:]}")
        calls = {name: count for name, count in ast.literal_eval(self.call("counted")).items() if count}
        return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, calls, text)

    def batchyard(self, *words, expect=""):
        return self.cost(BIN / "batchyard", *words, expect=expect)

    def pyinfra(self, expect):
        return self.cost(
            BIN / "pyinfra", "inventories/many.py", BENCH.parent / "deploys/cluster.py", "-y", expect=expect
        )


@contextmanager
def simulation():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, BENCH / "simulated/world.py", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as world:
            try:
                world.stdout.readline()
                yield Simulation(Path(folder))
            finally:
                world.kill()


def show(title, cost, nodes):
    each = cost.cpu / nodes * 1000
    print(
        f"  {title:<28} {cost.wall:6.2f} s, CPU {cost.cpu:6.2f} s, {each:5.2f} ms a node, {cost.megabytes:4.0f} MB",
        flush=True,
    )


def runs(nodes):
    print(f"{nodes} simulated nodes, within {OPEN_FILES} open files")
    with simulation() as world:
        world.declare(nodes)
        show("from nothing, batchyard", world.batchyard("up", expect=f"{nodes} nodes changed"), nodes)
        show("no change, batchyard", world.batchyard("up", expect="nothing differed"), nodes)
        show("no change, pyinfra", world.pyinfra("nothing differed"), nodes)
        world.declare(nodes, ganglia={"port": 8650})
        show("one setting, batchyard", world.batchyard("up", expect=f"{nodes} nodes changed"), nodes)


def wide(nodes):
    """Inputs that are large in other ways than their number of nodes."""
    roles = [f"role{number}" for number in range(200)]
    users = {f"user{number}": {} for number in range(2000)}
    for title, shape in {
        "2,000 users": {"users": users},
        "200 roles": {"roles": roles},
        "40 pools": {"pools": 40},
    }.items():
        print(f"{nodes} simulated nodes, with {title}")
        with simulation() as world:
            for role in shape.get("roles", ()):
                world.write(f"roles/{role}.yaml", f"recipes: [{role}]")
                world.write(f"recipes/{role}.py", RECIPE.format(role))
            world.declare(nodes, **shape)
            for name, command in (("plan", "plan"), ("from nothing", "up"), ("no change", "up"), ("status", "status")):
                show(name, world.batchyard(command), nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[100, 1000, 5000])
    for nodes in parser.parse_args().nodes:
        runs(nodes)
    wide(201)


if __name__ == "__main__":
    main()

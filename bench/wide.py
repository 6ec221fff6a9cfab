"""Every command on real containers, with inputs that are large in other ways than their number of nodes."""

from gevent import monkey

monkey.patch_all()

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from batchyard.providers.lab.client import Lab
from timing import BIN, REPOSITORY, destroy, scratch_home

INVENTORY = """from batchyard import Cluster, Pool
cluster = Cluster(name="wide", site="containers", pools=[{pools}], attributes={attributes})
{groups}, = cluster.groups()
"""
RECIPE = """from batchyard import File, Supplied, recipe
@recipe("{name}")
def own(node, settings):
    yield File("/etc/{name}", {content})
"""
LIBRARY = """import sys
from batchyard import api
with api.LiveCluster(api.read_inventory(sys.argv[1])) as live:
    sys.exit(bool(api.up(live).failures))
"""
HANGING = "worker-2"
SHAPES = {
    "plain": {},
    "2,000 users": {"users": 2000},
    "200 roles": {"roles": 200},
    "40 pools": {"pools": 40},
    "1 GiB file": {"file": 1024},
    "one hangs": {"hangs": True},
}


class Project:
    """A head and its workers. The pool `few` has the large file, and is rebuilt, scaled and upgraded."""

    def __init__(self, folder, workers, users=1, roles=0, pools=2, file=0, hangs=False):
        self.folder, self.inventory, self.hangs, self._workers = folder, folder / "wide.py", hangs, workers
        self._users, self._pools = {f"user{number}": {} for number in range(users)}, pools
        self._roles = ["slurm_worker", "ganglia_agent", *(f"role{number}" for number in range(roles))]
        self._write("large", os.urandom(1 << 20) * file or b"small")
        contents = dict.fromkeys(self._roles[2:], '"text"') | {"large": 'Supplied("large", public=True)'}
        for name, content in contents.items():
            self._write(f"roles/{name}.yaml", f"recipes: [{name}]".encode())
            self._write(f"recipes/{name}.py", RECIPE.format(name=name, content=content).encode())
        self.declare()

    def _write(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)

    def declare(self, port=8649, memory="1G"):
        others = ["worker", *(f"pool{chr(97 + n // 26)}{chr(97 + n % 26)}" for n in range(self._pools - 2))]
        rows = ['Pool("head", roles=["slurm_server", "ganglia_collector"])']
        rows += [f'Pool("few", roles={[*self._roles, "large"]}, count=(1, 2), memory="{memory}")']
        rows += [f'Pool("{name}", roles={self._roles}, count={(self._workers - 1) // len(others)})' for name in others]
        attributes, groups = {"users": self._users, "ganglia": {"port": port}}, ", ".join(["head", "few", *others])
        self.inventory.write_text(INVENTORY.format(pools=", ".join(rows), attributes=attributes, groups=groups))

    def timed(self, *command, others=None):
        """With a node that hangs, failure is expected. `others` matches what is said of a node whose work is done."""
        start, said, done = time.monotonic(), [], None
        with subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            for row in process.stdout:
                said.append(row)
                done = time.monotonic() - start if others and re.search(others, row) else done
        if process.returncode not in (0, int(self.hangs)):
            sys.exit(f"{command} failed:\n{''.join(said)[-3000:]}")
        return f"{time.monotonic() - start:.1f}" + (f" (others {done:.1f})" if self.hangs and done else "")

    def batchyard(self, words, others=None):
        return self.timed(BIN / "batchyard", "-i", self.inventory, *words.split(), others=others)


@contextmanager
def hanging():
    """Its kernel still takes connections, but none of its processes runs."""
    group = next(Path("/sys/fs/cgroup").glob(f"**/batchyard-{Lab().sockets.name}/containers/wide/machines/{HANGING}"))
    processes = [int(pid) for file in group.rglob("cgroup.procs") for pid in file.read_text().split()]

    def send(which):
        for pid in processes:
            with suppress(ProcessLookupError):
                os.kill(pid, which)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def commands(project):
    yield "up, from nothing", project.batchyard("up")
    with hanging() if project.hangs else nullcontext():
        for words in ("status", "search slurm_worker", "ssh-config", "ssh few-1 true", "plan", "verify", "probe"):
            yield words.split()[0], project.batchyard(words)
        yield "exec", project.batchyard("exec slurm_worker echo done", others=": done")
        yield "report", project.batchyard(f"report --output {project.folder}/report.html")
        for words in ("drain few-1", "resume few-1", "rebuild -y few-1"):
            yield words.split()[0], project.batchyard(words)
        yield "scale, up by one", project.batchyard("scale few 2")
        yield "scale, down by one", project.batchyard("scale -y few 1")
        project.declare(memory="2G")
        yield "upgrade, of one node", project.batchyard("upgrade -y few")
        project.declare(memory="2G", port=8650)
        yield "up, one setting", project.batchyard("up", others="ran a job")
        if not project.hangs:
            yield "up, no change", project.batchyard("up")
            deploy = REPOSITORY / "deploys/cluster.py"
            yield "the same through pyinfra", project.timed(BIN / "pyinfra", project.inventory, deploy, "-y")
            yield "the same through the library", project.timed(sys.executable, "-c", LIBRARY, project.inventory)
        yield "watch --once", project.batchyard("watch --once")
        yield "down", project.batchyard("down -y")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SHAPES, nargs="+", default=SHAPES)
    parser.add_argument("--workers", type=int, default=40)
    given = parser.parse_args()
    with scratch_home() as scratch:
        for number, name in enumerate(given.only):
            print(f"Seconds on {given.workers + 1} containers: {name}")
            project = Project(scratch / str(number), given.workers, **SHAPES[name])
            try:
                project.batchyard("image build")
                for title, seconds in commands(project):
                    print(f"  {title:<30} {seconds}", flush=True)
            finally:
                destroy(project.inventory)


if __name__ == "__main__":
    main()

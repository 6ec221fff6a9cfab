"""`status`, `search` and a cycle of `watch`, beside the calls that they make. `docs/performance.md` has the method."""

from gevent import monkey

monkey.patch_all()

import argparse
import re
import sys
import time
import uuid
from statistics import median

import libvirt

from batchyard.batch.slurm import Slurm
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.schema import GIB
from batchyard.project.files import read_inventory
from batchyard.providers.libvirt import xml
from batchyard.providers.protocol import Image, Shape
from batchyard.providers.seed import Seed
from batchyard.providers.stored import Record
from batchyard.tasks import blocking
from scale import simulation
from timing import Silent, batchyard, destroy, scratch_home, show

INVENTORY = """from batchyard import Cluster, Pool
cluster = Cluster(
    name="queries",
    site={site!r},
    pools=[Pool("head", roles=["slurm_server"]), Pool("worker", roles=["slurm_worker"], count=(0, {workers}))],
    attributes={{"users": {{"alice": {{}}}}, "slurm": {{"config": {{"MaxJobCount": 200000}}}}}},
)
"""
# An array is one record until its tasks are changed one by one.
FILL = """scontrol create NodeName=worker-[1-{workers}] State=FUTURE CPUs=1 RealMemory=900
scontrol update NodeName=worker-[1-{workers}] State=DOWN Reason=bench
for _ in $(seq {thousands}); do
    job=$(runuser -u alice -- sbatch --parsable -D/ --begin=now+1day --array=0-999 --wrap true)
    scontrol update "JobId=${{job}}_[0-998]" Comment=apart
done"""
AGAIN = """import time
from batchyard.cli.main import app
for _ in range(1 + {rounds}):
    start = time.monotonic()
    try:
        app()
    except SystemExit as end:
        assert not end.code
    print("took", time.monotonic() - start, flush=True)"""
COMMANDS = {
    "status": (["status"], ["sinfo"]),
    "search": (["search", 'batch == "busy"'], ["sinfo"]),
    "watch --once": (["watch", "--once"], ["sinfo", "squeue"]),
}


def seconds(rounds, call):
    def once():
        start = time.monotonic()
        call()
        return time.monotonic() - start

    return median(once() for _ in range(rounds))


def declare(folder, site, nodes):
    (inventory := folder / f"{site}.py").write_text(INVENTORY.format(site=site, workers=nodes - 1))
    return inventory


class Stopwatch:
    """Stands for the head's link, and keeps the time of the bare query."""

    def __init__(self, link, rounds):
        self._link, self._rounds = link, rounds

    def script(self, *given):
        self.seconds = seconds(self._rounds, lambda: self._link.script(*given))
        return self._link.script(*given)


def slurm_calls(rounds, nodes, jobs, folder):
    inventory = declare(folder, "containers", nodes)
    try:
        batchyard(inventory, "up")
        with LiveCluster(read_inventory(inventory), Silent()) as live:
            link = live.link(live.head)
            link.script(FILL.format(workers=nodes - 1, thousands=jobs // 1000), "fill its queue", 900)
            slurm = Slurm(watch := Stopwatch(link, rounds))
            assert len(slurm.workers()) == nodes - 1
            sinfo = watch.seconds
            assert len(slurm.jobs()) == jobs
            return {"sinfo": sinfo, "squeue": watch.seconds}
    finally:
        destroy(inventory)


def libvirt_calls(rounds, nodes, folder):
    """The bare calls, and batchyard's own reading of the same domains."""
    with LiveCluster(read_inventory(declare(folder, "lab", nodes)), Silent()) as live:
        live.sites.open()
        host, subnet = live.sites.home.hosts["lab"], live.wanted_record().subnet
        record = Record(cluster="queries", cluster_id=str(uuid.uuid4()), head="head-1", subnet=subnet)
        files, connection = xml.Files("/root.qcow2", "/seed", "/console", {}, "/kernel", "/initrd"), host.connection()
        for number in range(nodes):
            tags = Seed(record, Shape(f"node-{number}", str(subnet[number + 2]), 1, GIB, GIB), []).tags(Image("a", ()))
            host.define(xml.domain(tags.node, tags, files, ("network", "none"), xml.Hardware(kvm=False)))

        def bare():
            return [domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE) for domain in connection.listAllDomains()]

        return seconds(rounds, lambda: blocking(bare)), seconds(rounds, host.domains)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=50_000)
    given = parser.parse_args()
    with scratch_home() as scratch:
        calls = slurm_calls(given.rounds, given.nodes, given.jobs, scratch)
        bare, calls["observe"] = libvirt_calls(given.rounds, given.nodes, scratch)
    print(f"The real calls: libvirt {bare:.2f} s, sinfo {calls['sinfo']:.2f} s, squeue {calls['squeue']:.2f} s")
    with simulation() as world:
        world.declare(given.nodes)
        world.batchyard("up")
        world.call("fill_queue", given.jobs)
        world.call("delay", calls)
        for name, (words, queries) in COMMANDS.items():
            costs = [world.batchyard(*words) for _ in range(given.rounds)]
            times = {"its calls": [bare + sum(map(calls.get, queries))], name: [cost.wall for cost in costs]}
            said = world.cost(sys.executable, "-c", AGAIN.format(rounds=given.rounds), *words).said
            times["once started"] = [float(text) for text in re.findall(r"^took (.*)", said, re.MULTILINE)][1:]
            show(f"{given.nodes} nodes and {given.jobs} jobs, {costs[-1].calls}", times, "2x")


if __name__ == "__main__":
    main()

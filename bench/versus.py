"""Measures batchyard beside Ansible with Mitogen and stock pyinfra, in turns, on the same nodes."""

from gevent import monkey

monkey.patch_all()

import argparse
import os
import shutil
import sys
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from batchyard import folders
from batchyard.converge.ledger import Ledger
from batchyard.converge.network import lent_network
from batchyard.images import cache
from batchyard.images.order import Order
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.plan import expected_ledger, ledger_gaps
from batchyard.model.system import SYSTEMS
from batchyard.project.files import read_inventory
from batchyard.tasks import each
from peers import playbook, stock, work
from peers.far import far_site
from timing import Silent, batchyard, boot_floor, destroy, pyinfra, scratch_home, show, ssh_floor

INVENTORY = """from batchyard import Cluster, Pool
cluster = Cluster(
    name="versus",
    site={site!r},
    pools=[
        Pool("head", roles=["slurm_server", "ganglia_collector"{more}]),
        Pool("worker", roles=["slurm_worker", "ganglia_agent"{more}], count={workers}),
    ],
    attributes={{"users": {{"alice": {{}}}}, "ganglia": {{"port": {port}}}}},
)
head, worker = cluster.groups("head", "worker")
"""
FOR_ANSIBLE = {
    "roles/python.yaml": "recipes: [python]",
    "recipes/python.py": "from batchyard import Package, recipe\n"
    "@recipe('python')\ndef python(node, settings):\n    yield Package('python3-apt')\n",
}
OURS, ANSIBLE, STOCK = "batchyard", "Ansible + Mitogen", "stock pyinfra"
_STARTS = "systemctl show -p InvocationID ganglia-monitor"


def declare(folder, site, nodes, port=8649, more=', "python"'):
    for name, text in FOR_ANSIBLE.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (file := folder / "versus.py").write_text(INVENTORY.format(site=site, workers=nodes - 1, port=port, more=more))
    return file


def direct_ssh_config(live, folder):
    machines = [machine.tags for machine in live.observation.machines.values()]
    (folder / "known_hosts").write_text("".join(f"{tags.address} {tags.host_key}\n" for tags in machines))
    rows = [f"Host {tags.node}\n  HostName {tags.address}" for tags in machines]
    rows += ["Host *", "User root", f"IdentityFile {live.login.file}", f"UserKnownHostsFile {folder}/known_hosts"]
    (folder / "for_paramiko").write_text("\n".join(rows) + "\n")
    (folder / "for_openssh").write_text("\n".join([*rows, *live.lab.ssh_options("", folder)]) + "\n")
    return folder / "for_openssh", folder / "for_paramiko"


def require_sameness(live, ledger, side):
    if found := work.differences(live, ledger):
        sys.exit(f"{side} did not reach the declared state: {found[:10]}")


def turn(side, inventory, far, *, changes):
    """One timed run, which must leave the declared state, and restart the daemon everywhere or nowhere."""
    with LiveCluster(read_inventory(inventory), Silent()) as live:
        nodes, ledger, folder = list(live.topology.nodes), expected_ledger(live), inventory.parent.parent / "peers"
        folder.mkdir(exist_ok=True)
        pools = work.steps(live, ledger, folder)
        before = each(nodes, lambda node: live.link(node).script(_STARTS, "say"))
        openssh, paramiko = (far, far) if far else direct_ssh_config(live, folder)
        sockets = str(live.lab.sockets / "control"), {name: node.address for name, node in live.topology.nodes.items()}
        if side == ANSIBLE:
            seconds = playbook.run(pools, ledger.uids, folder, openssh, sudo=bool(far))
        elif side == STOCK:
            seconds = stock.run(pools, ledger.uids, folder, paramiko, None if far else sockets, sudo=bool(far))
        else:
            expect = f"{len(nodes)} nodes changed" if changes else "nothing differed"
            seconds = batchyard(inventory, "up", expect=expect) if side == OURS else pyinfra(inventory, expect)
        require_sameness(live, ledger, side)
        after = each(nodes, lambda node: live.link(node).script(_STARTS, "say"))
        if any((old != new) != changes for old, new in zip(before, after, strict=True)):
            sys.exit(f"{side} did not restart what it should, and only that")
        return seconds


def standing(rounds, nodes, folder, far=None):
    site, where = ("far", "40 ms away, by a bastion and sudo") if far else ("containers", "near")
    inventory, sides, ports = declare(folder, site, nodes), (OURS, "through pyinfra", ANSIBLE, STOCK), count(8660)
    batchyard(inventory, "up")
    times = {side: [] for side in sides} | ({} if far else {"floor": []})
    for _ in range(rounds):
        for side, runs in times.items():
            for _ in range(1 if side in (ANSIBLE, STOCK) else 3):
                runs.append(ssh_floor(inventory) if side == "floor" else turn(side, inventory, far, changes=False))
    yield f"No change, {nodes} nodes, {where}", times, "Ansible 25x, pyinfra 6x, the floor at least 0.5x"
    times = {side: [] for side in sides}
    for _ in range(rounds):
        for side, runs in times.items():
            runs.append(turn(side, declare(folder, site, nodes, next(ports)), far, changes=True))
    yield f"One setting, {nodes} nodes, {where}", times, "Ansible 10x, pyinfra 4x"


def near(rounds, nodes, folder):
    try:
        yield from standing(rounds, nodes, folder)
    finally:
        destroy(folder / "versus.py")


def far(rounds, nodes, folder):
    with far_site(declare(folder, "containers", nodes)) as ssh_config:
        yield from standing(rounds, nodes, folder, ssh_config)


def _by_playbook(inventory):
    """Less the CPU time in which this process carries the packages to the nodes."""
    seconds, folder = boot_floor(inventory), inventory.parent.parent / "peers"
    folder.mkdir(exist_ok=True)
    with LiveCluster(read_inventory(inventory), Silent()) as live, ExitStack() as lent:
        ledger = ledger_gaps(live, Ledger())
        for node in live.topology.nodes:
            lent.enter_context(lent_network(live.target(node), quiet_daemons=True))
        pools, start = work.steps(live, ledger, folder), time.process_time()
        seconds += playbook.run(pools, ledger.uids, folder, direct_ssh_config(live, folder)[0], naked=True)
        seconds -= time.process_time() - start
        require_sameness(live, ledger, ANSIBLE)
    return seconds


def naked(rounds, nodes, folder):
    """Both sides have the bare base, and no more."""
    inventory, times, shared = declare(folder, "containers", nodes), {OURS: [], ANSIBLE: []}, folders.cache()
    (folder / "sites").mkdir()
    (folder / "sites/naked.yaml").write_text("provider: containers\nbake: false\n")
    batchyard(inventory, "image", "build")
    base, own = cache.folder(Order(SYSTEMS["debian-12"]).keys[0]), folder.parent / "cache"
    try:
        for _ in range(rounds):
            shutil.copytree(base, own / "images" / base.name, copy_function=os.link)
            os.environ["BATCHYARD_CACHE"] = str(own)
            times[OURS].append(batchyard(declare(folder, "containers", nodes, more=""), "up", expect="a job ran"))
            destroy(inventory)
            times[ANSIBLE].append(_by_playbook(declare(folder, "naked", nodes, more="")))
            destroy(inventory)
            shutil.rmtree(own)
    finally:
        destroy(inventory)
        os.environ["BATCHYARD_CACHE"] = str(shared)
    yield f"From naked, {nodes} nodes", times, "Ansible 3x"


def main():
    cases = {"near": (near, 50), "far": (far, 50), "naked": (naked, 20)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases, nargs="+", default=cases)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nodes", type=int)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    options, results = parser.parse_args(), {}
    with scratch_home() as scratch:
        for name in options.only:
            measure, nodes = cases[name]
            for title, times, target in measure(options.rounds, options.nodes or nodes, scratch / name):
                show(title, times, target)
                results[title] = times
    if options.chart:
        from chart import draw

        draw(results, options.chart)


if __name__ == "__main__":
    main()

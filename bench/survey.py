"""Probing beside bare SSH, the report of a large fleet, and the error of predictions. See `docs/performance.md`."""

from gevent import monkey

monkey.patch_all()

import argparse
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

from batchyard.lifecycle.live import LiveCluster
from batchyard.probing.run import Bundle
from batchyard.project.files import read_inventory
from batchyard.project.probes import read_probes
from batchyard.survey.page import page
from batchyard.survey.sheet import as_csv
from run import in_containers
from simulated.fleet import fleet
from timing import BIN, REPOSITORY, batchyard, destroy, scratch_home, show, ssh_floor, timed

# Each takes a few seconds on one core.
JOBS = {
    "ROOT, filling a histogram": 'root -b -q -l -e \'TH1F h("h", "", 99, -4, 4); '
    "for (int i = 0; i < {n}00000; i++) h.Fill(gRandom->Gaus());'",
    "gzip": "seq {n}0000 | gzip -9 >/dev/null",
    "awk, a Monte Carlo integral": "awk 'BEGIN {{ for (i = 0; i < {n}00000; i++) s += exp(-rand() * rand()) }}'",
}
SIZES = dict(zip(JOBS, (1500, 1200, 600), strict=True))
SPEEDS = """from batchyard import Cluster, Pool
cluster = Cluster(name="speeds", site={site!r}, attributes={{"users": {{"alice": {{}}}}}}, pools=[
    Pool("head", roles=["slurm_server"]), Pool("worker", roles=["slurm_worker", "root"], count={count})])
"""


def here():
    """What the shipped probes find on this machine."""
    bundle = Bundle(read_probes(REPOSITORY))
    said = subprocess.run(["sh", "-c", bundle.script], input=bundle.archive, capture_output=True, check=True).stdout
    return bundle.read(said, "here", 0, time.time()).results


def probing(rounds, folder):
    inventory, times = in_containers(100, folder), {"floor": [], "batchyard": [], "OpenSSH": []}
    script = "".join(f"(\n{program.decode()}\n)\n" for program in read_probes(REPOSITORY).values())
    (folder / "probes.sh").write_text(script)
    one = f"ssh -F {folder}/ssh.conf -o KexAlgorithms=curve25519-sha256 $0 sh <{folder}/probes.sh"
    try:
        batchyard(inventory, "up")
        timed("sh", "-c", f"{BIN}/batchyard -i {inventory} ssh-config >{folder}/ssh.conf")
        for _ in range(rounds):
            times["floor"].append(ssh_floor(inventory, shlex.join(["exec", "sh", "-c", script])))
            times["batchyard"].append(batchyard(inventory, "probe", expect="worker-99"))
            names = "{ echo head-1; seq -f worker-%g 99; }"
            times["OpenSSH"].append(timed("sh", "-c", f'{names} | xargs -n1 -P64 sh -c "$0"', one, expect="glibc"))
    finally:
        destroy(inventory)
    show("Probing 100 containers", times, "1.5x")


def report(rounds, folder):
    results, times = here(), {"page": [], "CSV": [], "JSON": []}
    for _ in range(rounds):
        for name, spell in zip(times, (page, lambda f: as_csv(f.rows), lambda f: json.dumps(f.to_json())), strict=True):
            made, start = fleet(results, 7000, 60), time.monotonic()
            size = len(spell(made))
            times[name].append(time.monotonic() - start)
            print(f"  {name}: {size / 1e6:.1f} MB", file=sys.stderr)
    show("The report of 7,000 nodes at 60 sites", times, "seconds")


def _job_seconds(live, node, name):
    """As a job of alice's, by the node's own clock."""
    steps = f"date +%s.%N; {JOBS[name].format(n=SIZES[name])} >/dev/null; date +%s.%N"
    job = f"runuser -u alice -- srun -D /tmp -w {node} sh -l"
    reply = live.link(live.head).run(job, steps.encode(), 3000)
    start, end = map(float, reply.text.split())
    return end - start


def _throttle(live, node, share):
    """Through the container's cgroup, as a cloud does with a core that it has sold twice."""
    name = f"batchyard-bench-{live.lab.sockets.name}-{node}"
    own = next(Path("/sys/fs/cgroup").glob(f"**/batchyard-{live.lab.sockets.name}/containers/speeds/machines/{node}"))
    if Path("/sys/fs/cgroup/cgroup.controllers").exists():
        for parent in reversed(own.parents[:-3]):
            (parent / "cgroup.subtree_control").write_text("+cpu")
        (own / "cpu.max").write_text(f"{int(share * 20000)} 20000")
        return None
    (group := Path("/sys/fs/cgroup/cpu", name)).mkdir()
    (group / "cpu.cfs_period_us").write_text("20000")
    (group / "cpu.cfs_quota_us").write_text(str(int(share * 20000)))
    for pid in (pid for file in own.rglob("cgroup.procs") for pid in file.read_text().split()):
        (group / "cgroup.procs").write_text(pid)
    return group


def prediction(rounds, folder):
    """From a plain container to throttled ones, and to an emulated VM. It needs root."""
    found, groups = {}, []
    for site, shares in (("containers", (1, 0.6, 0.3)), ("lab", (1,))):
        (inventory := folder / f"{site}.py").write_text(SPEEDS.format(site=site, count=len(shares)))
        try:
            batchyard(inventory, "up")
            with LiveCluster(read_inventory(inventory)) as live:
                for number, share in enumerate(shares, 1):
                    node = f"worker-{number}"
                    groups += [_throttle(live, node, share)] if share < 1 else []
                    command = [BIN / "batchyard", "-i", inventory, "bench", "cpu", node, "--json"]
                    command += ["--host"] * (share == 1)
                    said = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
                    for host in said["hosts"]:
                        print(
                            f"{site}: a guest scores {host['guests']:.2f}, its host {host['per_core']:.1f}", flush=True
                        )
                    seconds = {name: _job_seconds(live, node, name) for name in JOBS}
                    found[f"{site} at {share:.0%}"] = said["groups"][0]["by_the_clock"], seconds
        finally:
            destroy(inventory)
            while groups:
                if group := groups.pop():
                    group.rmdir()
    (_, (score, reference)), *others = found.items()
    print(f"Predictions from a container that scores {score:.1f} (published: about 15%)")
    for place, (own, seconds) in others:
        errors = {name: reference[name] * score / own / seconds[name] - 1 for name in JOBS}
        print(f"  {place}, which scores {own:.1f}: a mean error of {fmean(map(abs, errors.values())):.0%}")
        for name, error in errors.items():
            print(f"    {name}: {reference[name]:.1f} s there, {seconds[name]:.1f} s here, predicted {error:+.0%}")


def main():
    cases = {"probing": probing, "report": report, "prediction": prediction}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases, nargs="+", default=cases)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with scratch_home() as scratch:
        for name in options.only:
            cases[name](options.rounds, scratch)


if __name__ == "__main__":
    main()

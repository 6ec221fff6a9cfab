"""Leases on three lent libvirtd, beside the head's. The owner's load is a process in a host's cgroup."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from batchsite import Site
from yard import ROOT, Yard, eventually

pytestmark = pytest.mark.long
BOOT = "cat /proc/sys/kernel/random/boot_id"
LENT = ("hv1", "hv2", "hv3")
# A host has room for one guest. Memory is the load, since all hosts share two cores with the other tests.
SITE = """
provider: lab
hypervisors: 4
policies:
  - {{hosts: "hv[123]", memory: 1200M, within: {within}}}
leases: {{calm: 10s}}
"""
OWNER = "import sys; input(); held = b'x' * (int(sys.argv[1]) << 20); print(flush=True); sys.stdin.read()"


class Farm(Site):
    def lend(self, within="150s"):
        self.yard.write("inventories/sites/farm.yaml", SITE.format(within=within))

    @contextmanager
    def owner(self, host, mebibytes=1200):
        group = next(Path("/sys/fs/cgroup").glob(f"**/batchyard-{self.live.lab.sockets.name}/hypervisors/{host}"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([sys.executable, "-c", OWNER, str(mebibytes)], **pipes) as process:
            self.yard.run(*ROOT, "tee", group / "cgroup.procs", stdin=str(process.pid))
            process.stdin.write(b"\n")
            process.stdout.readline()
            yield time.monotonic()

    @contextmanager
    def watching(self):
        with self.yard.background("watch", "--interval", "2s", status=130) as self.watch:
            try:
                yield
            finally:
                print("\n".join(row for row in self.watch.said.splitlines() if '"event": "cycle"' not in row))
            assert "a limit was missed" not in self.watch.said
            self.watch.process.send_signal(signal.SIGINT)

    def told(self, event):
        return [entry for entry in map(json.loads, self.watch.said.split("\n")[:-1]) if entry["event"] == event]

    def request(self, *words):
        return self.yard.json("lease", "request", "worker", *words)["lease"]["id"]

    def lease(self, number):
        return next((each for each in self.yard.json("lease", "list")["leases"] if each["id"] == number), None)

    def becomes(self, number, state, why=""):
        def found():
            time.sleep(2)
            return (lease := self.lease(number))["state"] == state and why in lease["why"] and lease

        return eventually(found, 400)

    def guests(self, host):
        return [name.removeprefix("demo-") for name in self.yard.virsh("list", "--name", host=host).stdout.split()]

    def is_left(self, host, since, within):
        eventually(lambda: time.sleep(1) or not self.guests(host), within + 30)
        return time.monotonic() - since <= within


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("farm")) as yard, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHYARD_HOME", str(yard.home))
        farm = Farm(yard, "slurm", "farm")
        farm.lend()
        farm.declare(count=(0, 4), head='memory="512M"', worker='memory="640M", leased=True')
        yard.batchyard("up")
        farm.connect()
        yield farm
        farm.live.close()


@pytest.fixture
def farm(cluster):
    yield cluster
    if numbers := [each["id"] for each in cluster.yard.json("lease", "list")["leases"]]:
        cluster.yard.batchyard("lease", "cancel", "--now", "-y", *numbers)
    cluster.batch.cancel([job.id for job in cluster.batch.jobs()])
    assert cluster.yard.nodes("host") == {"head-1": "hv4"} and not cluster.batch.workers()
    cluster.lend()


def test_a_guest_migrates_with_its_job_and_a_queued_one_starts(farm):
    yard = farm.yard
    assert "could never start" in yard.batchyard("lease", "request", "worker", "4", status=2).stderr
    assert "lease request" in yard.batchyard("scale", "worker", "1", status=2).stderr
    second, first = farm.request("1"), farm.request("1", "--priority", "5")
    assert "No watch has run" in yard.batchyard("lease", "list").stderr
    with farm.owner("hv1"), ExitStack() as watch:
        with farm.owner("hv3"):
            watch.enter_context(farm.watching())
            (node,) = farm.becomes(first, "running")["nodes"]
            farm.becomes(second, "waiting", "there is no room")
            assert farm.guests("hv2") == [node]
            farm.run(node, "moved")
            booted = farm.on(node, BOOT)
            yard.batchyard("lease", "cancel", second)
        eventually(lambda: "hv3   open" in yard.batchyard("lease", "explain").stdout)
        time.sleep(10)
        with farm.owner("hv2") as since:
            print(said := yard.batchyard("lease", "explain").stdout)
            assert f"migrate {node} (lease {first}) to hv3" in said
            third = farm.request("1")
            farm.becomes(third, "waiting", "admission has stopped")
            assert farm.is_left("hv2", since, 150)
            assert (farm.guests("hv3"), farm.on(node, BOOT)) == ([node], booted)
            farm.becomes(third, "waiting", "there is no room")
    with farm.owner("hv2"), farm.watching():
        assert farm.becomes(third, "running")["nodes"] == farm.guests("hv1")
        print(yard.batchyard("lease", "list").stdout)
        assert "goes when its jobs have ended" in yard.batchyard("lease", "cancel", "-y", first).all
        farm.finish("moved")
        eventually(lambda: not farm.lease(first), 120)
        assert farm.notes("moved") == ["start a b", "end"] and farm.guests("hv3") == []


def test_a_lease_sleeps_as_a_whole_and_an_interactive_one_is_queued_again(farm):
    yard, (pair, single) = farm.yard, (farm.request("2"), farm.request("1", "--interactive"))
    farm.lend("60s")
    with farm.watching():
        (first, second), (third,) = (farm.becomes(number, "running")["nodes"] for number in (pair, single))
        hosts = yard.nodes("host")
        jobs = {name: farm.run(node, name) for node, name in ((first, "asleep"), (third, "again"))}
        booted = farm.on(first, BOOT)
        with farm.owner(hosts[second]) as since, farm.owner(hosts[first]), farm.owner(hosts[third]):
            assert all(farm.is_left(hosts[node], since, 60) for node in (first, second, third))
            farm.becomes(pair, "suspended", "no room to resume")
            assert "it is interactive" in farm.becomes(single, "waiting")["cause"]
            print(yard.batchyard("lease", "list").stdout, yard.batchyard("status").all)
            assert farm.job(jobs["again"]).state == "queued"
            assert yard.changes("up") <= {("head-1", "update", "file /etc/hosts")}
            time.sleep(120)  # Slurm tries its nodes every 100 s
            assert farm.job(jobs["asleep"]).nodes == (first,) and not any(map(farm.guests, LENT))
        farm.becomes(pair, "running")
        assert farm.on(first, BOOT) == booted and abs(float(farm.on(first, "date +%s")) - time.time()) < 10
        farm.finish("asleep")
        farm.finish("again")
        assert farm.notes("asleep") == ["start a b", "end"]
        assert farm.notes("again") == ["start a b", "start a b", "end"]
        eventually(lambda: farm.recorded(jobs["asleep"]))
        farm.settles()


def test_a_late_migration_gives_way_to_a_suspension(farm):
    yard, number = farm.yard, farm.request("1", "--duration", "1h")
    farm.lend("90s")
    with farm.watching():
        (node,) = farm.becomes(number, "running")["nodes"]
        host = yard.nodes("host")[node]
        farm.run(node, "late")
        yard.virsh("migrate-setspeed", f"demo-{node}", "1", host=host)
        with farm.owner(host) as since:
            eventually(lambda: sum(node in farm.guests(each) for each in LENT) == 2)
            assert [each["name"] for each in yard.json("lease", "explain")["hosts"] if node in each["nodes"]] == [host]
            assert farm.is_left(host, since, 90)
            assert "its migration ran late" in farm.becomes(number, "suspended")["cause"]
        farm.becomes(number, "running")
        farm.finish("late")
        assert farm.notes("late") == ["start a b", "end"]
        assert [farm.guests(each) for each in LENT].count([node]) == 1


def test_a_tight_limit_is_kept_by_a_stop_and_a_dead_node_is_replaced(farm):
    yard, number = farm.yard, farm.request("1")
    farm.lend("6s")
    yard.batchyard("watch", "--once")
    with farm.watching():
        (node,) = farm.becomes(number, "running")["nodes"]
        farm.run(None, "stopped")
        with farm.owner(host := yard.nodes("host")[node]) as since:
            assert farm.is_left(host, since, 6 + 2)
            eventually(lambda: len(farm.notes("stopped")) == 2, 400)
        assert "would not end in time" in farm.told("stop")[0]["why"]
        (node,) = farm.becomes(number, "running")["nodes"]
        yard.virsh("destroy", f"demo-{node}", host=yard.nodes("host")[node])
        eventually(lambda: len(farm.notes("stopped")) == 3, 400)
        farm.finish("stopped")


def test_a_guest_makes_way_after_its_pool_is_renamed_and_its_lease_outlasts_that(farm):
    yard, number = farm.yard, farm.request("1")
    yard.batchyard("watch", "--once")
    (node,) = farm.lease(number)["nodes"]
    host, inventory = yard.nodes("host")[node], yard.folder / yard.inventory
    declared = inventory.read_text()
    inventory.write_text(declared.replace('"worker"', '"lent"'))
    assert "no leased pool now" in yard.batchyard("lease", "list").stderr
    farm.lend("6s")
    with farm.owner(host):
        assert {"node": node, "action": "stop"} in yard.json("watch", "--once")["actions"]
    inventory.write_text(declared)
    assert farm.lease(number)["state"] == "waiting" and not any(map(farm.guests, LENT))

"""A project folder that tests drive as a user would: through the installed commands."""

import copy
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

import pytest
import testinfra

from batchyard.lifecycle.live import LiveCluster
from batchyard.project.files import read_inventory
from batchyard.ssh.keys import KeyPair

REPOSITORY = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
SSH = shutil.which("ssh")
ROOT = [] if os.geteuid() == 0 else ["sudo"]
# `make test-all` runs the node tests on Debian 13 too, which has no Ganglia.
IMAGE = os.environ.get("BATCHYARD_TEST_IMAGE")
HEAD = 'Pool("head", roles=["slurm_server", "ganglia_collector"])'
WORKERS = 'Pool("worker", roles=["slurm_worker", "ganglia_agent"], count=2)'
needs_ganglia = pytest.mark.skipif(IMAGE == "debian-13", reason="Debian 13 has no Ganglia")
needs_accounting = pytest.mark.skipif(IMAGE == "debian-13", reason="its libmariadb3 11.8.10 stops slurmdbd")


def eventually(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"still false after {seconds} s"
        time.sleep(0.3)
    return result


def torque_attributes():
    """Skips the test when there is no Torque to run."""
    if not (archive := os.environ.get("BATCHYARD_TORQUE_ARCHIVE")):
        pytest.skip("BATCHYARD_TORQUE_ARCHIVE names no archive of Torque, which no registry has")
    file = Path(archive).resolve()
    return {"torque": {"archive": str(file), "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}}


def examples(page):
    """The files that a page of the docs shows, by their paths."""
    text = (REPOSITORY / "docs" / page).read_text()
    return dict(re.findall(r"<!-- file: (\S+) -->\n```\w*\n(.*?)```", text, re.DOTALL))


class Running:
    def __init__(self, yard, words):
        self._file = yard.write(f"said/{time.monotonic_ns()}", "")
        with self._file.open("w") as file:
            self.process = yard.start(BIN / "batchyard", *words, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    @property
    def said(self):
        return self._file.read_text()

    def awaits(self, text, seconds=120):
        eventually(lambda: text in self.said or self.process.poll() is not None, seconds)
        assert text in self.said


class Yard:
    def __init__(self, base):
        # Spaces, a comma and a colon, which shell and mount options would trip over.
        self.folder, self.home = base / "my project", base / "home of, a:lab"
        self.inventory = "inventories/demo.py"
        self.environment = {"BATCHYARD_HOME": str(self.home)}
        self.write("deploys/cluster.py", (REPOSITORY / "deploys/cluster.py").read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        records = [("containers", file.parent.name) for file in self.home.glob("lab/containers/[!_]*/record.json")]
        records += [("lab", file.stem.split(".")[1]) for file in self.home.glob("lab/libvirt/etc/qemu/batchyard.*")]
        several = {file.stem.split(".")[1] for file in self.home.glob("lab/hypervisors/*/libvirt/etc/qemu/batchyard.*")}
        records += [("several", name) for name in several]
        parts = [name for _, name in records if "-at-" in name]  # they go with their clusters
        records = [(site, name) for site, name in records if name not in parts]
        shutil.rmtree(self.folder)
        for name in parts:
            self.write(f"inventories/sites/{name.partition('-at-')[2]}.yaml", "provider: lab")
        hypervisors, shared = len(list(self.home.glob("lab/hypervisors/hv*"))), self.home / "lab/hypervisors/storage"
        site = f"provider: lab\nhypervisors: {hypervisors}\nshared_storage: {shared.exists()}\n"
        self.write("inventories/sites/several.yaml", site)
        for site, name in records:
            self.declare('Pool("any")', site=site, name=name)
            self.batchyard("down", "--now", "-y", "--delete-data", name)
        assert self.lab_processes() == []
        shutil.rmtree(self.home, ignore_errors=True)

    def beside(self, name):
        """Another project, whose clusters are in the same lab."""
        other = copy.copy(self)
        other.folder, other.environment = self.folder.with_name(name), dict(self.environment)
        other.write("deploys/cluster.py", (REPOSITORY / "deploys/cluster.py").read_text())
        return other

    def in_lab(self, script, **options):
        """As root, in the lab's own namespaces."""
        supervisor = max(int(row.split()[0]) for row in self.lab_processes() if "supervisor.py" in row)
        return self.run(*ROOT, "nsenter", "-t", supervisor, "-n", "-m", "-p", "sh", "-ec", script, **options).stdout

    def failed_checks(self, *words):
        checks = self.json(*words or ["verify"], status=None)["checks"]
        return {check["name"]: check["detail"] for check in checks if not check["ok"]}

    def write(self, path, text):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        return file

    def declare(self, *pools, site="containers", name="demo", features=None, **attributes):
        pools = pools or (HEAD, WORKERS)
        names = re.findall(r'Pool\("(\w+)"', " ".join(pools))
        rows = ["from batchyard import Cluster, Pool", f"cluster = Cluster(name={name!r}, site={site!r}, pools=["]
        rows += [*(f"    {pool}," for pool in pools), f"], attributes={attributes!r})"]
        if features:
            rows[-1] = rows[-1].replace("], ", f"], features={features!r}, ", 1)
        if IMAGE:
            rows = [re.sub(r', "ganglia_\w+"', "", row) for row in rows]
            rows[-1] = rows[-1].replace("], ", f"], image={IMAGE!r}, ", 1)
        self.write(self.inventory, "\n".join([*rows, f"{', '.join(names)}, = cluster.groups()", ""]))

    def rendered(self):
        """The declared cluster, once every node's recipes have run."""
        live = LiveCluster(read_inventory(self.folder / self.inventory))
        for node in live.topology.nodes:
            live.wanted(node)
        return live

    def key(self, name):
        """The file of a new private key, and its public half."""
        pair = KeyPair.generate()
        file = self.write(f"private/{name}", pair.private)
        file.chmod(0o600)
        return file, pair.public

    def use_ssh_config(self, text):
        """ssh finds ~/.ssh/config by the password file alone, so a wrapper stands in for one."""
        config = self.write("../ssh_config", text).resolve()  # ProxyJump fails on a path with a space
        self.write("bin/ssh", f'#!/bin/sh\nexec {SSH} -F "{config}" "$@"\n').chmod(0o755)
        self.environment["PATH"] = f"{self.folder / 'bin'}:{os.environ['PATH']}"

    def start(self, *command, **options):
        environment = os.environ | self.environment
        return subprocess.Popen(list(map(str, command)), cwd=self.folder, env=environment, text=True, **options)

    def run(self, *command, status=0, stdin=""):
        process = self.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            done = subprocess.CompletedProcess(command, 0, *process.communicate(stdin, timeout=1500))
        finally:
            process.kill()
        done.returncode, done.all = process.returncode, done.stdout + done.stderr
        assert "Traceback" not in done.all, done.all
        assert status in (None, done.returncode), done.all
        return done

    def batchyard(self, *words, **options):
        return self.run(BIN / "batchyard", *words, **options)

    @contextmanager
    def background(self, *words, status=0):
        """A `batchyard` command that runs beside the block, which waits for its end."""
        running = Running(self, words)
        try:
            yield running
            assert status in (None, running.process.wait(timeout=600)), running.said
            assert "Traceback" not in running.said, running.said
        finally:
            running.process.kill()
            running.process.wait()

    def pyinfra(self, *words, **options):
        return self.run(BIN / "pyinfra", self.inventory, *words, **options)

    def deploy(self, *words, **options):
        return self.pyinfra("deploys/cluster.py", *words, **options)

    def json(self, *words, **options):
        at = 2 if words[0] in ("site", "bench", "lease") else 1
        return json.loads(self.batchyard(*words[:at], "--json", *words[at:], **options).stdout)

    def changes(self, command="plan", *words, **options):
        found = self.json(command, *words, **options)["changes"]
        return {(change["node"], change["action"], change["resource"]) for change in found}

    def nodes(self, key):
        return {node["name"]: node[key] for node in self.json("status")["nodes"]}

    def on(self, node, command, user=None, **options):
        if user:
            return self.batchyard("ssh", node, "--user", user, "--", command, **options).stdout.strip()
        config = self.folder / "ssh.conf"
        if not (config.exists() and f"Host {node}\n" in config.read_text()):
            self.ssh_config()
        return self.run("ssh", "-F", config, node, command, **options).stdout.strip()

    def ssh_config(self):
        return self.write("ssh.conf", self.batchyard("ssh-config").stdout)

    def can_log_in(self, key, user, node):
        rows = [row for row in self.ssh_config().read_text().splitlines() if "IdentityFile" not in row]
        config = self.write("own-key.conf", "\n".join(rows))
        command = ["ssh", "-F", config, "-i", key, "-o", "IdentitiesOnly=yes", "-o", "BatchMode=yes"]
        done = self.run(*command, f"{user}@{node}", "true", status=None)
        assert done.returncode == 0 or re.search("Permission denied|You have no job|Connection closed", done.stderr), (
            done.all
        )
        return done.returncode == 0

    def host(self, node):
        return testinfra.get_host(f"ssh://{node}", ssh_config=str(self.ssh_config()), controlpersist=0)

    def starts(self):
        """An id for the present run of every service, by node and unit. It changes with a restart."""
        command = "cd /run/systemd/units && find . -name 'invocation:*' -printf '%f %l\\n'"
        return {
            (node["name"], row.split()[0].removeprefix("invocation:")): row.split()[1]
            for node in self.json("exec", "all", "--", command)["nodes"]
            for row in node["stdout"].splitlines()
            if "clean" not in row
        }

    def lab_processes(self):
        listing = subprocess.run(["ps", "-eww", "-o", "pid,args"], capture_output=True, text=True).stdout
        return [row for row in listing.splitlines() if str(self.home) in row]

    @property
    def sockets(self):
        return Path(re.search(r"/run/batchyard/\w+", self.batchyard("ssh-config").stdout)[0])

    def virsh(self, *words, host="", **options):
        uri = f"qemu+unix:///system?socket={self.sockets / host}/libvirt-sock"
        return self.run("virsh", "-c", uri, *words, **options)

    def cut_power(self):
        """Kill the lab's supervisor, which takes everything in the lab with it."""
        pids = [row.split()[0] for row in self.lab_processes() if "supervisor.py" in row]
        subprocess.run([*ROOT, "kill", "-KILL", *pids], check=False)
        eventually(lambda: not self.lab_processes())

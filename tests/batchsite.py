"""A cluster with any of the batch systems, and jobs that a test can hold and release."""

from contextlib import contextmanager

import pytest

from batchyard.lifecycle.live import LiveCluster
from batchyard.project.files import read_inventory
from batchyard.ssh.tunnel import Tunnel
from batchyard.tasks import Task
from yard import Yard, eventually, torque_attributes

ROLES = {
    "slurm": ("slurm_server", "slurm_worker"),
    "torque": ("torque_server", "torque_worker"),
    "htcondor": ("htcondor_manager", "htcondor_execute"),
}
# As a user would submit the script `job` for one node.
SUBMIT = {
    "slurm": "sbatch -w {node} job",
    "torque": "qsub -l nodes={node} job",
    "htcondor": """condor_submit executable=job 'requirements=Machine=="{node}.internal"' -queue 1 </dev/null""",
}
ANYWHERE = {"slurm": "sbatch job", "torque": "qsub job", "htcondor": "condor_submit executable=job -queue 1 </dev/null"}
SERVER = {"slurm": "slurmctld", "torque": "pbs_server", "htcondor": "condor"}
# A file system under the real guard, which a test can fail at will, and software that only workers have.
RECIPE = """
from batchyard import File, recipe
from batchyard.recipes.mounts import Guarded, guarded

@recipe("extras")
def extras(node, settings):
    yield from guarded("/required", Guarded(), "! ls /run/broken", source="none", kind="tmpfs")
    yield File("/etc/profile.d/batchyard-90-test.sh", "export FROM_THE_WORKER='a b'\\n")
"""


class Site:
    def __init__(self, yard, system, place):
        self.yard, self.system, self.place = yard, system, place
        self.attributes = torque_attributes() if system == "torque" else {}
        yard.write("recipes/extras.py", RECIPE)
        yard.write("roles/extras.yaml", "recipes: [extras]")

    def declare(
        self, count=2, roles=None, *, head="", worker="", more=(), head_roles=(), worker_roles=(), **attributes
    ):
        """`head` and `worker` are more arguments for those pools."""
        server, execute = roles or ROLES[self.system]
        image = "debian-13" if self.system == "htcondor" else "debian-12"
        self.yard.declare(
            f'Pool("head", roles={[server, *head_roles]}, image="{image}", {head})',
            f'Pool("worker", roles={[execute, "extras", *worker_roles]}, count={count}, image="{image}", {worker})',
            *(f'Pool("{name}", roles=["{execute}", "extras"], image="{image}", {rest})' for name, rest in more),
            site=self.place,
            users={"alice": {}},
            **self.attributes,
            **attributes,
        )

    def connect(self):
        self.live = LiveCluster(read_inventory(self.yard.folder / self.yard.inventory))

    @property
    def batch(self):
        self.live.look()
        return self.live.batch()

    def machines(self):
        """An id for each node's present machine."""
        self.live.look()
        return {node: machine.tags.host_key for node, machine in self.live.observation.machines.items()}

    def kill(self, node):
        """Cut its power."""
        if self.place == "lab":
            self.yard.virsh("destroy", f"demo-{node}")
        else:
            self.live.lab.run("kill", f"containers/demo/machines/{node}")
        eventually(lambda: self.live.sites.home.state(node) == "stopped")

    def on(self, node, command):
        self.live.look()
        return self.live.link(node).run(command).text.strip()

    def start(self, node, name, options=""):
        """A job of alice's that notes each start and its end, and waits to be released."""
        script = f"""#!/bin/sh
echo "start $FROM_THE_WORKER" >>/home/alice/{name}.notes
until [ -e /home/alice/{name}.release ]; do sleep 0.2; done
echo end >>/home/alice/{name}.notes
"""
        before = {job.id for job in self.batch.jobs()}
        command = SUBMIT[self.system].format(node=node) if node else ANYWHERE[self.system]
        command = command.replace(" ", f" {options} ", 1)
        submit = f"mkdir {name} && cd {name} && cat >job && chmod +x job && {command}"
        self.yard.on("head-1", submit, user="alice", stdin=script)
        (job,) = {job.id for job in self.batch.jobs()} - before
        return job

    def run(self, node, name, options=""):
        job = self.start(node, name, options)
        eventually(lambda: self.notes(name), 200)
        return job

    def notes(self, name):
        return [row.strip() for row in self.head(f"cat /home/alice/{name}.notes").splitlines()]

    def head(self, command):
        return self.on("head-1", command)

    def finish(self, name):
        self.head(f"touch /home/alice/{name}.release")
        eventually(lambda: "end" in self.notes(name), 200)

    def job(self, job):
        return next((found for found in self.batch.jobs() if found.id == job), None)

    def recorded(self, job):
        """Whether the scheduler has it down as ended well."""
        number = job.partition("@")[0]
        asked = {
            "slurm": f"grep '^JobId={number} .*JobState=COMPLETED' /srv/state/slurm/finished-jobs.log",
            "torque": f"grep -h ';E;{number};.*Exit_status=0' /srv/state/torque/server_priv/accounting/*",
            "htcondor": f"condor_history {number} -af ExitCode | grep -x 0",
        }
        return bool(self.head(asked[self.system]))

    def states(self):
        return {node: worker.state for node, worker in self.batch.workers().items()}

    def settles(self):
        eventually(lambda: not self.batch.jobs() and set(self.states().values()) == {"idle"})

    def passes_over(self, job):
        """A job that was submitted later has run elsewhere, so the scheduler has seen this one and left it."""
        name = f"after{len(self.head('ls /home/alice').split())}"
        self.start("worker-2", name)
        self.finish(name)
        return self.job(job).state == "queued"


@contextmanager
def batch_site(folder, system, place="containers", **declared):
    with Yard(folder) as yard, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHYARD_HOME", str(yard.home))
        site = Site(yard, system, place)
        site.declare(**declared)
        site.proven = yard.json("up")["proven"]
        site.connect()
        try:
            yield site
        finally:
            site.live.close()


@contextmanager
def alices_login(site):
    """The cluster as another's site: her own key, a login that talks, and no inventory."""
    (key, public), host_key = site.yard.key("alice"), site.machines()["head-1"]
    site.head(
        f"runuser -u alice -- sh -c 'cd; mkdir .ssh; echo {public} >.ssh/authorized_keys'"
        "; echo echo hi | tee /home/alice/.bashrc /home/alice/.profile"
    )
    with Tunnel(site.live.link("head-1"), 22) as tunnel:
        serving, other = Task(tunnel.serve), site.yard.beside("elsewhere")
        known = other.write("../known_hosts", f"[127.0.0.1]:{tunnel.port} {host_key}\n").resolve()
        rows = [
            "Host proxied",
            f"ProxyCommand bash -c 'exec 3<>/dev/tcp/%h/{tunnel.port}; cat <&3 & cat >&3; kill $!'",
            "Port 1",
            f"HostKeyAlias [127.0.0.1]:{tunnel.port}",
            "Host far proxied",
            "HostName 127.0.0.1",
            f"Port {tunnel.port}",
            f'IdentityFile "{key}"',
            f"UserKnownHostsFile {known}",
        ]
        other.use_ssh_config("\n".join(rows))
        yield other
        serving.cancel()
    site.head("rm /home/alice/.bashrc /home/alice/.profile")

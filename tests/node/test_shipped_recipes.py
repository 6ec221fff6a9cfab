"""Each shipped recipe works on a real node."""

import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from yard import HEAD, eventually, needs_ganglia


@pytest.fixture(scope="module")
def cluster(shared_yard):
    worker = 'Pool("worker", roles=["slurm_worker", "ganglia_agent"], cpus=2, volumes={"scratch": "1G"})'
    shared_yard.declare(HEAD, worker, users={"alice": {}, "bob": {"uid": 4711, "shell": "/bin/sh"}})
    shared_yard.batchyard("up")
    return shared_yard


@pytest.fixture(params=["head-1", "worker-1"])
def node(cluster, request):
    return cluster.host(request.param)


def test_the_second_run_changes_nothing(cluster):
    assert cluster.changes("up") == set()


def test_no_unit_has_failed(node):
    assert node.check_output("systemctl --failed --no-legend") == ""


def test_every_node_knows_every_name(cluster, node):
    for name, address in cluster.nodes("address").items():
        assert node.check_output("getent hosts %s", name).split() == [address, name]


def test_sshd_takes_keys_only(node):
    settings = node.check_output("sshd -T -C user=root").splitlines()
    assert {"authenticationmethods publickey", "authorizedkeysfile /etc/ssh/authorized_keys/root"} <= set(settings)


def test_users_are_the_same_everywhere(node):
    assert [(node.user(name).uid, node.user(name).gid) for name in ("alice", "bob")] == [(10000, 10000), (4711, 4711)]
    assert node.user("bob").shell == "/bin/sh"
    assert (node.file("/home/alice").user, node.file("/home/alice").mode) == ("alice", 0o700)


def test_users_cannot_read_secrets(node):
    for path in ("/etc/munge/munge.key", "/var/lib/batchyard/manifest", "/srv/state/batchyard/ledger"):
        assert node.run("runuser -u alice -- cat %s", path).failed


def test_a_worker_has_its_pools_size_and_volumes(cluster):
    assert cluster.on("head-1", "sinfo -h -o '%c %m %f'") == "2 1024 worker"
    assert cluster.host("worker-1").mount_point("/srv/scratch").exists


@pytest.mark.parametrize(
    ("lines", "options", "files"),
    [
        ("", "job", {"job.o{}": "out", "job.e{}": "err"}),
        ("#PBS -N name", "job", {"name.o{}": "out", "name.e{}": "err"}),
        ("#PBS -o my.log -j oe  # both", "job", {"my.log": "out\nerr"}),
        ("#PBS -N name", "-N other job", {"other.o{}": "out"}),
        ("#PBS -o log.$PBS_JOBID", "job", {"log.{}": "out"}),
        ("#PBS -t 3-3", "job", {"job.o{}.3": "out3"}),
        ("#PBS -l nodes=1:ppn=2\nwc -l <$PBS_NODEFILE", "job", {"job.o{}": "2\nout"}),
        ("#PBS -l nodes=2:ppn=2,walltime=1:00\necho $PBS_NP", "-l nodes=1 job", {"job.o{}": "1\nout"}),
        ("#PBS -l nodes=2\necho $PBS_NP", "-l walltime=1:00,nodes=1 job", {"job.o{}": "1\nout"}),
        ("#PBS -r n\nscontrol show job $PBS_JOBID | grep -o Requeue=.", "job", {"job.o{}": "Requeue=0\nout"}),
        ("", "<job", {"STDIN.o{}": "out"}),
    ],
)
def test_qsub_puts_output_where_torque_would(cluster, lines, options, files):
    script = f"{lines}\necho out$PBS_ARRAYID; echo err >&2\n"
    submit = f"cd $(mktemp -d -p ~) && pwd && cat >job && qsub {options}"
    folder, job = cluster.on("head-1", submit, user="alice", stdin=script).split()
    eventually(lambda: not cluster.on("head-1", "squeue -h"))
    for name, content in files.items():
        assert cluster.on("head-1", f"cat {folder}/{name.format(job)}") == content


@needs_ganglia
@pytest.mark.parametrize("page", ["", "?c=demo&h=worker-1", "?c=demo&p=1", "cubism_form.php", "mobile.php"])
def test_ganglias_pages_do_not_crash(cluster, page):
    fetch = f"exec 3<>/dev/tcp/127.0.0.1/8080; printf 'GET /ganglia/{page} HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    eventually(lambda: "worker-1" in cluster.on("head-1", "ls /srv/data/ganglia/demo", status=None))
    assert cluster.on("head-1", fetch).startswith("HTTP/1.1 200")
    assert cluster.on("head-1", "grep 'PHP Fatal' /var/log/apache2/error.log || :") == ""


def test_images_hold_no_key_and_no_name(cluster):
    private = re.compile(r"ssh_host_|munge\.key|authorized_keys/|ssl/private/|etc/hostname|resolv\.conf$|mmdebstrap$")
    layers = (cluster.home / "lab/containers/demo/machines/head-1/layers").read_text().strip().split(":")
    assert len(layers) == 2
    for layer in layers:
        with tarfile.open(Path(os.environ["BATCHYARD_CACHE"], "images", Path(layer).name, "layer.tar")) as tar:
            files = {member.name: member.size for member in tar if member.isfile()}
        assert [name for name in files if name.startswith(("./etc", "./var", "./root")) and private.search(name)] == []
        assert files["./etc/machine-id"] == 0


def test_prune_spares_what_is_in_use_and_machines_do_without_the_cache(cluster, tmp_path, monkeypatch):
    def keys(command):
        return {image["key"] for image in json.loads(cluster.batchyard("image", command, "--json").stdout)["images"]}

    used = keys("build")
    for key in (*used, "0123456789abcdef"):
        (tmp_path / "images" / key).mkdir(parents=True)
        (tmp_path / "images" / key / "about.json").write_text('{"description": "an image", "created": 0}')
    monkeypatch.setitem(cluster.environment, "BATCHYARD_CACHE", str(tmp_path))
    assert "0123456789abcdef" in cluster.batchyard("image", "prune", status=2).stderr
    cluster.batchyard("image", "prune", "--all", "-y")
    assert keys("list") == used
    shutil.rmtree(tmp_path / "images")
    cluster.cut_power()
    assert "a job ran on worker-1" in cluster.batchyard("up").stdout

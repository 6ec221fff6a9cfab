"""A Slurm cluster of containers, used and abused. Each test leaves it as it found it."""

import signal
import subprocess

import pytest

from yard import BIN, HEAD, WORKERS, eventually

USERS = {"alice": {}}


def workers(count):
    return WORKERS.replace("count=2", f"count={count}")


@pytest.fixture(scope="module")
def built(shared_yard):
    shared_yard.declare(users=USERS)
    shared_yard.batchyard("up")
    return shared_yard


@pytest.fixture
def cluster(built):
    yield built
    built.on("head-1", "scancel --state=PENDING; scancel --state=RUNNING", status=None)
    built.declare(users=USERS)
    built.batchyard("up", "-y")
    eventually(lambda: set(built.nodes("batch").values()) == {None, "idle"})


def occupy(cluster, node, user="alice"):
    """Start a job that runs until `release` is called. That gives what the job wrote."""
    script = "until [ -e /tmp/go.$SLURM_JOB_ID ]; do sleep 0.2; done; echo survived"
    job = cluster.on("head-1", f"sbatch --parsable -w {node} --wrap '{script}'", user=user)
    eventually(lambda: cluster.on("head-1", f"squeue -h -j {job} -o %T") == "RUNNING")

    def release():
        cluster.on(node, f"touch /tmp/go.{job}")
        eventually(lambda: not cluster.on("head-1", f"squeue -h -j {job}"))
        return cluster.on("head-1", f"cat /home/{user}/slurm-{job}.out")

    return release


@pytest.mark.parametrize(
    ("damage", "found", "unit"),
    [
        (
            "echo '# mine' >>/etc/ganglia/gmond.conf",
            {("update", "file /etc/ganglia/gmond.conf"), ("restart", "service ganglia-monitor")},
            "ganglia-monitor",
        ),
        ("systemctl stop slurmd", {("start", "service slurmd")}, "slurmd"),
        ("pkill -KILL gmond", {("start", "service ganglia-monitor")}, "ganglia-monitor"),
        ("systemctl mask --now slurmd", {("start", "service slurmd")}, "slurmd"),
        ("dpkg --remove ganglia-monitor", {("install", "package ganglia-monitor")}, "ganglia-monitor"),
        ("dpkg --purge ganglia-monitor", {("install", "package ganglia-monitor")}, "ganglia-monitor"),
    ],
)
def test_drift_is_found_and_only_its_service_restarts(cluster, damage, found, unit):
    starts = cluster.starts()
    cluster.on("worker-2", damage)
    planned = cluster.changes()
    assert {node for node, _, _ in planned} == {"worker-2"}
    assert found <= {change[1:] for change in planned}
    assert not all(check["ok"] for check in cluster.json("verify", status=1)["checks"])
    cluster.batchyard("up")
    assert cluster.changes() == set()
    assert {key for key, _ in cluster.starts().items() ^ starts.items()} == {("worker-2", f"{unit}.service")}


def test_a_disabled_service_is_enabled_without_a_restart(cluster):
    starts = cluster.starts()
    cluster.on("worker-1", "systemctl disable munge")
    assert cluster.changes("up") == {("worker-1", "enable", "service munge")}
    assert cluster.changes() == set()
    assert cluster.starts() == starts


def test_pyinfra_shows_diffs_and_keeps_to_its_limit(cluster):
    cluster.batchyard("exec", "worker", "--", "echo 'nameserver 192.0.2.1' >>/etc/resolv.conf")
    assert "-nameserver 192.0.2.1" not in cluster.deploy("--dry").all
    assert "-nameserver 192.0.2.1" in cluster.deploy("--dry", "--diff").all
    assert "-nameserver 192.0.2.1" in cluster.deploy("-y", "--diff", "--limit", "worker-1").all
    assert cluster.changes() == {("worker-2", "update", "file /etc/resolv.conf")}
    assert "worker-2" in cluster.deploy("--serial", stdin="\n").all
    assert cluster.changes() == set()
    assert "no host" in cluster.deploy("-y", "--limit", "wroker", status=2).all


def test_commands_reach_the_nodes(cluster):
    assert "host=worker-2" in cluster.pyinfra("--limit", "worker", "exec", "--", "echo host=$(hostname)").all
    assert "worker-1" in cluster.pyinfra("fact", "server.Hostname").all
    assert cluster.batchyard("search", 'role == "slurm_worker" and batch == "idle"').stdout == "worker-1\nworker-2\n"
    assert cluster.batchyard("exec", "head", "--", "echo", "a  $b").stdout == "head-1: a  $b\n"
    assert "worker-1: exit status 3" in cluster.batchyard("exec", "worker-1", "--", "exit 3", status=1).stderr
    cluster.batchyard("ssh", "head-1", "--", "exit 7", status=7)
    assert "worker-1 has booted" in cluster.batchyard("console", "worker-1").stdout
    cluster.run("scp", "-F", cluster.ssh_config(), cluster.inventory, "worker-1:/tmp/copy")
    assert cluster.on("worker-1", "cat /tmp/copy").startswith("from batchyard")


def test_a_running_job_survives_restarts_and_is_not_waited_for(cluster):
    release = occupy(cluster, "worker-1")
    cluster.batchyard("exec", "worker-1", "--", "echo x >>/etc/batchyard/slurmd; echo x >>/etc/munge/munge.key")
    cluster.declare(users=USERS, slurm={"worker_timeout": 200})
    outcome = cluster.json("up")
    assert {"service slurmctld", "service slurmd", "service munge"} <= {c["resource"] for c in outcome["changes"]}
    assert outcome["proven"] == ["worker-2"]
    eventually(lambda: "SlurmdTimeout=200" in cluster.on("worker-2", "cat /run/slurm/conf/slurm.conf"))
    assert all(check["ok"] for check in cluster.json("verify")["checks"])
    assert "jobs are running on worker-1" in cluster.batchyard("down", "-y", status=1).stderr
    eventually(lambda: cluster.nodes("batch") == {"head-1": None, "worker-1": "busy", "worker-2": "idle"})
    assert release() == "survived"
    eventually(lambda: cluster.nodes("batch")["worker-1"] == "idle")


@pytest.mark.long
def test_a_mount_waits_for_the_drain_and_other_changes_do_not(cluster):
    release = occupy(cluster, "worker-1")
    cluster.on("worker-1", "echo '# x' | tee -a /etc/systemd/system/home.mount /etc/ssh/authorized_keys/root")
    assert "worker-1 still runs jobs" in cluster.batchyard("up", status=1).stderr
    assert {resource for _, _, resource in cluster.changes()} == {
        "file /etc/systemd/system/home.mount",
        "service home.mount",
    }
    assert cluster.nodes("batch")["worker-1"] == "draining"
    assert release() == "survived"
    assert "a job ran on worker-1" in cluster.batchyard("up").stdout


@pytest.mark.long
def test_a_worker_that_slurm_has_forgotten_joins_again(cluster):
    cluster.on("head-1", "scontrol update NodeName=worker-2 State=DOWN Reason=x; scontrol delete NodeName=worker-2")
    cluster.batchyard("up")
    assert cluster.nodes("batch")["worker-2"] == "idle"


def test_an_administrators_drain_is_left_alone(cluster):
    cluster.on("head-1", "scontrol update NodeName=worker-2 State=DRAIN Reason='bad disk'")
    assert "worker-2 takes no jobs: it is drained (bad disk)" in cluster.batchyard("up").stdout
    assert cluster.nodes("batch")["worker-2"] == "draining"
    cluster.on("head-1", "scontrol update NodeName=worker-2 State=RESUME")


@pytest.mark.long
def test_growing_touches_the_head_and_shrinking_spares_a_busy_worker(cluster):
    cluster.declare(HEAD, workers(14), users=USERS)
    assert "a job ran on worker-3 " in cluster.deploy("-y", "--limit", "worker-3").all
    assert [node for node, state in cluster.nodes("machine").items() if state == "running"][-1] == "worker-3"
    assert {node for node, _, _ in cluster.changes("up")} == {f"worker-{number}" for number in range(4, 15)}
    release = occupy(cluster, "worker-3")
    cluster.declare(users=USERS)
    assert "This destroys worker-3, worker-4" in cluster.batchyard("up", status=2).stderr
    assert "worker-3 still runs jobs" in cluster.batchyard("up", "-y", status=1).stderr
    assert list(cluster.nodes("machine")) == ["head-1", "worker-1", "worker-2", "worker-3"]
    assert release() == "survived"
    cluster.deploy("-y")
    assert cluster.on("head-1", "sinfo -h -o %N; getent hosts worker-3 || :") == "worker-[1-2]"


@pytest.mark.long
def test_an_elastic_pool_keeps_the_nodes_that_it_has(cluster):
    cluster.declare(HEAD, workers((1, 5)), users=USERS)
    assert {node for node, _, _ in cluster.changes("up")} == {"head-1"}  # Slurm learns that the pool may grow
    assert "nothing differed on 3 nodes" in cluster.deploy("-y").all
    assert "worker-3" not in cluster.pyinfra("exec", "--", "hostname").all


@pytest.mark.long
def test_a_removed_user_loses_access_and_keeps_uid_and_home(cluster):
    key, public = cluster.key("bob")
    cluster.declare(users={"bob": {"keys": [public]}, **USERS})
    cluster.batchyard("up")
    uid = cluster.on("worker-1", "id -u bob")
    cluster.on("worker-1", f"echo thesis >draft; mkdir -m700 .ssh; echo {public} >.ssh/authorized_keys", user="bob")
    assert cluster.can_log_in(key, "bob", "head-1")
    session = cluster.start(
        "ssh",
        "-F",
        cluster.ssh_config(),
        "-i",
        key,
        "bob@head-1",
        "echo in; cat",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert session.stdout.readline() == "in\n"
    queued = cluster.on("head-1", "sbatch --parsable --begin=now+1hour --wrap true", user="bob")

    cluster.declare(users={"carol": {}, **USERS})
    cluster.batchyard("up")
    assert session.wait(timeout=20) != 0
    assert not any(cluster.can_log_in(key, "bob", node) for node in ("head-1", "worker-1", "worker-2"))
    assert cluster.on("head-1", f"squeue -h -j {queued} -o %Q") == "0"  # held
    assert cluster.on("head-1", "id -u carol") != uid

    cluster.declare(users={"dave": {"uid": int(uid)}, **USERS})
    assert "belongs to bob" in cluster.batchyard("up", status=2).stderr
    cluster.declare(users={"alice": {"uid": 4711}})
    assert "cannot move" in cluster.deploy("-y", status=2).stderr

    cluster.declare(users={**USERS, "bob": {"shell": "/bin/nosh"}})
    assert "nobody can log in with /bin/nosh" in cluster.batchyard("up", status=1).stderr
    cluster.declare(users={**USERS, "bob": {}})
    cluster.batchyard("up")
    assert cluster.on("worker-2", "id -u; cat draft", user="bob").split() == [uid, "thesis"]


def test_a_removed_administrators_key_is_revoked(cluster):
    key, public = cluster.key("colleague")
    file = cluster.write("keys/colleague.pub", f"\ufeff{public} colleague\r\n".encode())
    cluster.batchyard("up")
    assert cluster.can_log_in(key, "root", "worker-1")
    cluster.on("worker-1", f"mkdir -p .ssh; echo {public} >.ssh/authorized_keys")
    file.unlink()
    cluster.batchyard("up")
    assert not any(cluster.can_log_in(key, "root", node) for node in ("head-1", "worker-1", "worker-2"))


@pytest.mark.long
def test_a_removed_role_stops_its_services(cluster):
    cluster.declare(HEAD, 'Pool("worker", roles=["users"], count=2)', users=USERS)
    cluster.batchyard("up")
    assert (
        cluster.on("worker-1", "pgrep -l 'slurmd|gmond|munged'; ls /etc/systemd/system/*.wants | grep slurm; :") == ""
    )
    assert cluster.on("head-1", "sinfo -hN") == ""
    assert cluster.changes() == set()


def test_no_secret_shows_at_any_verbosity(cluster):
    munge = cluster.on("head-1", "cat /etc/munge/munge.key")
    lab_key = (cluster.home / "lab/key").read_text().splitlines()[2]
    seen = cluster.pyinfra("debug-inventory").all
    for words in (["--dry"], ["-y"]):
        cluster.on("worker-1", "echo x >>/etc/munge/munge.key; sed 's/^/#/' /etc/munge/munge.key >>/etc/resolv.conf")
        seen += cluster.batchyard("plan").all + cluster.deploy(*words, "--diff", "-vvv", "--debug-all").all
    assert "munge.key" in seen and "<secret munge>" in seen
    assert len(munge) == 128 and munge not in seen and lab_key not in seen
    assert munge not in cluster.batchyard("exec", "all", "--", "journalctl --no-pager").stdout


@pytest.mark.long
def test_a_node_with_another_host_key_gets_nothing(cluster):
    swap = "cd /etc/ssh; mv ssh_host_ed25519_key real; ssh-keygen -qN '' -t ed25519 -f ssh_host_ed25519_key"
    cluster.on("worker-2", f"{swap}; systemctl restart ssh")
    assert "worker-2 shows another SSH host key" in cluster.batchyard("up", status=1).stderr
    assert "Host key verification failed" in cluster.batchyard("ssh", "worker-2", "--", "true", status=255).stderr
    cluster.batchyard("down", "-y")


@pytest.mark.long
def test_down_now_queues_running_jobs_again(cluster):
    occupy(cluster, "worker-1")
    job = cluster.on("head-1", "squeue -h -o %i")
    cluster.batchyard("down", "-y", "--now")
    assert cluster.lab_processes() == []
    cluster.batchyard("up")
    assert "Restarts=1" in cluster.on("head-1", f"scontrol show job {job}")


@pytest.mark.long
def test_with_no_scheduler_down_asks_the_workers_for_jobs(cluster):
    occupy(cluster, "worker-2")
    cluster.on("head-1", "systemctl stop slurmctld")
    assert "jobs may be running on worker-2," in cluster.batchyard("down", "-y", status=1).stderr
    cluster.batchyard("up")


@pytest.mark.long
def test_one_up_follows_a_power_cut(cluster):
    cluster.on("head-1", "systemctl restart slurmctld")  # it saves its state, so no cancelled job comes back
    cluster.cut_power()
    assert set(cluster.nodes("machine").values()) == {"stopped"}
    assert "a job ran on worker-1, worker-2" in cluster.batchyard("up").stdout


@pytest.mark.parametrize(("how", "when"), [(signal.SIGINT, "booting"), (signal.SIGKILL, "configuring")])
@pytest.mark.long
def test_an_interrupted_build_fails_and_the_next_run_finishes_it(cluster, how, when):
    cluster.batchyard("down", "-y")
    run = cluster.start(BIN / "pyinfra", cluster.inventory, "deploys/cluster.py", "-y", stderr=subprocess.PIPE)
    next(row for row in run.stderr if when in row)
    run.send_signal(how)
    assert "Traceback" not in run.communicate()[1]
    assert run.returncode != 0
    assert "a job ran on worker-1, worker-2" in cluster.deploy("-y").all


@pytest.mark.long
def test_a_partition_with_jobs_is_not_renamed(cluster):
    release = occupy(cluster, "worker-1")
    cluster.declare(users=USERS, slurm={"queues": {"physics": {}}})
    assert 'It drops the partition "batch"' in cluster.batchyard("up", status=1).stderr
    assert release() == "survived"
    cluster.batchyard("up")
    cluster.on("head-1", "sbatch --begin=now+1hour --wrap true", user="alice")
    cluster.batchyard("down", "-y")
    cluster.declare(users=USERS)
    assert 'It drops the partition "physics"' in cluster.batchyard("up", status=1).stderr
    cluster.declare(users=USERS, slurm={"queues": {"physics": {}}})
    cluster.batchyard("up")
    assert cluster.on("head-1", "squeue -h -o %T") == "PENDING"


@pytest.mark.long
def test_slurm_learns_a_new_size_once_the_machine_has_it(cluster):
    cluster.declare(HEAD, WORKERS.replace("count=2", "count=2, cpus=2"), users=USERS)
    assert "An upgrade is pending: a new size" in cluster.batchyard("plan").stderr
    cluster.batchyard("down", "-y")
    cluster.batchyard("up")
    assert cluster.on("head-1", "sinfo -h -o '%D %c'") == "2 2"
    cluster.batchyard("down", "-y")

"""A cluster of VMs on a site's own NFS server and directory. The tests are steps, and run in order."""

import pytest

from campus import NAME, Campus
from yard import eventually, torque_attributes

pytestmark = pytest.mark.long

WIRING = """mtu: 1400
interfaces:
  fast: {bridge: fast0, mtu: 9000, subnet: 172.20.0.0/24}
  tagged: {bridge: fast0, vlan: 42, subnet: 172.21.0.0/24}
"""
EXPORT = "cd /export && find . -printf '%p %U:%G %m %T@\\n' | sort"
GREEDY = "perl -e '$x = q(a) x ({} << 20); print qq(survived\\n)'"
WAITS = "#!/bin/sh\necho start >>~/{0}; until [ -e ~/{0}.go ]; do sleep 1; done; echo end >>~/{0}\n"


@pytest.fixture(scope="module")
def campus(shared_yard):
    made = Campus(shared_yard, "lab")
    made.yard.batchyard("up")
    made.site(shared_yard, "here", "10.8.0.0/24", WIRING)
    made.before = made.on(EXPORT)
    return made


def declare(yard, campus, system, data="/export/data", **more):
    yard.declare(
        f'Pool("head", roles=["{system}_server"])',
        f'Pool("worker", roles=["{system}_worker"], cpus=2, volumes={{"scratch": "1G"}})',
        site="here",
        users={"bob": {"uid": 4711}},
        verify={"account": "dana"},
        home={"source": f"{NAME}:/export/home", "patience": 10},
        nfs={"mounts": {"/data": {"source": f"{NAME}:{data}", "options": ["ro"], "required": False}}},
        **campus.attributes(),
        **more,
    )


@pytest.fixture(scope="module")
def yard(shared_yard, campus):
    declare(shared_yard, campus, "slurm")
    return shared_yard


def test_site_check_tries_each_mount_from_inside(yard, campus):
    declare(yard, campus, "slurm", data="/export/missing")
    checks = {check["name"]: check for check in yard.json("site", "check", "here", status=1)["checks"]}
    declare(yard, campus, "slurm")
    assert checks["mounting /home"]["ok"] and checks["the directory answers"]["ok"]
    assert [name for name, check in checks.items() if not check["ok"]] == ["mounting /data"]
    assert "No such file or directory" in checks["mounting /data"]["detail"]


def test_up_and_verify_write_nothing_at_the_file_server(yard, campus):
    assert yard.json("up")["proven"] == ["worker-1"]
    checks = yard.json("verify")["checks"]
    assert {"name": "worker-1: runs a user's job", "ok": True, "detail": "as dana"} in checks
    assert yard.changes() == set()
    assert campus.on(EXPORT) == campus.before


def test_a_directory_users_job_reads_the_sites_data_and_writes_to_their_home(yard, campus):
    yard.on("head-1", "sbatch --wait -o out --wrap 'cat /data/run1; echo $TMPDIR'", user="paul")
    found = campus.on("stat -c %u:%g /export/home/paul/out; cat /export/home/paul/out").split()
    assert found[:2] == ["20002:5000", "events"] and found[2].startswith("/srv/scratch/jobs/")


def test_further_interfaces_carry_their_mtu_and_their_vlan(yard):
    links = yard.on("worker-1", "cd /sys/class/net; grep . eth*/mtu; ip -d link show eth1.42 | grep -o 'id 42'").split(
        "\n"
    )
    assert links == ["eth0/mtu:1400", "eth1.42/mtu:1500", "eth1/mtu:9000", "id 42"]
    for address in ("172.20.0.2", "172.21.0.2"):
        assert yard.on("worker-1", f"timeout 20 head -c 7 </dev/tcp/{address}/22") == "SSH-2.0"
    assert yard.on("head-1", "timeout 20 head -c 7 </dev/tcp/172.21.0.3/22") == "SSH-2.0"
    assert "mtu 9000" in yard.in_lab("ip link show fast0")


def test_slurm_holds_a_job_to_its_cores_and_memory(yard):
    assert [yard.on("head-1", f"srun -c {cores} nproc", user="bob") for cores in (1, 2)] == ["1", "2"]
    assert yard.on("head-1", f"srun --mem=100M {GREEDY.format(10)}", user="bob") == "survived"
    greedy = yard.batchyard("ssh", "head-1", "-u", "bob", "--", f"srun --mem=100M {GREEDY.format(150)}", status=None)
    assert "survived" not in greedy.stdout and "Out Of Memory" in greedy.stderr


def test_a_job_cannot_read_the_seed_disk(yard):
    said = yard.on("head-1", "srun sh -c 'cat /sys/block/vdb/serial; head -c 1 /dev/vdb 2>&1; :'", user="dana")
    assert said.startswith("seed") and "Permission denied" in said


def test_a_login_to_a_worker_lands_in_the_users_job(yard, campus):
    assert not yard.can_log_in(campus.key, "dana", "worker-1")
    job = yard.on("head-1", "sbatch --parsable", user="dana", stdin=WAITS.format("one"))
    eventually(lambda: campus.on("cat /export/home/dana/one", status=None))
    said = yard.run("ssh", "-F", yard.ssh_config(), "-i", campus.key, "dana@worker-1", "cat /proc/self/cgroup").stdout
    assert f"/job_{job}/step_extern/" in said


def test_a_file_server_that_is_down_fails_its_check_and_stops_no_job(yard, campus):
    campus.on("systemctl stop nfs-server")
    try:
        eventually(lambda: yard.nodes("batch")["worker-1"] == "down", 90)
        assert "/home gives no answer in 10 s" in yard.failed_checks()["worker-1: /home answers"]
        yard.batchyard("watch", "--once")
        assert yard.on("head-1", "squeue -h -o %T") == "RUNNING"
    finally:
        campus.on("systemctl start nfs-server")
    eventually(lambda: yard.nodes("batch")["worker-1"] == "busy", 200)
    assert campus.on("cat /export/home/dana/one") == "start"


def test_a_job_whose_worker_reboots_runs_again(yard, campus):
    assert "munge.service" in yard.on("worker-1", "systemctl show -P Before '*slurmstepd.scope'")
    yard.on("worker-1", "systemctl --no-block reboot")
    eventually(lambda: yard.on("head-1", "squeue -h -o %T") == "PENDING", 200)
    yard.on("head-1", "scontrol update JobId=$(squeue -h -o %i) StartTime=now")
    campus.on("touch /export/home/dana/one.go")
    eventually(lambda: campus.on("cat /export/home/dana/one").split() == ["start", "start", "end"], 200)
    assert yard.failed_checks() == {}


def test_down_with_all_its_data_leaves_the_sites_files(yard, campus):
    before = campus.on(EXPORT)
    yard.batchyard("down", "-y", "--now", "--delete-data", "demo")
    assert campus.on(EXPORT) == before


def test_torque_holds_a_job_to_its_share_too(yard, campus):
    declare(yard, campus, "torque", **torque_attributes())
    before = campus.on(EXPORT)
    assert yard.json("up")["proven"] == ["worker-1"] and campus.on(EXPORT) == before
    job = (
        f"cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat cpu.max memory.max; echo $TMPDIR; {GREEDY.format(150)}"
    )
    name = yard.on("head-1", "qsub -l nodes=1:ppn=1,mem=100mb -j oe -o limits", user="dana", stdin=job)
    said = eventually(lambda: campus.on("cat /export/home/dana/limits", status=None), 200)
    assert said.splitlines()[:3] == ["100000 100000", str(100 << 20), f"/srv/scratch/jobs/{name}"]
    assert "survived" not in said

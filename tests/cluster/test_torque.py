"""What is Torque's own, on containers and on VMs. The contract suite has what all batch systems share."""

import pytest

from yard import Yard, eventually, torque_attributes

pytestmark = pytest.mark.long

QUEUES = {"batch": {}, "short": {"max_walltime": "0:10:00", "max_memory": "1G", "users": ["alice"], "max_running": 5}}


def declare(yard, queues=QUEUES, properties=("fast",)):
    attributes = torque_attributes()
    attributes["torque"]["queues"] = queues
    workers = (
        f'Pool("worker", roles=["torque_worker"], count=2, attributes={ ({"torque": {"properties": properties}}) })'
    )
    yard.declare(
        'Pool("head", roles=["torque_server"])', workers, site=yard.site, users={"alice": {}, "bob": {}}, **attributes
    )


@pytest.fixture(scope="module", params=["containers", "lab"])
def site(request, tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("torque")) as yard:
        yard.site = request.param
        declare(yard)
        assert "a job ran on worker-1, worker-2" in yard.deploy("-y").all
        yield yard


def submit(site, options, script, user="alice", **more):
    return site.on("head-1", f"qsub {options} 2>&1", user=user, stdin=script, **more)


def output(site, path):
    return eventually(lambda: site.on("head-1", f"cat {path}", status=None), 90)


def field(site, job, name):
    return site.on("head-1", f"qstat -f {job} | sed -n 's/^ *{name} = //p'")


def test_a_job_spans_nodes_and_its_user_needs_no_password_between_them(site):
    script = 'pbsdsh -u hostname; for node in head-1 $(cat "$PBS_NODEFILE"); do ssh -n $node id -un; done'
    submit(site, "-l nodes=2:fast -o /home/alice/new/out", script)
    assert " ".join(sorted(output(site, "/home/alice/new/out").split())) == "alice alice alice worker-1 worker-2"
    for login in ("bob@worker-1", "root@worker-1"):
        assert "Permission denied" in site.on("head-1", f"ssh {login} true 2>&1", user="alice", status=255)
    assert "Permission denied" in site.on("worker-1", "ssh head-1 true 2>&1", status=255)


def test_output_that_cannot_be_delivered_reaches_the_home(site):
    job = submit(site, "-j oe -o /root/closed", "echo results")
    assert output(site, f"/home/alice/undelivered/{job}.OU") == "results"
    site.on("head-1", "mkdir '/tmp/a b' && cd '/tmp/a b' && echo echo copied | qsub -N c", user="alice")
    assert output(site, "/tmp/a\\ b/c.o*") == "copied"


def test_queues_have_their_limits(site):
    assert "exceeds queue resource limits" in submit(site, "-q short -l walltime=1:00:00", "true", status=None)
    assert "procs" in submit(site, "-l procs=2", "true", status=None)
    assert "Unauthorized" in submit(site, "-q short", "true", user="bob", status=None)
    assert site.changes() == set()


def test_settings_follow_the_inventory_and_the_database_stays(site):
    if site.site == "lab":
        pytest.skip("the same as on containers")
    job = submit(site, "-h -q short", "true")
    site.on("head-1", "qmgr -c 'set queue short max_running = 1'")
    assert site.changes("up") == {("head-1", "run", "command give Torque its settings")}
    declare(site, {"batch": {}, "short": {"max_running": 2}}, properties=("new",))
    site.batchyard("up")
    printed = site.on("head-1", "qmgr -c 'print queue short'; pbsnodes worker-1")
    assert "max_running = 2" in printed and "acl_users" not in printed and "properties = worker,new" in printed
    declare(site, {"batch": {}})
    site.batchyard("up")
    assert "not enabled" in submit(site, "-q short", "true", status=None)
    assert site.changes() == set()
    site.batchyard("down", "-y")
    declare(site)
    site.batchyard("up")
    assert field(site, job, "job_state") == "H"


@pytest.mark.parametrize("node", ["worker-1", "worker-2"])
def test_a_job_on_two_nodes_runs_again_when_either_reboots(site, node):
    if site.site == "lab":
        pytest.skip("the same as on containers")
    script = (
        f"echo start >>~/two-{node}; [ $(wc -l <~/two-{node}) = 2 ] || sleep 600; sleep 20; echo end >>~/two-{node}"
    )
    submit(site, "-l nodes=worker-1+worker-2", script)
    output(site, f"/home/alice/two-{node}")
    site.on(node, "systemctl reboot --force --force", status=None)
    eventually(lambda: site.on("head-1", f"cat /home/alice/two-{node}") == "start\nstart\nend", 120)


def test_a_power_cut_reruns_a_job_or_fails_it_but_never_calls_it_done(site):
    if site.site == "containers":
        pytest.skip("a container shares its host's page cache")
    jobs = [
        submit(site, f"-r {again} -l nodes={node}", f"echo start >>~/{node}; sleep 600")
        for again, node in (("y", "worker-1"), ("n", "worker-2"))
    ]
    for node in ("worker-1", "worker-2"):
        output(site, f"/home/alice/{node}")
        site.virsh("destroy", f"demo-{node}")
    site.batchyard("up")
    eventually(lambda: site.on("head-1", "cat /home/alice/worker-1") == "start\nstart", 90)
    eventually(lambda: field(site, jobs[1], "job_state") in ("C", ""))
    assert field(site, jobs[1], "exit_status") in ("-4", "")  # purged, if the worker had not stored it yet


def test_a_running_slurm_cluster_becomes_a_torque_one_and_back(yard):
    for system, server in (("slurm", "slurmctld"), ("torque", "pbs_server"), ("slurm", "slurmctld")):
        pools = f'Pool("head", roles=["{system}_server"])', f'Pool("worker", roles=["{system}_worker"])'
        yard.declare(*pools, users={"alice": {}}, **torque_attributes())
        assert yard.json("up")["proven"] == ["worker-1"]
        assert yard.on("head-1", "pgrep -lx 'slurmctld|pbs_server' | cut -d' ' -f2") == server
        yard.on("head-1", f"echo touch ~/{system} | qsub", user="alice")
        eventually(lambda system=system: yard.on("head-1", f"rm {system} && echo ran", user="alice", status=None))
        eventually(lambda: yard.nodes("batch")["worker-1"] == "idle")
        assert yard.changes() == set()

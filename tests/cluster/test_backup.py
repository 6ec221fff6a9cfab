"""Backups with real restic and rclone, and what only VMs show of the head's volumes. The tests are steps."""

import pytest

from batchsite import batch_site
from yard import eventually

pytestmark = pytest.mark.long
# Whenever it is stopped, "second" has the number in "first" or the one before.
WRITER = "for n in $(seq 999999); do for f in first z/second; do echo $n >new; mv new $f; done; done"
FILES = """cd; mkdir z; echo thesis >'a "file"'; ln -s /etc/shadow link; head -c 20M /dev/urandom >m; chmod 640 m"""
SHOW = "cd /home/alice; cat a*; readlink link; stat -c %U:%a m; sha256sum m /etc/munge/munge.key; id -u alice"


@pytest.fixture(scope="module", params=["containers", "lab"])
def site(request, tmp_path_factory):
    with batch_site(
        tmp_path_factory.mktemp("backup"), "slurm", request.param, count=1, head='volumes={"data": "300M"}'
    ) as site:
        site.yard.environment["RESTIC_PASSWORD"] = "it's a $ecret"
        yield site


def test_a_full_home_stops_no_job_and_a_larger_volume_keeps_its_data(site):
    if site.place != "lab":
        pytest.skip("a container's volumes have no size")
    site.head("cat /dev/zero >/home/alice/fill; cat /dev/zero >/home/alice/more")
    assert site.head("df --output=avail /home | tail -n 1") == "0"
    job = site.yard.on("head-1", "sbatch --wait --parsable -o /dev/null --wrap true", user="alice")
    queued = site.yard.on("head-1", "sbatch --hold --parsable --wrap true", user="alice")
    site.head("systemctl restart slurmctld")
    assert eventually(lambda: site.recorded(job)) and site.job(queued)
    site.batch.cancel([queued])
    assert site.yard.json("rebuild", "-y", "worker-1")["proven"] == ["worker-1"]

    before, sum_of = site.machines(), site.head("cksum </home/alice/fill")
    site.declare(1, head='volumes={"data": "200M"}')
    assert "cannot shrink" in site.yard.batchyard("up", status=2).stderr
    site.declare(1, head='volumes={"data": "1G"}', worker='disk="12G"')
    assert {("head-1", "grow", "machine"), ("worker-1", "grow", "machine")} <= site.yard.changes("up")
    assert int(site.head("df -m --output=size /home | tail -n 1")) > 900
    assert int(site.on("worker-1", "df -m --output=size / | tail -n 1")) > 11500
    assert (site.machines(), site.head("cksum </home/alice/fill")) == (before, sum_of)
    assert site.yard.changes() == set()
    site.head("rm /home/alice/fill /home/alice/more")
    site.declare(1, head='volumes={"data": "1G"}')
    assert "system disk of worker-1 has 12G" in site.yard.batchyard("upgrade", "-y", status=2).stderr
    site.declare(1, head='volumes={"data": "1G"}', worker='disk="12G"')


def test_a_backup_is_of_one_moment_and_encrypted(site):
    site.yard.on("head-1", FILES, user="alice")
    site.shown, site.held = site.head(SHOW), site.start(None, "held", "--hold")
    site.on(
        "worker-1",
        f"systemd-run -u writer --uid alice --working-directory /home/alice sh -c '{WRITER}'".replace("$", "$$"),
    )
    eventually(lambda: site.head("cat /home/alice/z/second"))
    site.head("sleep 6")  # Slurm saves its queue every few seconds
    made = site.yard.json("backup", "my backups")
    counted = site.head("cat /home/alice/first")
    eventually(lambda: site.head("cat /home/alice/first") != counted)
    site.on("worker-1", "systemctl stop writer")
    assert made["bytes"] > 20 << 20
    site.yard.run("grep", "-rqaE", "thesis|alice", "my backups", status=1)
    assert len(list((site.yard.folder / "my backups/snapshots").iterdir())) == 1
    assert str(site.yard.folder / "my backups") not in site.yard.run("ps", "-eww", "-o", "args").stdout


def test_restore_refuses_over_data_and_with_a_wrong_password(site):
    before = site.machines()
    assert (
        "holds data, such as /srv/data/home/alice/"
        in site.yard.batchyard("restore", "-y", "my backups", status=2).stderr
    )
    assert "no restic repository" in site.yard.batchyard("restore", "elsewhere", status=2).stderr
    wrong = site.yard.write("wrong", "guess\n")
    assert "not the password" in site.yard.batchyard("backup", "my backups", "--password-file", wrong, status=2).stderr
    assert "is a file" in site.yard.batchyard("backup", wrong, status=2).stderr
    assert "nor an empty folder" in site.yard.batchyard("backup", ".", status=2).stderr
    assert site.machines() == before and site.head(SHOW) == site.shown


@pytest.mark.parametrize("rebuilt_first", [False, True])
def test_restore_brings_back_homes_secrets_and_the_queue(site, rebuilt_first):
    site.yard.batchyard("down", "-y", "--now", "--delete-data", "demo")
    if rebuilt_first:
        site.yard.batchyard("up")
    else:
        assert "is not one snapshot" in site.yard.batchyard("restore", "my backups", "--snapshot=x", status=2).stderr
        assert site.yard.nodes("machine")["head-1"] == "absent"
    assert site.yard.json("restore", "-y", "my backups")["proven"] == ["worker-1"]
    site.live.close()
    site.connect()
    assert site.head(SHOW) == site.shown
    assert site.job(site.held).state == "queued"
    first, second = map(int, site.head("cat /home/alice/first /home/alice/z/second").split())
    assert first - second in (0, 1)
    assert site.yard.changes() == set()


def test_homes_keep_their_uids_when_only_the_ledger_is_lost(site):
    uid = site.head("id -u alice")
    site.head("rm /srv/state/batchyard/ledger")
    site.yard.write(
        site.yard.inventory,
        (site.yard.folder / site.yard.inventory).read_text().replace("{'alice'", "{'aaron': {}, 'alice'"),
    )
    site.yard.batchyard("up")
    assert (
        site.head("grep 'uid alice' /srv/state/batchyard/ledger")
        == f"uid alice {uid}"
        != f"uid alice {site.head('id -u aaron')}"
    )

"""xrootd, GlusterFS and Squid on real daemons, and the guard that Lustre's mounts share with Gluster's."""

import time

import pytest

from batchyard.providers.lab.dial import dial
from yard import eventually

pytestmark = pytest.mark.long

HEAD = 'Pool("head", roles=["slurm_server", "xrootd_redirector", "gluster_client", "squid"])'
STORAGE = (
    'Pool("storage", roles=["xrootd_server", "gluster_server"], count={}, volumes={{"xrootd": "2G", "gluster": "2G"}})'
)
WORKER = 'Pool("worker", roles=["slurm_worker", "gluster_client", "xrootd_client"])'
# Stands in for a CVMFS server. It answers every request alike, and notes each.
ORIGIN = r"""systemd-run -u origin systemd-socket-activate -al 8000 --inetd sh -c \
    'read -r row; echo "$row" >>/tmp/asked; sed "/^.$/q" >/dev/null; date=$(date -uR | sed s/+0000/GMT/)
    printf "HTTP/1.0 200 OK\r\nDate: $date\r\nCache-Control: max-age=600\r\nContent-Length: 5\r\n\r\nchunk"'"""


def declare(yard, servers=2):
    attributes = {"gluster": {"patience": 15}, "squid": {"destinations": ["storage-1"]}, "xrootd": {"writers": ["bob"]}}
    attributes["firewall"] = {"open": {"8000": "10.128.0.2/32"}}  # from Squid to its origin
    yard.declare(HEAD, STORAGE.format(servers), WORKER, users={"alice": {}, "bob": {}}, **attributes)


@pytest.fixture(scope="module")
def site(shared_yard):
    declare(shared_yard)
    shared_yard.batchyard("up")
    return shared_yard


def test_all_is_as_declared(site):
    assert [check for check in site.json("verify", status=None)["checks"] if not check["ok"]] == []


def test_users_write_to_their_own_part_of_xrootd_and_read_all(site):
    site.on("worker-1", "echo hers >f && xrdcp -p --cksum adler32 f root://head-1//data/user/alice/f", user="alice")
    for path in ("top", "user/bob/f"):
        refusal = site.on("worker-1", f"xrdcp -p f root://head-1//data/{path} 2>&1", user="alice", status=None)
        assert "permission denied" in refusal
    assert (
        site.on("worker-1", "xrdcp root://head-1//data/user/alice/f - | xrdcp -f - root://head-1//data/top", user="bob")
        == ""
    )


def test_xrootd_takes_no_name_for_a_key(site):
    url = "root://head-1//data/user/alice/f"
    assert site.on("worker-1", "find /etc/xrootd/keys -type f -readable", user="bob") == "/etc/xrootd/keys/bob.keytab"
    keyless = f"unset XrdSecSSSKT; xrdcp -s {url} -; xrdfs head-1 rm /data/user/alice/f 2>&1"
    said = site.on("worker-1", keyless, user="alice", status=None)
    assert said.startswith("hers") and "permission denied" in said
    assert site.on("worker-1", f"runuser -u nobody -- xrdcp -s {url} -") == "hers"


def test_a_job_writes_to_xrootd(site):
    copy = "xrdcp -s f root://head-1//data/user/alice/job"
    site.on("head-1", f"sbatch --wait --export=NONE -o /dev/null --wrap '{copy}'", user="alice")
    assert site.on("head-1", "xrdcp -s root://head-1//data/user/alice/job -", user="bob") == "hers"


def test_the_redirector_hangs_up_on_a_member_that_is_no_data_server(site):
    call = "bash -c 'read -t 0.5 </dev/tcp/head-1/1213; echo $?' 2>/dev/null"
    assert site.on("worker-1", call) == "1"
    assert site.on("storage-1", call) == "142"  # it awaits the login, for a second


@pytest.mark.parametrize("node", ["storage-1", "head-1"])
def test_no_user_calls_the_redirector_from_an_address_that_it_believes(site, node):
    call = "bash -c ': </dev/tcp/head-1/1213' 2>&1 && echo answered; :"
    assert site.on(node, call) == "answered"
    assert "Connection refused" in site.on(node, f"setpriv --reuid 4242 {call}")


def test_the_storage_benchmark_reads_from_xrootd(site):
    url = "root://head-1//data/user/alice/f"
    assert site.json("bench", "storage", url, "--limit", "worker-1")["steps"][0]["bytes"] == len("hers\n")
    assert site.json("bench", "storage", f"{url}?authz=x", "--limit", "worker-1")["steps"][0]["bytes"] == len("hers\n")
    assert "3011" in site.batchyard("bench", "storage", f"{url}g", "--limit", "worker-1", status=1).stderr


@pytest.mark.parametrize(
    ("node", "port"), [("head-1", 1094), ("head-1", 1213), ("head-1", 3128), ("storage-1", 1095), ("storage-2", 24007)]
)
def test_a_neighbour_that_is_no_member_is_refused(site, node, port):
    address = site.nodes("address")[node]
    site.on("worker-1", f"bash -c ': </dev/tcp/{address}/{port}'")
    with pytest.raises(ConnectionRefusedError):
        dial(str(site.sockets / "control"), address, port, 5)  # from the lab's own address on the cluster's bridge


def test_a_firewall_that_was_flushed_is_put_back(site):
    site.on("storage-1", "nft flush ruleset")
    assert site.changes("up") == {("storage-1", "run", "command load the firewall")}


def test_squid_caches_its_destinations_and_fetches_nothing_else(site):
    def get(url):
        return site.on(
            "worker-1",
            f"bash -c 'exec 3<>/dev/tcp/head-1/3128; printf \"GET {url} HTTP/1.0\\r\\n\\r\\n\" >&3; cat <&3'",
        )

    site.on("storage-1", ORIGIN)
    assert [get("http://storage-1:8000/cvmfs/data")[-5:] for _ in range(3)] == ["chunk"] * 3
    assert site.on("storage-1", "wc -l </tmp/asked") == "1"
    for url in ("http://storage-2:8000/", "http://storage-1:22/", "http://127.0.0.1:8080/"):
        assert get(url).startswith("HTTP/1.1 403")


def test_a_hung_file_system_keeps_jobs_away_and_hangs_no_command(site):
    site.on("storage-1", "pkill -STOP -x glusterfsd")
    try:
        eventually(lambda: "gives no answer in 15 s" in site.on("worker-1", "batchyard-mount fit", status=None))
        assert ("worker-1", "run", "command wait for /gluster") in site.changes()
        job = site.on("head-1", "sbatch --parsable --wrap 'touch /gluster/ran'", user="alice")
        eventually(lambda: site.nodes("batch")["worker-1"] == "down")
        eventually(lambda: site.on("head-1", f"squeue -h -j {job} -o %T") == "PENDING")
        assert "unfit: /gluster gives no answer" in site.batchyard("status").stdout
    finally:
        site.on("storage-1", "pkill -CONT -x glusterfsd")
    site.on("head-1", f"scontrol update JobId={job} StartTime=now")
    eventually(lambda: site.on("head-1", "ls /gluster") == "ran", 90)


def test_nothing_is_written_into_the_bare_mount_point(site):
    site.on("worker-1", "systemctl stop batchyard-mount@gluster")
    assert "Permission denied" in site.on("worker-1", "touch /gluster/lost 2>&1", user="alice", status=1)
    assert site.on("worker-1", "batchyard-mount fit", status=1) == "/gluster is not checked yet"
    site.on("worker-1", "touch /gluster/by-root")
    assert "the folder holds files, which a mount would hide" in site.batchyard("up", status=1).stderr
    site.on("worker-1", "rm /gluster/by-root")
    site.batchyard("up")


def test_a_brick_that_died_is_missed_and_started_again(site):
    site.on("storage-2", "pkill -x glusterfsd")
    eventually(lambda: "/gluster fails" in site.on("worker-1", "batchyard-mount fit", status=None))
    assert ("storage-2", "run", "command start its Gluster brick") in site.changes("up")
    assert site.on("worker-1", "batchyard-mount fit") == ""


def test_a_client_that_died_is_mounted_again(site):
    site.on("worker-1", "pkill -KILL -x glusterfs")
    time.sleep(1)
    eventually(lambda: site.on("worker-1", "ls /gluster", status=None) == "ran")


def test_the_data_outlives_the_machines_and_the_volume_grows(site):
    site.on("worker-1", "cd /gluster && for n in $(seq 20); do echo $n >$n; done", user="alice")
    site.batchyard("down", "-y")
    declare(site, servers=3)
    site.batchyard("up")
    assert site.on("worker-1", "cat /gluster/* | wc -l; xrdcp root://head-1//data/top -", user="alice") == "20\nhers"
    assert "Number of Bricks: 3" in site.on("storage-1", "gluster volume info")


def test_a_server_with_a_brick_is_not_dropped_silently(site):
    declare(site, servers=2)
    assert "keeps files on storage-3" in site.batchyard("up", "-y", status=1).stderr
    assert site.nodes("machine")["storage-3"] == "running"

"""Users from a real slapd and KDC. The tests are steps, and run in order."""

import base64
import os
import re

import pytest

import campus as served
from batchyard import certificates
from campus import Campus
from yard import eventually, needs_accounting

pytestmark = pytest.mark.long

POOLS = (
    'Pool("head", roles=["slurm_server"])',
    'Pool("login", roles=["login"])',
    'Pool("worker", roles=["slurm_worker"])',
)


@pytest.fixture(scope="module")
def campus(shared_yard):
    made = Campus(shared_yard, "containers")
    made.yard.batchyard("up")
    made.site(shared_yard, "here", "10.8.0.0/24")
    return made


@pytest.fixture
def declare(shared_yard, campus):
    def write(users=None, groups=None, **sssd):
        local = {"users": {"alice": {}, **(users or {})}, "groups": groups or {}}
        shared_yard.declare(*POOLS, site="here", **local, **campus.attributes(**{"passwords": True, **sssd}))

    write()
    return write


@pytest.fixture
def yard(shared_yard, declare):
    return shared_yard


def takes_password(yard, user, node, password):
    asker = yard.write("ask", f"#!/bin/sh\necho {password}\n")
    asker.chmod(0o755)
    options = ["-o", "PubkeyAuthentication=no", "-o", "NumberOfPasswordPrompts=1"]
    command = ["ssh", "-F", yard.ssh_config(), *options, f"{user}@{node}", "true"]
    done = yard.run("env", f"SSH_ASKPASS={asker}", "SSH_ASKPASS_REQUIRE=force", *command, status=None)
    return done.returncode == 0


def test_site_check_asks_the_directory_from_inside_and_lists_its_flow(yard):
    found = yard.json("site", "check", "here")
    assert {f"the way to {served.NAME}:636", "the directory answers"} <= {check["name"] for check in found["checks"]}
    assert {"source": "all nodes", "target": served.NAME, "ports": "636/tcp", "purpose": "the directory"} in found[
        "flows"
    ]
    assert {"source": "anybody", "target": "login", "ports": "22/tcp", "purpose": "users' logins"} in found["flows"]


def test_a_new_cluster_with_a_clashing_uid_makes_no_account(yard, declare):
    declare({"bob": {}})  # the second automatic uid is somebody's in the directory
    assert "uid 10001 of the local user bob is that of first" in yard.batchyard("up", status=2).stderr
    assert yard.on("head-1", "grep -c 'bob\\|alice' /etc/passwd /srv/state/batchyard/ledger; :").count(":0") == 2


def test_a_directory_user_logs_in_by_key_and_runs_a_job(yard, campus):
    assert yard.json("up")["proven"] == ["worker-1"]
    assert yard.can_log_in(campus.key, "dana", "login-1") and yard.can_log_in(campus.key, "paul", "login-1")
    assert yard.on(
        "login-1", "srun sh -c 'id -un >out; id -Gn >>out; hostname >>out'; cat out", user="dana"
    ).split() == [*("dana", "arts", "physics", "worker-1")]
    assert yard.changes() == set() and yard.failed_checks() == {}


def test_only_the_allowed_groups_log_in(yard, campus):
    assert yard.on("login-1", "id -u mallory") == "20003"
    assert not yard.can_log_in(campus.key, "mallory", "login-1")
    assert not takes_password(yard, "mallory", "login-1", served.LDAP_PASSWORD)
    assert yard.on("head-1", "ls /home").split() == ["alice", "batchyard", "dana", "paul"]


def test_passwords_work_on_the_login_node_alone(yard):
    assert takes_password(yard, "dana", "login-1", served.LDAP_PASSWORD)
    assert not takes_password(yard, "dana", "login-1", "wrong")
    assert not takes_password(yard, "dana", "head-1", served.LDAP_PASSWORD)


def test_the_bind_password_is_only_in_files_of_roots(yard):
    found = yard.on(
        "login-1", "grep -rlF -f - /etc /run /var /tmp /proc/[0-9]*/cmdline 2>/dev/null; :", stdin=served.BIND_PASSWORD
    )
    assert {path for path in found.split() if not path.startswith("/var/lib/sss/db/")} == {
        "/etc/sssd/sssd.conf",
        "/etc/batchyard/directory.password",
    }
    yard.on("login-1", f"for file in {' '.join(found.split())}; do ! runuser -u alice -- cat $file || exit; done")
    yard.on("login-1", "echo '# edit' >>/etc/sssd/sssd.conf")
    assert served.BIND_PASSWORD not in yard.deploy("-y", "--diff", "-vvv").all


@pytest.mark.parametrize(
    ("users", "groups", "text"),
    [
        ({"dana": {"uid": 4000}}, {}, "the directory has a user dana too, with uid 20001"),
        ({"carl": {"uid": 20002}}, {}, "the uid 20002 of the local user carl is that of paul"),
        ({}, {"chemistry": 5001}, "the gid 5001 of the local group chemistry is that of arts"),
        ({}, {"arts": 6000}, "the directory has a group arts too, with gid 5001"),
    ],
)
def test_clashes_are_refused_before_any_node_has_them(yard, declare, users, groups, text):
    before = yard.json("exec", "all", "--", "cat /etc/passwd /etc/group")
    declare(users, groups)
    assert text in yard.batchyard("up", status=2).stderr
    assert yard.json("exec", "all", "--", "cat /etc/passwd /etc/group") == before


def test_a_directory_that_is_down_fails_its_check_and_stops_no_job(yard, campus):
    job = "#!/bin/sh\ntouch began; until [ -e go ]; do sleep 0.2; done; touch ended"
    yard.on("login-1", "sbatch", user="dana", stdin=job)
    eventually(lambda: yard.on("head-1", "ls /home/dana/began", status=None))
    campus.on("systemctl stop ldap")
    try:
        failed = yard.failed_checks()
        assert set(failed) == {f"{node}: the directory answers" for node in ("head-1", "login-1", "worker-1")}
        assert (
            f"ldaps://{served.NAME}: ldap_sasl_bind(SIMPLE): Can't contact" in failed["head-1: the directory answers"]
        )
        assert yard.changes("up") == set()
        yard.batchyard("watch", "--once")
        assert yard.nodes("batch")["worker-1"] == "busy"
        yard.on("head-1", "touch /home/dana/go")
        eventually(lambda: yard.on("head-1", "ls /home/dana/ended", status=None))
        assert yard.on("login-1", "srun id -un", user="dana") == "dana"
    finally:
        campus.on("systemctl start ldap")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"authority": "private/other.pem"}, "TLS: peer cert untrusted|verification: Error"),
        ({"servers": [f"ldap://{served.ADDRESS}"]}, "does not match"),
        ({"bind_password": {"command": "echo wrong"}}, "Invalid credentials"),
        ({"allowed_groups": ["phisics"]}, 'has no group "phisics"'),
    ],
)
def test_wrong_settings_name_their_cause_and_logins_go_on(yard, campus, declare, change, text):
    yard.write("private/other.pem", certificates.authority("another"))
    declare(**change)
    assert re.search(text, yard.batchyard("up", status=1).stderr)
    yard.on("login-1", "rm /var/lib/sss/db/cache_*; systemctl reset-failed sssd; systemctl restart sssd")
    assert yard.can_log_in(campus.key, "dana", "login-1")


def test_kerberos_checks_passwords_and_takes_tickets(yard, campus, declare):
    campus.on("kadmin.local -q 'addprinc -randkey host/login-1'; kadmin.local -q 'ktadd -k /root/keytab host/login-1'")
    yard.write("private/keytab", base64.b64decode(campus.on("base64 /root/keytab")))
    kerberos = {"realm": "CAMPUS.TEST", "servers": served.NAME, "keytab": {"file": "private/keytab"}}
    declare(servers=[f"ldap://{served.NAME}"], kerberos=kerberos)
    yard.batchyard("up")
    assert takes_password(yard, "dana", "login-1", served.KERBEROS_PASSWORD)
    assert not takes_password(yard, "dana", "login-1", served.LDAP_PASSWORD)
    host_key = yard.on("login-1", "cat /etc/ssh/ssh_host_ed25519_key.pub")
    yard.on("head-1", "cat >/root/known", stdin=f"login-1 {host_key}\n")
    login = "kinit dana >/dev/null && ssh -K -o BatchMode=yes -o UserKnownHostsFile=/root/known dana@login-1 id -un"
    assert yard.on("head-1", login, stdin=served.KERBEROS_PASSWORD + os.linesep) == "dana"


@needs_accounting
def test_a_new_member_gets_a_home_and_a_share_with_no_run(yard, campus):
    accounting = {"accounts": {"physics": {"share": 3, "groups": ["physics"]}}}
    yard.declare(*POOLS, site="here", users={"alice": {}}, slurm={"accounting": accounting}, **campus.attributes())
    yard.batchyard("up")
    campus.add(served.person("nina", 20009, 5000))
    shares = "sacctmgr -nP show associations format=account,user"
    eventually(lambda: "physics|nina" in yard.on("head-1", shares) and "nina" in yard.on("head-1", "ls /home"), 200)
    assert {"physics|dana", "physics|paul", "others|alice"} <= set(yard.on("head-1", shares).split())
    assert yard.changes() == set()


def test_a_directory_that_is_dropped_leaves_no_password(yard):
    yard.declare(*POOLS, site="here", users={"alice": {}})
    yard.batchyard("up")
    assert yard.on("login-1", "grep -rlF -f - /etc /run /var; :", stdin=served.BIND_PASSWORD) == ""

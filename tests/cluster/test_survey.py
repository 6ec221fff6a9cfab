"""Probes, matching, benchmarks and the report, on real batch systems. The tests are steps, and run in order."""

import csv
import io

import pytest

from batchsite import alices_login, batch_site
from yard import eventually, examples

FEATURES = {"sse2": '"sse2" in cpu.flags', "fast": "mark.fast"}
ASKING = {"slurm": "-C fast", "torque": "-l nodes=1:fast", "htcondor": "requirements=fast"}
PROBES = {
    "mark": """if [ -e /fast ]; then echo '{"fast": true}'; else echo '{"fast": false}'; fi""",
    "sound": """[ ! -e /broken ] || { echo 'its "disk" is gone' >&2; exit 1; }; echo {}""",
    "who": """echo "{\\"user\\": \\"$(id -un)\\"}" """,
}
# 8 MB/s for one reader, and 16 for all
SERVER = """import http.server, threading, time
turns = threading.Semaphore(2)
class Slow(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        assert "token" not in self.path or self.headers["Authorization"] == "Basic YWw6cHc="
        self.send_response(200); self.send_header("Content-Length", 16_000_000); self.end_headers()
        with turns:
            for _ in range(3 if "torn" in self.path else 16):
                self.wfile.write(bytes(1_000_000)); time.sleep(0.125)
http.server.ThreadingHTTPServer(("", 8000), Slow).serve_forever()
"""
SYSTEMS = ["slurm", *(pytest.param(system, marks=pytest.mark.long) for system in ("torque", "htcondor"))]


@pytest.fixture(scope="module", params=SYSTEMS)
def site(request, tmp_path_factory):
    with batch_site(tmp_path_factory.mktemp("survey"), request.param, count=3) as site:
        for name, text in PROBES.items():
            site.yard.write(f"probes/{name}.sh", f"#!/bin/sh\n{text}\n")
        yield site


@pytest.fixture
def slurm(site):
    if site.system != "slurm":
        pytest.skip("it is the same for all batch systems")
    return site


def features(site):
    return {node: worker.features & FEATURES.keys() for node, worker in site.batch.workers().items()}


def where(site, job):
    return site.job(job).nodes


def test_probes_find_what_changed_and_who_is_unlike_the_pool(site):
    yard = site.yard
    assert yard.batchyard("search", '"sse2" in cpu.flags and not mark.fast').stdout.split()[-1] == "worker-3"
    first = yard.json("probe")
    own = first["nodes"]["worker-1"]
    assert own["software"][site.system] and own["virtualisation"]["container"] == "systemd-nspawn"
    assert len({each["identity"] for each in first["machines"].values()}) == 4
    site.on("worker-2", "touch /fast")
    second = yard.json("probe", "worker-2", "--diff")
    for key in ("changes", "outliers"):
        assert [(each["node"], each["property"], each["value"]) for each in second[key]] == [
            ("worker-2", "mark.fast", True)
        ]
    assert yard.batchyard("search", "mark.fast").stdout == "worker-2\n"
    assert yard.json("probe", "--diff")["changes"] == []


def test_a_job_that_asks_for_a_feature_runs_only_where_it_is(site):
    site.declare(3, features=FEATURES)
    assert ("worker-2", "add", "feature fast") in site.yard.changes() & site.yard.changes("up")
    assert features(site) == {"worker-1": {"sse2"}, "worker-2": {"sse2", "fast"}, "worker-3": {"sse2"}}
    assert site.yard.changes("up") == set()
    first = site.run(None, "first", ASKING[site.system])
    second = site.start(None, "second", ASKING[site.system])
    site.run("worker-1", "plain")
    site.finish("plain")
    assert where(site, first) == ("worker-2",) and site.job(second).state == "queued"
    site.on("worker-2", "rm /fast")
    site.on("worker-3", "touch /fast")
    assert {each["node"] for each in site.yard.json("watch", "--once")["actions"]} == {"worker-2", "worker-3"}
    eventually(lambda: site.notes("second"), 200)
    assert where(site, second) == ("worker-3",)
    site.finish("first")
    site.finish("second")


@pytest.mark.long
def test_a_new_machine_inherits_neither_features_nor_readings(site):
    site.settles()
    site.yard.batchyard("probe")
    site.yard.batchyard("rebuild", "-y", "worker-3")
    assert features(site)["worker-3"] == {"sse2"} and site.yard.batchyard("search", "mark.fast").stdout == ""
    assert [each["property"] for each in site.yard.json("probe", "worker-3", "--diff")["changes"]] == ["identity"]


@pytest.mark.long
def test_a_worker_that_fails_a_requirement_is_drained_until_it_meets_it(site):
    yard = site.yard
    yard.write("roles/extras.yaml", "recipes: [extras]\nrequires: [sound, cpu.levl >= 1]")
    for words in (["plan"], ["up"], ["watch", "--once"]):
        assert "did you mean" in yard.batchyard(*words, status=2).stderr
    assert "draining" not in site.states().values()
    yard.write("roles/extras.yaml", "recipes: [extras]\nrequires: [sound, cpu.level >= 1]")
    site.on("worker-1", "touch /broken")
    assert 'its "disk" is gone' in yard.batchyard("up", status=1).stderr
    before = site.machines()
    for words in (["watch", "--once"], ["resume", "worker-1"], ["up"]):
        yard.batchyard(*words, status=1)
        assert site.states()["worker-1"] == "draining" and site.machines() == before
    assert yard.nodes("reason")["worker-1"].startswith("probe: extras requires sound; the probe sound failed")
    site.on("worker-1", "rm /broken")
    assert yard.json("watch", "--once")["actions"] == [{"node": "worker-1", "action": "match"}]
    site.run("worker-1", "again")
    site.finish("again")
    assert yard.changes("up") == set()


@pytest.mark.long
def test_a_lone_worker_whose_answer_is_of_another_kind_is_drained(slurm):
    yard = slurm.yard
    yard.write("probes/odd.sh", """#!/bin/sh\n[ -e /odd ] && echo '{"size": []}' || echo '{"size": 2}'""")
    yard.write("roles/extras.yaml", "recipes: [extras]\nrequires: [odd.size > 1]")
    yard.batchyard("up")
    slurm.on("worker-2", "touch /odd")
    yard.batchyard("watch", "--once", status=1)
    assert [node for node, state in slurm.states().items() if state == "draining"] == ["worker-2"]
    slurm.on("worker-2", "rm /odd")
    yard.batchyard("up")


@pytest.mark.long
def test_a_new_worker_that_fails_a_requirement_never_gets_a_waiting_job(site):
    site.settles()
    site.yard.write("probes/late.sh", '#!/bin/sh\n[ "$(hostname)" != worker-4 ] || { sleep 12; exit 1; }\necho {}')
    site.yard.write("roles/extras.yaml", "recipes: [extras]\nrequires: [late]")
    site.yard.batchyard("drain", "worker-1", "worker-2", "worker-3")
    site.start(None, "waiting")
    site.declare(4, features=FEATURES)
    assert "worker-4 fails a requirement" in site.yard.batchyard("up", status=1).stderr
    assert site.states()["worker-4"] == "draining" and site.notes("waiting") == []
    site.declare(3, features=FEATURES)
    site.yard.batchyard("up", "-y")
    site.yard.batchyard("resume", "worker-1", "worker-2", "worker-3")
    site.finish("waiting")


@pytest.mark.long
def test_the_same_probes_run_as_jobs_and_a_busy_node_holds_up_no_other(site):
    site.settles()
    site.run("worker-2", "busy")
    found = site.yard.json("probe", "--via", "batch", "--user", "alice", "--wait", "25s", status=1)
    site.finish("busy")
    assert {node: own["who"]["user"] for node, own in found["nodes"].items()} == {
        "worker-1": "alice",
        "worker-3": "alice",
    }
    assert [each["node"] for each in found["failures"]] == ["worker-2"]
    assert (
        found["machines"]["worker-1"]["identity"]
        == site.yard.json("probe", "worker-1")["machines"]["worker-1"]["identity"]
    )
    site.settles()
    assert site.head("ls -d /home/alice/.batchyard") == ""
    assert site.yard.json("probe", "worker-1", "--via", "batch")["nodes"]["worker-1"]["who"] == {"user": "batchyard"}


@pytest.mark.long
def test_a_site_with_only_a_login_is_probed_and_reported(site):
    with alices_login(site) as other:
        assert "run: batchyard probe --login" in other.batchyard("report", "--login", "alice@far", status=1).stderr
        assert other.json("probe", "--login", "alice@far")["nodes"].keys() == {"worker-1", "worker-2", "worker-3"}
        assert "Nothing has changed" in other.batchyard("probe", "worker-2", "--login", "alice@far", "--diff").stdout
        assert other.json("report", "--login", "alice@proxied")["nodes"]
        both = other.json("report", site.yard.folder / site.yard.inventory, "--login", "alice@far")
    assert {each["site"]: each["nodes"] for each in both["health"]["sites"]} == {"containers": 4, "far": 3}


@pytest.mark.long
def test_db12_scores_idle_workers_and_their_host(slurm):
    slurm.settles()
    slurm.run("worker-2", "held")
    found = slurm.yard.json("bench", "cpu", "worker-1,worker-2", "--host", status=1)
    slurm.finish("held")
    (group,), (host,), (failure,) = found["groups"], found["hosts"], found["failures"]
    assert group["cores"] == 1 and group["per_core"] >= 0.99 * group["by_the_clock"] > 0 and host["per_core"] > 0
    assert failure["node"] == "worker-2" and "runs jobs" in failure["error"]
    assert slurm.yard.json("bench", "predict", "worker-1", "1:00:00")["seconds"] == {"worker-1": 3600}
    assert (
        "no score of worker-3"
        in slurm.yard.batchyard("bench", "predict", "worker-1", "1h", "worker-3", status=2).stderr
    )


@pytest.mark.long
def test_storage_shows_where_a_server_stops_scaling(slurm):
    yard = slurm.yard
    slurm.live.link("worker-1").run("cat >/tmp/slow.py; systemd-run python3 /tmp/slow.py", SERVER.encode())
    eventually(lambda: slurm.on("worker-1", "ss -Hltn sport = 8000"))
    found = yard.json("bench", "storage", "http://al:pw@worker-1:8000/a file?token=secret")
    assert [(step["nodes"], step["bytes"]) for step in found["steps"]] == [(n, n * 16_000_000) for n in (1, 2, 3)]
    assert found["steps"][2]["seconds"] > 3.7 and found["url"] == "http://worker-1:8000/a%20file"
    assert (
        "bytes early" in yard.batchyard("bench", "storage", "http://worker-1:8000/torn", "--steps", 1, status=1).stderr
    )
    slurm.head("head -c 5000 /dev/zero >'/home/alice/a $b'")
    assert (
        yard.json("bench", "storage", "/home/alice/a $b", "--user", "alice", "--steps", 2)["steps"][0]["bytes"] == 10000
    )
    assert "denied" in yard.batchyard("bench", "storage", "/etc/shadow", "-u", "alice", "--steps", 1, status=1).stderr
    assert yard.batchyard("exec", "all", "--", "! ls -d /tmp/batchyard.* 2>&- && ! pgrep -x loader").stdout == ""


@pytest.mark.long
def test_the_report_has_it_all(slurm):
    yard = slurm.yard
    yard.write("report.html", "mine")
    assert "is not a report" in yard.batchyard("report", status=2).stderr
    yard.batchyard("report", "-o", "fleet.html")
    assert all(word in (yard.folder / "fleet.html").read_text() for word in ("DB12 for each core", "worker-1:8000"))
    rows = list(csv.DictReader(io.StringIO(yard.batchyard("report", "--csv").stdout)))
    assert [(row["name"], row["health"], bool(row["db12"])) for row in rows][1] == ("worker-1", "well", True)
    assert yard.json("report")["usage"][-1]["instance_hours"] > 0


@pytest.mark.long
def test_the_probe_and_the_role_of_the_docs_work(slurm):
    for path, text in examples("probes.md").items():
        slurm.yard.write(path, text)
    assert slurm.yard.json("probe", "worker-1")["nodes"]["worker-1"]["scratch"]["writable"] is True


@pytest.mark.long
def test_an_empty_pool_grows_for_a_feature_that_it_can_have(site):
    site.settles()
    site.yard.write("roles/extras.yaml", "recipes: [extras]")
    site.declare(
        1, more=[("small", "count=(0, 2)"), ("big", "count=(0, 1), cpus=2")], features={"fast": 'pool == "big"'}
    )
    site.yard.batchyard("up", "-y")
    assert features(site) == {"worker-1": set()}
    job = site.start(None, "grown", ASKING[site.system])
    started = [each["node"] for _ in range(2) for each in site.yard.json("watch", "--once")["actions"]]
    eventually(lambda: site.notes("grown"), 200)
    assert started == ["small-1", "big-1"] and where(site, job) == ("big-1",)
    site.finish("grown")

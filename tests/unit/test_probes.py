"""The runner and the shipped probes, on this machine; and what is made of readings."""

import gzip
import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard import BatchyardError, InputError
from batchyard.model.query import Query
from batchyard.probing.run import Bundle
from batchyard.probing.store import READINGS, Reading, Store, unpacked
from batchyard.project.probes import read_probes
from batchyard.survey.compare import changes, flat, outliers
from batchyard.survey.scores import Scaling, Score, Step, by_site_and_model, overheads, predicted
from batchyard.tasks import each
from yard import REPOSITORY, eventually

WORKERS = 'Pool("head", roles=["slurm_server"])', 'Pool("worker", roles=["slurm_worker", "own"])'


def answers(probes, tmp_path, seconds=20):
    bundle, sent = Bundle(probes, seconds), time.time()
    (temporary := tmp_path / "t m p").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    done = subprocess.run(["sh", "-c", bundle.script], input=bundle.archive, capture_output=True, env=environment)
    assert not (done.returncode or list(temporary.iterdir()))
    return bundle.read(done.stdout, "here", sent, time.time())


def test_the_shipped_probes_tell_the_truth_about_this_machine(tmp_path):
    found = answers(read_probes(tmp_path), tmp_path)
    cpu, loader = found.results["cpu"], subprocess.check_output(["/lib64/ld-linux-x86-64.so.2", "--help"], text=True)
    assert found.failures == {} and found.results["kernel"]["release"] == os.uname().release
    assert cpu["cores"] == os.cpu_count() and "sse2" in cpu["flags"]
    assert cpu["level"] == 1 + sum(f"x86-64-v{level} (supported" in loader for level in (2, 3, 4))
    assert found.results["memory"]["gib"] == pytest.approx(os.sysconf("SC_PHYS_PAGES") * 4096 / 2**30, abs=0.01)
    assert found.results["clock"]["offset"] == 0 and found.results["mounts"]["/"]["writable"]
    assert found.results["software"]["glibc"] == os.confstr("CS_GNU_LIBC_VERSION").split()[1]


def test_a_probe_that_fails_hangs_or_floods_spoils_no_other(tmp_path):
    bad = {
        "fails": ("echo {}; printf 'no \\033[2Jdisk' >&2; exit 3", "exit status 3: no \\x1b[2Jdisk"),
        "hangs": (f"sleep 600 & echo $! >'{tmp_path}/child'; trap '' TERM; wait", "did not end in 3 s"),
        "floods": ("yes", "more than 256K"),
        "complains": ("yes >&2", "more than 256K"),
        "chats": ("echo hello", "no usable JSON"),
        "silent": ("", "printed nothing"),
        "kills": ("kill 0", "exit status"),
        "nests": ("yes [ | head -n 50000", "nested deeper"),
        "overflows": ("echo '{\"a\": 1e999}'", "out of range"),
        "nan": ("echo '{\"a\": NaN}'", "out of range"),
        "halves": (r"""printf %s '{"a": "\ud800"}'""", "no usable JSON"),
    }
    good = {"reads": "cat; echo 7", "lingers": f"sleep 600 & echo $! >'{tmp_path}/daemon'; echo '{{\"a\": 1}}'"}
    scripts = good | {name: text for name, (text, _) in bad.items()}
    probes = {name: f"#!/bin/sh\n{text}\n".encode() for name, text in scripts.items()}
    found = answers(probes | {"alien": b"#!/no/such/thing\n"}, tmp_path, 3)
    assert found.results == {"reads": {"value": 7}, "lingers": {"a": 1}} and "interpreter" in found.failures["alien"]
    assert {name: found.failures[name] for name, (_, why) in bad.items() if why not in found.failures[name]} == {}
    for name in ("child", "daemon"):
        state = Path(f"/proc/{(tmp_path / name).read_text().strip()}/stat")
        eventually(lambda state=state: not state.exists() or ") Z" in state.read_text(), 5)


@pytest.mark.parametrize(("ahead", "offset"), [(100.0, 98), (-100.0, -100), (1.0, 0)])
def test_a_clock_is_only_as_wrong_as_the_round_trip_proves(ahead, offset):
    bundle = Bundle({"clock": b"#!/bin/sh\necho '{\"time\": %f}'" % (1000 + ahead)})
    said = subprocess.run(["sh", "-c", bundle.script], input=bundle.archive, capture_output=True).stdout
    assert bundle.read(said, "here", 1000, 1002).results["clock"]["offset"] == offset


def test_a_projects_probes_are_taken_as_people_save_them(yard):
    for name in ("README", "notes.md", "own.sh~", "#own.sh#", ".own.sh.swp", "data/table"):
        yard.write(f"probes/{name}", "no program")
    yard.write("probes/own.sh", b"\xef\xbb\xbf#!/bin/sh\r\necho {}\r\n")
    yard.write("probes/cpu", "#!/bin/sh\necho 1")
    found = read_probes(yard.folder)
    assert found.keys() - read_probes(REPOSITORY).keys() == {"own"}
    assert (found["own"], found["cpu"]) == (b"#!/bin/sh\necho {}\n", b"#!/bin/sh\necho 1")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("own", "echo {}", "begin it with a line such as"), ("my probe", "#!/bin/sh", "name a probe with")],
)
def test_what_cannot_be_a_probe_is_refused(yard, name, text, message):
    yard.write(f"probes/{name}", text)
    with pytest.raises(InputError, match=f"probes/{name}.*{message}"):
        read_probes(yard.folder)


@pytest.mark.parametrize(
    ("features", "requires", "message"),
    [
        ({"a b": "all"}, [], "letters, digits and _"),
        ({"worker": "all"}, [], "features.worker: all workers of the pool worker have"),
        ({"a": "cpuu.level > 1"}, [], 'features.a: in the query: unknown property "cpuu" \\(did you mean "cpu"'),
        ({"a": 'batch == "idle"'}, [], 'unknown property "batch"'),
        ({"a": "cvmfs"}, [], r'write probe\["cvmfs"\]'),
        ({"a": "all", "A": "all"}, [], "only in letter case"),
        ({}, ["cvmf"], 'own.yaml:1: unknown probe "cvmf" \\(did you mean "cvmfs"'),
        ({}, ["cpu.level = 3"], "own.yaml:1: cannot read the query"),
    ],
)
def test_features_and_requirements_that_cannot_work_are_refused(yard, features, requires, message):
    yard.write("roles/own.yaml", f"requires: {json.dumps(requires)}")
    yard.declare(*WORKERS, features=features)
    with pytest.raises(InputError, match=message):
        yard.rendered()


def probed(name, **results):
    return {"name": name, "os": "debian-12", "cpu": {"cores": 1}, "probe": results}


NODES = {
    "a": probed(
        "a",
        cpu={"cores": 8, "flags": ["avx2"]},
        os={"id": "debian", "v": "2.36", "n": "12"},
        m={"/x y": {"items": 2}},
        t={},
    ),
    "b": probed("b", cpu={"cores": 8, "flags": []}, m={"/x y": {"items": "two"}}, t={"ok": False}),
    "c": probed("c", m={"/x y": {"items": None}}),
}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('"avx2" in cpu.flags', "a"),
        ('"avx2" not in cpu.flags', "b"),
        ('not "avx2" in cpu.flags', "b"),
        ('name == "c" or "avx2" in cpu.flags', "a c"),
        ('not (name == "a" and "avx2" in cpu.flags)', "b c"),
        ('cpu.cores == 1 and probe.cpu.cores == 8 and os == "debian-12" and os.id == "debian"', "a"),
        ('m["/x y"].items > 1', "a"),
        ('m["/x y"].items == None', "c"),
        ('probe["t"]', "a"),
        ('m["/x y"].items == null or t.ok == false', "b c"),
        ('"2.4" < os.v < "2.100" and os.v > 2 and os.n == 12 and os.n >= 9', "a"),
    ],
)
def test_a_query_reads_probes_and_what_is_unknown_matches_nothing(text, names):
    assert Query(text).select(NODES) == names.split()


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("cpu.flagz", 'did you mean "flags"'),
        ('probe.cpu.cores >= "2"', "different kinds"),
        ("os.v >= 2.4", "put a version in quotes"),
        ('m["/x z"].items', ""),
        ("cpu.gpu", ""),
        ('probe["tt"]', ""),
    ],
)
def test_a_wrong_query_is_told_from_a_node_that_lacks_something(text, why):
    assert why in (found := Query(text).mistake([NODES["a"]])) and bool(found) == bool(why)


def reading(node, identity=None, failures=(), **results):
    about = {"node": node, "pool": node[0], "site": "s", "identity": identity or node}
    return Reading(results=results, failures=dict.fromkeys(failures, "no"), **about)


def said(differences):
    return [f"{each.node}: {each.text}" for each in differences]


def test_changes_follow_the_machine_and_not_its_name():
    before = [reading("w-1", "x", k={"v": 1}), reading("w-2", "y", k={"v": 2, "l": ["a", "b"], "now": {"t": 1}}, p={})]
    now = [reading("w-1", "y", ["p"], k={"v": 2, "l": ["c", "a"], "now": {"t": 2}}), reading("w-2", "z", k={"v": 3})]
    assert said(changes(before, now)) == [
        "w-1: it is another machine now",
        "w-1: it was called w-2",
        "w-1: k.l gained c and lost b",
        "w-1: the probe p has begun to fail",
        "w-2: it is another machine now",
    ]


def test_outliers_are_unlike_most_of_their_own_pool():
    def node(name, kernel="6.1", gib=64.0, flags=("a", "b")):
        return reading(name, k={"v": kernel, "serial": name}, memory={"gib": gib}, c={"flags": list(flags)})

    fleet = [node("w-1"), node("w-2", gib=63.9), node("w-3", "5.4", 32.0, "a"), node("w-4"), node("x-1", "4.9")]
    assert said(outliers([*fleet, reading("w-5", failures=["k"])])) == [
        "w-3: k.v is 5.4, where 3 of 4 in its pool have 6.1",
        "w-3: memory.gib is 32.0, where 2 of 4 in its pool have 64.0",
        "w-3: c.flags lacks the usual b",
    ]


KEYS = st.text("ab_-/ .1", min_size=1, max_size=3)
RESULTS = st.dictionaries(KEYS, st.recursive(st.integers(), lambda inner: st.dictionaries(KEYS, inner), max_leaves=5))


@given(RESULTS)
def test_each_shown_name_is_a_query_for_its_value(result):
    for name, value in flat({"p-1": result}).items():
        assert Query(f"{name} == {value}").holds({"probe": {"p-1": result}})


class Shell:
    name = "here"

    def script(self, text, doing):
        return subprocess.run(["sh", "-eu"], input=text, capture_output=True, text=True, check=True).stdout


def test_writers_that_meet_lose_nothing_and_each_run_is_kept(tmp_path):
    store = Store(Shell(), str(folder := tmp_path / "a b"))
    each([f"w-{number}" for number in range(4)], lambda node: store.add(READINGS, [reading(node, k={"v": 1})]))
    assert len(store.add(READINGS, [reading("w-0", k={"v": 2})])) == 4
    assert sorted(each.results["k"]["v"] for each in store.read(READINGS)) == [1, 1, 1, 2]
    assert [len(unpacked(READINGS, file.read_bytes(), "")) for file in folder.glob("runs/*")] == [1] * 5


@pytest.mark.parametrize(("data", "message"), [(gzip.compress(b'{"format": 2}'), "newer"), (b"torn", "damaged")])
def test_results_that_cannot_be_read_are_left_untouched(tmp_path, data, message):
    (file := tmp_path / "probes.jsonl.gz").write_bytes(data)
    with pytest.raises(BatchyardError, match=message):
        Store(Shell(), str(tmp_path)).add(READINGS, [reading("w-1")])
    assert file.read_bytes() == data


def score(node, *walls, python="3", **more):
    about = {"node": node, "pool": "w", "site": "s", "host": "h"}
    return Score(model="m", python=python, scores=[20.0] * len(walls), wall_scores=walls, **about, **more)


def test_scores_give_totals_overheads_and_predictions():
    scores = [score("w-1", 10, 10), score("w-2", 16), score("h", 16, 16, is_host=True)]
    (group,), (loss,) = by_site_and_model(scores), overheads(scores)
    assert (group.nodes, group.cores, group.per_core, group.total, loss.overhead) == (2, 3, 20, 36, 0.25)
    assert predicted(160, *scores[:2]) == 100
    with pytest.raises(InputError, match="different builds of Python"):
        predicted(1, scores[0], score("w-3", 1, python="4"))


@pytest.mark.parametrize(("seconds", "stop"), [((1, 1, 1, 1), None), ((1, 1, 2, 4), 2), ((1, 1, 1.05, 9), 4)])
def test_where_storage_stops_scaling(seconds, stop):
    steps = [
        Step(nodes=count, bytes=count, seconds=longest) for count, longest in zip((1, 2, 4, 8), seconds, strict=True)
    ]
    assert Scaling(url="", steps=steps).stops_at == stop

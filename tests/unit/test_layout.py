import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import uproot
from hypothesis import given
from hypothesis import strategies as st

from batchyard.campaigns import layout_file
from batchyard.campaigns.baskets import Basket, Branch, Tree, choose
from batchyard.campaigns.layout import lay_out, parse_cache
from batchyard.campaigns.layout_cache import Cost, automatic_size, cost, local_reads
from batchyard.campaigns.layout_file import read_tree
from batchyard.cli.main import main
from batchyard.model.errors import InputError


def grid(branches, clusters, size=1000, entries=1000):
    """A tree as ROOT flushes it: in each cluster, one basket of each branch."""
    columns = [
        Branch(
            f"x{b}",
            [Basket((c * branches + b) * size, size, b, c * entries, (c + 1) * entries) for c in range(clusters)],
        )
        for b in range(branches)
    ]
    total = branches * clusters * size
    return Tree("events;1", clusters * entries, columns, total, autoflush=entries, file_size=total)


def write(path, *trees, baskets=3):
    with Path(path).open("w+b") as file, uproot.recreate(file) as top:
        for name in trees or ["events"]:
            tree = top.mktree(name, {"Muon_pt": "f8", "Muon_eta": "f8", "met": "f8"})
            for _ in range(baskets):
                tree.extend(dict.fromkeys(["Muon_pt", "Muon_eta", "met"], np.arange(500.0)))
    return path


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("batchyard.cli.layout.collect_garbage_rarely", lambda: None)

    def call(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["batchyard", "layout", *words])
        with pytest.raises(SystemExit) as end:
            main()
        out, err = capsys.readouterr()
        assert end.value.code == status, err
        assert not (out if status else err)
        return err if status else out

    return call


@pytest.mark.parametrize(
    ("size", "reads", "fetched", "misses"),
    [
        (0, 40, 40, 40),
        (10**9, 2, 48, 0),  # the first cluster of all ten branches, then the rest of the two
        (210_000, 3, 48, 0),
        (20_000, 20, 46, 0),  # a cluster at a time; the first fill stops at four times the size
    ],
)
def test_reads_of_two_branches_in_ten(size, reads, fetched, misses):
    spent = cost(grid(10, 20, size=10_000), [0, 1], size)
    assert (spent.reads, spent.bytes, spent.misses) == (reads, fetched * 10_000, misses)


def test_a_basket_larger_than_the_cache_is_read_alone():
    assert cost(grid(3, 4, size=50_000), [0, 1], 20_000) == Cost(8, 8, 400_000, 8)


@given(
    st.lists(st.tuples(st.integers(1, 400), st.integers(1, 40_000)), min_size=1, max_size=5),
    st.sampled_from([0, -30_000_000, 7, 250]),
    st.integers(1, 500_000),
)
def test_any_cache_brings_every_basket(shapes, autoflush, size):
    columns = [
        Branch(f"x{b}", [Basket(b * 10**8 + at * length, length, b, at, min(at + n, 600)) for at in range(0, 600, n)])
        for b, (n, length) in enumerate(shapes)
    ]
    tree = Tree("t", 600, columns, sum(each.size for column in columns for each in column.baskets), autoflush)
    plain, cached = (cost(tree, range(len(columns)), each) for each in (0, size))
    assert cached.bytes >= plain.bytes == tree.zipped
    assert cached.misses <= plain.reads
    assert 0 < cached.reads <= cached.local_reads


@pytest.mark.parametrize(
    ("places", "reads"),
    [
        ([(0, 10), (255_000, 10)], 1),
        ([(0, 10), (256_000, 10)], 2),
        ([(0, 10**6), (10**6, 10**6)], 1),
        ([(n * 9 * 10**6, 9 * 10**6) for n in range(3)], 2),
    ],
)
def test_a_local_file_reads_ahead(places, reads):
    assert local_reads(Basket(offset, size, 0, 0, 1) for offset, size in places) == reads


@pytest.mark.parametrize(
    ("autoflush", "ranges", "zipped", "size"),
    [
        (-30_000_000, [], 10**6, 30_000_000),
        (0, [], 10**6, 45_000_000),
        (100, [], 10**6, 150_000),
        (0, [(600, 100), (999, 399)], 10**6, 150_000),
        (999, [], 10**10, 2**29 - 1),
    ],
)
def test_the_size_that_root_chooses(autoflush, ranges, zipped, size):
    assert automatic_size(Tree("t", 999, [], zipped, autoflush, ranges)) == size


@pytest.mark.parametrize(
    ("autoflush", "ranges", "entry", "clusters"),
    [
        (40, [], 50, [(40, 80), (80, 100)]),
        (0, [], 50, [(50, 80), (80, 100)]),
        (40, [(25, 10)], 12, [(10, 20), (20, 25), (25, 65), (65, 100)]),
        (40, [(25, 10)], 25, [(25, 65), (65, 100)]),
        (0, [(25, 10)], 60, [(55, 85), (85, 100)]),
    ],
)
def test_clusters(autoflush, ranges, entry, clusters):
    assert list(Tree("t", 100, [], 1, autoflush, ranges).clusters(entry, 30)) == clusters


@pytest.mark.parametrize(
    ("patterns", "chosen"),
    [
        (["p4"], [0, 1, 2]),
        (["p4.fE"], [1]),
        (["p4.fP[3]"], [2]),
        (["p4.fP"], [2]),
        (["hits"], [3, 4, 5]),
        (["hits/hits.fX"], [3, 4]),
        (["*.f[EY]", "p4.fE"], [1, 3, 5]),
    ],
)
def test_choosing_branches(patterns, chosen):
    branches = [Branch("p4."), Branch("p4.fE", parent=0), Branch("p4.fP[3]", parent=0), Branch("hits")]
    branches += [Branch(name, parent=3, counters=(3,)) for name in ("hits.fX", "hits.fY")]
    assert choose(Tree("t", 0, branches, 0), patterns) == chosen


def test_the_map_shows_each_parts_share():
    found = lay_out(grid(4, 2), ["x0"])
    assert [found.disk_map(cells) for cells in (8, 4, 2)] == ["#...#...", "+.+.", "::"]


@pytest.mark.parametrize(
    ("tree", "patterns", "size", "says"),
    [
        (grid(10, 20), [], 0, "the job waits 2.00 s"),
        (grid(10, 20), [], 10**9, "from 2.00 s to 0.02 s"),
        (grid(10, 20, size=50_000), [], 20_000, "200 baskets miss the cache"),
        (grid(10, 200, size=5000), [], None, "Small clusters"),
        (grid(100, 2, size=50_000), ["x0"], None, "50.5 times the bytes"),
        (grid(1, 1), [], None, "saves no reads"),
    ],
)
def test_meaning(tree, patterns, size, says):
    assert says in lay_out(tree, patterns, size).meaning()


@pytest.mark.parametrize(("text", "size"), [("0", 0), ("30M", 30 << 20), ("1.5 gib", 3 << 29), ("30000000", 30000000)])
def test_sizes(text, size):
    assert parse_cache(text) == size


@pytest.mark.parametrize("text", ["", "big", "-1M", "30", "2G"])
def test_bad_sizes(text):
    with pytest.raises(InputError, match="--cache"):
        parse_cache(text)


def test_json_has_the_baskets_where_uproot_finds_them(run):
    found = json.loads(run(write("a.root"), "-b", "Muon_*,Muon_pt", "-b", "Muon_eta", "--cache", "1M", "--json"))
    with uproot.open("a.root") as top:
        keys = sorted((b.basket_key(n).fSeekKey, b.name) for b in top["events"].branches for n in range(3))
    assert [(each["offset"], each["branch"]) for each in found["baskets"]] == keys
    assert [each["chosen"] for each in found["branches"]] == [True, True, False]
    assert (found["without_cache"]["reads"], found["with_cache"]["reads"]) == (6, 2)


def test_baskets_are_not_read(run):
    before = run(write("a.root"), "--all")
    with Path("a.root").open("r+b") as file:
        for basket in read_tree(Path("a.root")).on_disk():
            file.seek(basket.offset)
            file.write(b"\xff" * basket.size)
    assert run("a.root", "--all") == before
    assert before.count("1000-1499") == 3


def test_a_count_branch_is_read_too(run):
    awkward = pytest.importorskip("awkward")
    with uproot.recreate("a.root") as top:
        top.mktree("events", {"pt": "var * float64", "met": "f8"}).extend(
            {"pt": awkward.Array([[1.0], []]), "met": np.zeros(2)}
        )
    assert "Chosen  npt, pt\n" in run("a.root", "-b", "pt")


def test_entries_beyond_the_last_basket_are_embedded(run):
    with uproot.open(write("a.root")) as top:
        record = top["events"]
        record["met"]._members["fWriteBasket"] = 2  # uproot writes no embedded baskets
        tree = layout_file._tree("events;1", record, 10**6)
    assert [branch.embedded for branch in tree.branches] == [False, False, True]
    assert lay_out(tree, ["met"]).uncached.reads == 2


def test_a_large_tree_fits_a_terminal(run, monkeypatch):
    monkeypatch.setattr(layout_file, "read_tree", lambda *_: grid(2000, 50))
    lines = run("a.root", "-b", "x1*").splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80


def test_an_empty_tree(run):
    assert "cost no reads" in run(write("a.root", baskets=0))


@pytest.mark.parametrize("name", ["a b.root", "a.root:events", "$HOME.root", "*.root", "zip::a.root", "~", "[a].root"])
def test_a_name_is_only_a_name(run, name):
    write("a.root", baskets=1)
    assert "1,500 entries" in run(write(name))


def test_folders_and_cycles(run):
    write("a.root", "run/events", baskets=0)
    with uproot.update("a.root") as top:
        top.mktree("run/events", {"x": "f8"}).extend({"x": np.zeros(7)})
    assert "run/events;2: 7 entries" in run("a.root")
    assert "run/events;1: 0 entries" in run("a.root", "--tree", "run/events;1")
    assert "known: run/events;1, run/events;2" in run("a.root", "--tree", "run/events;3", status=2)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ([], "several trees; choose one with --tree: Events, dir/Runs"),
        (["--tree", "events"], 'did you mean "Events"'),
        (["--tree", "dir"], "not a tree"),
        (["--tree", "Events", "-b", "MUON_PT"], 'did you mean "Muon_pt"'),
        (["--tree", "Events", "-b", "Jet_*"], 'matches "Jet_*"'),
        (["--tree", "Events", "-b", "\x1b[2J"], r'"\x1b[2J"'),
        (["-b", ","], "names no branch"),
    ],
)
def test_wrong_names(run, words, says):
    assert says in run(write("a.root", "Events", "dir/Runs"), *words, status=2)


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"root:x:0:0\n" * 50, "not a ROOT file"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100].ljust(len(data), b"\xff"), "damaged"),
    ],
)
def test_bad_files(run, spoil, says):
    path = Path(write("a.root"))
    path.write_bytes(spoil(path.read_bytes()))
    assert says in run("a.root", status=2)


def test_what_is_no_file(run):
    os.mkfifo("pipe")
    assert "No such file" in run("a.root", status=2)
    assert "folder" in run(".", status=2)
    assert "not a regular file" in run("pipe", status=2)


def test_files_without_a_tree(run):
    with uproot.recreate("a.root") as top:
        top["note"] = "text"
    assert "no tree (it holds: note)" in run("a.root", status=2)
    with uproot.recreate("b.root") as top:
        top.mkrntuple("events", {"x": np.dtype("f8")})
    assert "events is an RNTuple" in run("b.root", status=2)

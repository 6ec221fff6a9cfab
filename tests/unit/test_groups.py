"""Whichever groups jobs have made, each file counts once."""

import subprocess

from hypothesis import given
from hypothesis import strategies as st

from batchyard.campaigns.onsite.groups import Made, grouped, name_of
from batchyard.campaigns.onsite.openings import openings

SPANS = st.lists(st.tuples(st.integers(0, 150), st.integers(1, 100), st.sampled_from([2, 8, 64])), max_size=6)


def lengths(sizes, first=0):
    return [len(group) for group in grouped(list(enumerate(sizes, first)), lambda file: file, 64)]


def test_groups_are_as_long_as_their_place_and_size_allow():
    assert lengths([1] * 200) == [64, 64, 64, 8]
    assert lengths([1] * 20, first=3) == [1, 4, 8, 4, 2, 1]
    assert lengths([400 << 20] * 5) == [2, 2, 1]
    assert lengths([1, 1, -1, 1]) == [2, 1, 1]


@given(SPANS)
def test_the_outputs_of_overlapping_jobs_hold_each_file_once(jobs):
    groups = (g for at, count, most in jobs for g in grouped(range(at, at + count), lambda file: (file, 1), most))
    outputs = {name_of(group[0], len(group), ".root"): group for group in groups if len(group) > 1}
    counted = dict.fromkeys(filter(None, map(Made(outputs).holding, range(300))))
    assert [file for name in counted for file in outputs[name]] == sorted(set().union(*outputs.values()))


def test_the_files_that_a_program_opens_are_known_also_through_links(tmp_path):
    for file in (files := [tmp_path / f"{number} é" for number in range(64)]):
        file.write_text("events")
    (tmp_path / "alias").symlink_to(files[63])
    with openings(files) as opened:
        subprocess.run(["sh", "-c", "cat 1?\\ * 10\\ * alias; ls -l 2*; rm 3*"], cwd=tmp_path, check=True)
    assert opened == {*files[10:20], files[63]}
    with openings(files[:2]) as opened:
        pass
    assert not opened

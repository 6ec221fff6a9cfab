from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.model.errors import InputError
from batchyard.model.query import AnyOf, Query


def select(text, nodes):
    return Query(text).select(nodes)


def node(name, cores, *roles):
    return {"name": name, "pool": name[:-2], "role": AnyOf(roles), "roles": roles, "cpu": {"cores": cores}}


NODES = {
    each["name"]: each
    for each in (node("head-1", 1, "server"), node("w-1", 2, "slurm", "agent"), node("w-2", 8, "slurm"))
}


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("w-2", "w-2"),
        ("w", "w-1 w-2"),
        ("agent", "w-1"),
        ("all", "head-1 w-1 w-2"),
        (" head, w-1 ", "head-1 w-1"),
        ("*-1", "head-1 w-1"),
        ('role == "slurm" and cpu.cores >= 4', "w-2"),
        ('"agent" == role', "w-1"),
        ('role != "agent"', "head-1 w-2"),
        ('role in ["server", "agent"]', "head-1 w-1"),
        ('not "slurm" in roles', "head-1"),
        ("1 < cpu.cores < 8 or pool == 'head'", "head-1 w-1"),
        ("cpu.cores > 99", ""),
    ],
)
def test_matches(query, names):
    assert select(query, NODES) == names.split()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("haed", 'did you mean "head"'),
        ("cpu.core > 1", 'did you mean "cores"'),
        ("pool == w", "text needs quotes"),
        ("pool == 'x' and colour == 'red'", 'unknown property "colour"'),
        ('pool = "w"', "cannot read"),
        ("", "cannot read"),
        ('cpu.cores > "2"', "different kinds"),
        ("open('/etc/passwd')", "only a few comparisons"),
        ("9 ** 9 ** 9 > 1", "only a few comparisons"),
        ("name.__class__ == 1", "unknown property"),
        ("not " * 490 + "name", "only a few comparisons"),
        ("x" * 3000, "longer than"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(query, message):
    with pytest.raises(InputError, match=message):
        select(query, NODES)


@given(
    st.lists(st.sampled_from([*"()[],.<-'1 ", "==", " in ", " not ", " and ", "role", "cpu", "cores", '"w"', "None"]))
)
def test_any_text_gives_nodes_or_a_refusal(words):
    with suppress(InputError):
        assert set(select("".join(words), NODES)) <= set(NODES)

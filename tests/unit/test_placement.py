"""Where machines go, and what one picture the hypervisors' lists make."""

from dataclasses import replace
from ipaddress import IPv4Network
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.model.sites.hypervisors import LibvirtSite
from batchyard.providers.libvirt.census import Domain, census, is_quorate
from batchyard.providers.libvirt.hypervisor import Capacity
from batchyard.providers.libvirt.names import Names
from batchyard.providers.libvirt.room import rooms as rooms_of
from batchyard.providers.libvirt.xml import Definition
from batchyard.providers.placement import Room, place
from batchyard.providers.protocol import NoRoomError, Shape
from batchyard.providers.stored import Placement, Record, Tags

HOSTS = ("a", "b", "c")
SMALL = st.integers(1, 4)


def rooms(*memories):
    return [Room(host, 8, memory, [100]) for host, memory in zip(HOSTS, memories, strict=False)]


def shapes(count, **more):
    return [replace(Shape(f"w-{number}", "", 1, 2, 1), **more) for number in range(count)]


@pytest.mark.parametrize(
    ("policy", "more", "hosts"), [("spread", {}, "bab"), ("pack", {}, "aaa"), ("pack", {"group": "g"}, "ab")]
)
def test_the_policies(policy, more, hosts):
    assert "".join(place(shapes(len(hosts), **more), rooms(6, 7), policy, {}).values()) == hosts


def test_a_refusal_says_what_each_host_lacks():
    with pytest.raises(NoRoomError, match=r"no room for w-0 .*: a has 8 cores left, b has 0M of memory left"):
        place(shapes(1, cpus=9), rooms(6, 1), "spread", {})


@given(
    st.lists(st.tuples(SMALL, SMALL, SMALL, st.sampled_from(["", "g"]), st.sampled_from([None, *HOSTS])), max_size=6),
    st.sampled_from(["spread", "pack"]),
    st.sets(st.sampled_from(HOSTS), max_size=1),
)
def test_no_limit_is_ever_passed(wanted, policy, closed):
    asked = {f"w-{n}": Shape(f"w-{n}", "", *sizes, group=group) for n, (*sizes, group, _) in enumerate(wanted)}
    pinned = {node: [row[-1]] for node, row in zip(asked, wanted, strict=True) if row[-1]}
    try:
        chosen = place(asked.values(), [Room(h, 6, 7, [8], closed=h in closed) for h in HOSTS], policy, pinned)
    except NoRoomError:
        return
    assert chosen.keys() == asked.keys()
    assert all(host in pinned.get(node, set(HOSTS) - closed) for node, host in chosen.items())
    for host in HOSTS:
        here = [asked[node] for node in chosen if chosen[node] == host]
        assert sum(s.cpus for s in here) <= 6 and sum(s.memory for s in here) <= 7 and sum(s.disk for s in here) <= 8
        assert sum(bool(s.group) for s in here) <= 1


def record(generation=1, **placement):
    subnet, placement = IPv4Network("10.0.0.0/24"), Placement(**{"hosts": {"w-1": "a"}} | placement)
    stored = Record(cluster="c", cluster_id="id", head="h-1", subnet=subnet, placement=placement, generation=generation)
    return Domain(Definition("batchyard.c", 1, 1, None, stored.model_dump_json(), None), running=False)


def copy(life=0, running=True, **state):
    sizes = {"cpus": 1, "memory": 1, "disk": 1}
    tags = Tags(cluster="c", cluster_id="id", node="w-1", address="", image="", host_key="", life=life, **sizes)
    return Domain(Definition("c-w-1", 1, 1, tags.model_dump_json(), None, None), running, **state)


MOVING = record(moving={"w-1": "b"})
FENCED = record(2, hosts={"w-1": "b"}, fenced=("a",), lives={"w-1": 1})


@pytest.mark.parametrize(
    ("lists", "place", "strays"),
    [
        ({"b": [record()], "c": [record()]}, "unknown", ""),
        ({"a": [record()], "b": [record()]}, "absent", ""),
        ({"a": [record(), copy()], "b": [FENCED, copy(1)]}, "b", "a"),
        ({"a": [record(), copy()], "b": [FENCED]}, "absent", "a"),
        ({"a": [MOVING, copy()], "b": [MOVING, copy(paused=True, persistent=False)]}, "a", "b"),
        ({"a": [MOVING, copy(running=False)], "b": [MOVING, copy()]}, "b", "a"),
        ({"a": [MOVING, copy(paused=True)], "c": [MOVING]}, "unknown", ""),
        ({"a": [MOVING], "c": [MOVING]}, "unknown", ""),
    ],
)
def test_a_node_has_one_place_or_is_unknown(lists, place, strays):
    found = census(Names("c"), lists, HOSTS)
    seen = found.machines["w-1"].host if found.machines else "unknown" if found.unknown else "absent"
    assert (seen, "".join(stray.host for stray in found.strays)) == (place, strays)


@pytest.mark.parametrize("count", [1, 3, 4, 5])
def test_any_two_quorums_meet(count):
    listed = "abcde"[:count]
    groups = [set(group) for size in range(count + 1) for group in combinations(listed, size)]
    quorums = [group for group in groups if is_quorate(group, listed, ())]
    assert quorums and all(one & other for one in quorums for other in quorums)


@pytest.mark.parametrize(("size", "free", "left"), [(1000, 100, 200), (1000, 1000, 1999), (0, None, float("inf"))])
def test_a_full_volume_is_not_counted_twice(size, free, left):
    found = census(Names("c"), {"a": [record(), copy()]}, ["a"])
    site = LibvirtSite(provider="libvirt", uri="qemu:///system", subnet="10.0.0.0/24")
    (room,) = rooms_of(site, found, {"a": Capacity(1, 1, free, size)}, Names("c"), {})
    assert room.disk == [left]

"""The queue of leases, the readings of lent hosts, and what is refused."""

import os
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard import BatchyardError, InputError
from batchyard.leases.admission import Want, admit
from batchyard.leases.book import Book, Lease, SiteNotes
from batchyard.leases.readings import Readings, Sample
from batchyard.leases.requests import request
from batchyard.leases.scene import Guest, Host, Limit, Load, Scene
from batchyard.model.sites.policies import Policy
from batchyard.providers.libvirt.load import Counters, ShellReader, Totals, Usage
from batchyard.providers.placement import Room
from batchyard.providers.protocol import Shape
from yard import examples

GIB = 1 << 30
LIKE = Shape("", "", 2, GIB, GIB, {})
SLOTS = {"w": [f"w-{number}" for number in range(1, 41)]}


def farm(*owners, **more):
    """Each host takes guests up to 9 cores."""
    hosts = [
        Host(Room(f"hv{number}", 64, 64 * GIB, [1e12], lent=True), (Limit("cpu", 10, 60),), Load(owner), **more)
        for number, owner in enumerate(owners, 1)
    ]
    return Scene({host.name: host for host in hosts}, {}, 1, 1, 0.1)


def wants(*counts):
    return [Want(number, "w", LIKE, count) for number, count in enumerate(counts, 1)]


def test_the_queue_is_served_first_fit_and_whole():
    found = admit(farm(5, 7), wants(4, 2, 2, 1), SLOTS)
    assert {lease: len(hosts) for lease, hosts in found.hosts.items()} == {2: 2, 4: 1}
    assert found.waiting[1].startswith("there is no room: hv1 has room for 2, and then has 0 cores left; hv2")
    assert (
        "never has a node's 12.0 cores" in admit(farm(0), [Want(1, "w", replace(LIKE, cpus=12), 1)], SLOTS).waiting[1]
    )
    assert "its owner has lately used 8.0 cores" in admit(farm(1, peak=Load(8)), wants(1), SLOTS).waiting[1]


@given(st.lists(st.floats(0, 10), min_size=1, max_size=5), st.lists(st.integers(1, 5), max_size=8))
def test_admission_keeps_the_margin_and_gives_every_other_lease_a_reason(owners, counts):
    found = admit(scene := farm(*owners), wants(*counts), SLOTS)
    places = [place for hosts in found.hosts.values() for place in hosts.items()]
    assert len(dict(places)) == len(places)
    for number, count in enumerate(counts, 1):
        assert found.waiting.get(number) or len(found.hosts[number]) == count
    for name in {host for _, host in places}:
        assert scene.hosts[name].owner.cpu + 2 * sum(host == name for _, host in places) <= 9 + 1e-9


def test_a_violation_or_an_unread_host_admits_nothing():
    scene = farm(9, 0)
    scene.hosts["hv1"] = replace(scene.hosts["hv1"], guests=(Guest(LIKE, 9, Load(2)),))
    assert admit(scene, wants(1), SLOTS).waiting == {1: "admission has stopped for a violation on hv1"}
    assert admit(farm(0, closed="is unread"), wants(1), SLOTS).waiting == {1: "there is no room: hv1 is unread"}


def test_a_suspended_lease_keeps_its_room_from_later_ones():
    sleeper = Want(9, "w", LIKE, homes={"w-8": "hv1", "w-9": "hv2"})
    assert admit(farm(6, 8), [sleeper, *wants(1)], SLOTS).hosts == {}
    assert admit(farm(6, 6), [sleeper, *wants(1)], SLOTS).hosts == {9: sleeper.homes}


def test_the_queue_is_by_priority_then_the_suspended_then_age():
    terms = [{}, {"state": "suspended"}, {"priority": 1}, {}]
    book = Book(leases=[Lease(id=number, pool="w", count=1, **own) for number, own in enumerate(terms)])
    assert [lease.id for lease in book.queue] == [2, 1, 0, 3]


def test_a_host_that_is_left_again_and_again_stays_closed_ever_longer():
    notes, now, spans = SiteNotes(), 1e6, []
    for gap in (0, 1, 1, 1, 1, 1, 1, 1e5):
        notes.close("hv1", 120, now + gap)
        now = notes.closures["hv1"].until
        spans.append(notes.closures["hv1"].seconds)
    assert spans == [120, 240, 480, 960, 1920, 3600, 3600, 120]


def read(owners, guest=2):
    """After each second's load of the owner, beside one guest."""
    readings, used = Readings([Policy(cpu="50%", within=60)], calm=10), 0
    for second, owner in enumerate([0, *owners]):
        used += owner + guest
        usage = Usage(SimpleNamespace(memory=GIB), Counters(second * guest, GIB, second * 500), 0)
        readings.add(Sample(second, Totals(Counters(used, 3 * GIB, second * 100), 16, 64 * GIB), {"w-1": usage}))
    return readings


def test_the_owners_share_is_what_the_guests_do_not_use():
    readings = read([5, 5])
    assert (readings.owner, readings.guests) == (Load(5, 2 * GIB, 0), {"w-1": Load(2, GIB, 100)})


def test_a_violation_counts_from_its_earliest_possible_start_and_ends_with_one_good_reading():
    assert list(read([1, 1, 1, 7, 7]).since.values()) == [2]
    assert read([1, 7, 7, 5]).since == {}


def test_the_peak_passes_over_a_spike_and_forgets_in_time():
    assert [read(owners).peak.cpu for owners in ([1, 9, 9, 1], [9, 9, 9, 1, 1, 1], [9] * 3 + [1] * 13)] == [1, 9, 1]


@given(st.lists(st.floats(5.3, 6.7), min_size=3, max_size=30))
def test_an_owner_that_hovers_where_a_guest_would_violate_gets_none_back(owners):
    readings = read(owners, guest=0)
    host = Host(Room("hv1", 64, 64 * GIB, [1e12]), readings.limits, readings.owner, peak=readings.peak)
    assert admit(Scene({"hv1": host}, {}, 1, 1, 0.1), wants(1), SLOTS).hosts == {}


def test_this_machines_load_is_read_through_a_shell():
    with closing(ShellReader("here", ["sh", "-c"])) as reader:
        before, start = reader.read(), os.times().user
        while os.times().user < start + 0.2:
            sum(range(10000))
        after = reader.read()
    assert after.cores == os.cpu_count() and 0 < after.counters.memory < after.memory
    assert after.counters.cpu - before.counters.cpu > 0.1
    with (
        closing(ShellReader("there", ["false"])) as reader,
        pytest.raises(BatchyardError, match="does not tell its load"),
    ):
        reader.read()


@pytest.fixture
def lent(yard):
    for path, text in examples("leases.md").items():
        yard.write(path, text)
    yard.inventory = "inventories/farm.py"
    return yard


@pytest.mark.parametrize(
    ("pool", "count", "terms", "message"),
    [
        ("gest", 1, {}, 'did you mean "guest"'),
        ("head", 1, {}, "is not leased"),
        ("guest", 0, {}, "from 1 to 20 nodes"),
        ("guest", 21, {}, "from 1 to 20 nodes"),
        ("guest", 1, {"priority": -1}, "from 0 to 1000"),
        ("guest", 1, {"duration": 0}, "above 0"),
    ],
)
def test_a_bad_request_is_refused(lent, pool, count, terms, message):
    with lent.rendered() as live, pytest.raises(InputError, match=message):
        request(live, pool, count, **terms)


@pytest.mark.parametrize(
    ("site", "terms", "message"),
    [("lab", "count=(0, 2)", 'have "policies"'), ("farm", "count=(1, 2)", "count=.0, most")],
)
def test_a_pool_that_cannot_be_leased_is_refused(lent, site, terms, message):
    head = 'Pool("head", roles=["slurm_server"])'
    lent.declare(head, f'Pool("guest", roles=["slurm_worker"], leased=True, {terms})', site=site)
    with pytest.raises(InputError, match=message):
        lent.rendered()

"""The decision that ends violations, held against a plain reading of its promises."""

from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.leases.relief import relieve
from batchyard.leases.scene import Guest, Host, Limit, Load, Scene, Stake
from batchyard.providers.placement import Room
from batchyard.providers.protocol import Shape
from farm.rivals import exact, stop_all
from farm.scenes import GIB, small_scene
from farm.world import World

scenes = st.integers(0, 10**6).map(small_scene).filter(lambda scene: scene.violated)


def guest(number, memory=2, **more):
    return Guest(Shape(f"w-{number}", "", 2, memory * GIB, GIB, {}), number, Load(2, memory * GIB), **more)


def host(name, owner=0, *guests, within=120, **more):
    return Host(Room(name, 64, 64 * GIB, [1e12]), (Limit("cpu", 7, within),), Load(owner), guests, **more)


def scene_of(*hosts, **stakes):
    own = {each.lease: stakes.get(f"w{each.lease}", Stake(2)) for host in hosts for each in host.guests}
    return Scene({host.name: host for host in hosts}, own, 100e6, 400e6, 0.1)


def fates(scene):
    plan = relieve(scene, scene.violated)
    moves = {step.lease: step.goal for step in plan.moves.values()}
    return moves | dict.fromkeys(plan.suspend, "suspend") | dict.fromkeys(plan.stop, "stop")


@pytest.mark.parametrize(
    ("hosts", "stake", "fate"),
    [
        ([host("a", 7, guest(1)), host("b")], {}, "b"),
        ([host("a", 7, guest(1)), host("b", 5)], {}, "suspend"),
        ([host("a", 7, guest(1)), host("b", peak=Load(5))], {}, "suspend"),
        ([host("a", 7, guest(1)), host("b", closed="is unread")], {}, "suspend"),
        ([host("a", 7, guest(1), within=60), host("b", lacking={"": 8 * GIB})], {}, "suspend"),
        ([host("a", 7, guest(1, pinned="it has a GPU")), host("b")], {}, "suspend"),
        ([host("a", 7, guest(1), within=20), host("b")], {}, "suspend"),
        ([host("a", 7, guest(1), within=20), host("b")], {"sleepless": "it is interactive"}, "stop"),
        ([host("a", 7, guest(1), within=8), host("b")], {}, "stop"),
    ],
)
def test_the_gentlest_action_that_fits_is_chosen(hosts, stake, fate):
    assert fates(scene_of(*hosts, w1=Stake(2, **stake))) == {1: fate}


def test_no_more_leave_than_must_and_the_highest_priority_stays():
    assert fates(scene_of(host("a", 2, guest(1), guest(2), guest(3)), w1=Stake(2, 9), w3=Stake(2, 1))) == {2: "suspend"}


def test_the_only_free_place_goes_to_the_lease_that_cannot_sleep():
    hosts = host("a", 7, guest(1), guest(2)), host("b", 4)
    stakes = {"w1": Stake(2, 1), "w2": Stake(2, work=9000, sleepless="it is interactive")}
    assert fates(scene_of(*hosts, **stakes)) == {1: "suspend", 2: "b"}


def test_a_migration_keeps_below_a_limit_on_the_network():
    source = host("a", 7, guest(1, 1))
    source = replace(source, limits=(*source.limits, Limit("network", 50e6, 10)), owner=Load(7, 0, 20e6))
    assert relieve(scene_of(source, host("b")), [source]).moves["w-1"].rate == pytest.approx(25e6)


def check(scene, plan):
    everyone = {each.shape.node: (each, host) for host in scene.hosts.values() for each in host.guests}
    assert not any(scene.stakes[lease].sleepless for lease in plan.suspend)
    assert not plan.suspend.keys() & plan.stop.keys()
    for host in scene.hosts.values():
        arriving = [everyone[node][0] for node, step in plan.moves.items() if step.goal == host.name]
        leaving = [each for each in host.guests if each.shape.node in plan.moves]
        sleeping = [each for each in host.guests if each.lease in plan.suspend]
        spared = [each for each in host.guests if each.lease not in plan.stop]
        staying = [each for each in spared if each not in leaving + sleeping]

        def exceeds(guests, limit, host=host):
            return (
                guests and sum(load.of(limit.gauge) for load in (host.owner, *(g.load for g in guests))) > limit.value
            )

        assert not any(exceeds(staying + arriving, limit) for limit in host.limits)
        assert not (arriving and (host.violated or host.closed or host.room.closed))
        assert not any(each.pinned or each.lease in plan.suspend | plan.stop for each in leaving)
        assert sum(each.shape.disk for each in arriving) <= max(host.room.disk[0], 0)
        assert sum(bool(each.shape.group) for each in arriving) <= (not host.room.groups)
        seconds = [sum(each.load.memory for each in sleeping) / scene.suspension_rate]
        for each in leaving:
            beside = [everyone[n][0] for n, step in plan.moves.items() if step.goal == plan.moves[each.shape.node].goal]
            sizes = (sum(one.load.memory + one.written for one in group) for group in (leaving, beside))
            seconds.append(max(sizes) / scene.migration_rate)
        for limit in host.limits:
            assert not exceeds(spared, limit) or host.lasted[limit] + max(seconds) < limit.within


@settings(max_examples=120)
@given(scenes, st.sampled_from([0, 0.003, 0.1, 10]))
def test_no_plan_makes_a_violation_overruns_a_limit_or_suspends_the_sleepless(scene, tick):
    """However early the search's time runs out."""
    plan = relieve(scene, scene.violated, count(0, tick).__next__)
    check(scene, plan)
    assert plan.cost <= stop_all(scene, scene.violated).cost


@given(scenes)
def test_the_decision_is_pure(scene):
    before = repr(scene)
    assert relieve(scene, scene.violated) == relieve(scene, scene.violated) and repr(scene) == before


def test_plans_are_within_five_per_cent_of_the_best():
    for scene in (scene for scene in map(small_scene, range(40)) if scene.violated):
        check(scene, best := exact(scene, scene.violated))
        assert best.cost - 1e-6 <= relieve(scene, scene.violated).cost <= 1.05 * best.cost


def test_a_small_farm_misses_no_limit_and_loses_under_half_of_what_stopping_would():
    ours, theirs = (World(1, decider, hosts=32, leases=100, hours=6).run().tally for decider in (relieve, stop_all))
    assert ours["violations"] > 20 and ours["missed limits"] == 0
    assert ours["core-hours lost"] < theirs["core-hours lost"] / 2

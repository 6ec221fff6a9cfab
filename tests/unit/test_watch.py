"""The pure decisions of watch, scale and upgrade."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard import InputError
from batchyard.batch.protocol import OURS, SILENT, Demand, Job, Worker
from batchyard.lifecycle.scale import choose_members
from batchyard.lifecycle.upgrade import batch_size, next_batch
from batchyard.model.layout import pool_of
from batchyard.recipes.watch import Settings
from batchyard.watch.decide import FAILING, IDLE, OLD, Orders, decide
from batchyard.watch.world import Memory, NodeFacts, PoolFacts, Trouble, World

GIB, NOW = 1 << 30, 10_000_000
FREE, BUSY, GONE = Worker("idle"), Worker("busy", True), Worker("down", reason=SILENT, silent=True)


def pool(name="w", least=0, most=5, cores=1, **watch):
    return PoolFacts(name, least, most, cores, cores * GIB, frozenset([name]), Settings(**watch), least != most)


def node(number, worker=FREE, machine="running", **more):
    return NodeFacts(f"w-{number}", "w", machine, worker, **{"made": NOW - 5000, "memory": GIB} | more)


def world(nodes=(), jobs=(), pools=None, now=NOW):
    return World(now, {each.name: each for each in pools or [pool()]}, nodes, jobs, dead_share=0.4)


def queued(count=1, **demand):
    return [Job(str(number), "alice", "queued", demand=Demand(**demand)) for number in range(count)]


def running(on):
    return Job(f"on {on}", "alice", "running", (on,), demand=Demand())


def after(*worlds):
    """The orders of the last cycle."""
    memory = Memory()
    for each in worlds:
        verdict = decide(each, memory)
        memory = Memory.model_validate_json(verdict.memory.model_dump_json())
    return verdict.orders


@pytest.mark.parametrize(
    ("jobs", "started"),
    [
        (queued(2), ["w-1", "w-2"]),
        (queued(7), ["w-1", "w-2", "w-3", "big-1"]),
        (queued(3, cores=2), ["big-1", "big-2"]),
        (queued(2, cores=2, exclusive=True), ["big-1", "big-2"]),
        (queued(2, memory=3 * GIB), ["big-1"]),
        (queued(2, memory=3 * GIB, holds_memory=True), ["big-1", "big-2"]),
        (queued(features=(frozenset(["big"]),)), ["big-1"]),
        (queued(features=(frozenset(["w-3"]),)), ["w-3"]),
        (queued(nodes=4), ["w-1", "w-2", "w-3", "big-1"]),
        (queued(nodes=6), []),
        (queued(cores=5), []),
        (queued(memory=5 * GIB), []),
        (queued(features=(frozenset(["gpu"]),)), []),
        ([Job("held", "alice", "queued")], []),
    ],
)
def test_workers_start_for_the_jobs_that_they_can_run(jobs, started):
    assert after(world(jobs=jobs, pools=[pool("big", most=2, cores=4), pool(most=3)])).start == started


def test_a_job_that_the_scheduler_passes_over_starts_no_more_workers_and_keeps_one():
    stuck = world([node(1), node(2)], queued(50))
    orders = after(stuck, replace(stuck, now=NOW + 601))
    assert (orders.start, orders.remove) == ([], ["w-2"])


def test_idle_workers_go_after_their_delay_down_to_the_least():
    idle = world([node(1), node(2), node(3)], pools=[pool(least=1)])
    assert not after(idle, replace(idle, now=NOW + 599))
    assert after(idle, replace(idle, now=NOW + 600)).remove == ["w-3", "w-2"]
    used = replace(idle, nodes=[node(1), node(2), node(3, BUSY)], now=NOW + 300)
    assert after(idle, used, replace(idle, now=NOW + 600)).remove == ["w-2", "w-1"]


def test_a_reboot_is_waited_for_and_a_failure_is_not():
    silent, back = world([node(1, GONE, vitals="dead")]), world([node(1)], now=NOW + 100)
    assert not after(silent, replace(silent, now=NOW + 179))
    assert not after(silent, back, replace(silent, now=NOW + 200))
    assert after(silent, replace(silent, now=NOW + 180)) == Orders(rebuild=["w-1"])
    assert after(world([node(1, GONE, vitals="off")])) == Orders(rebuild=["w-1"])


def test_a_worker_that_still_runs_its_jobs_is_mended_and_then_only_drained():
    sick = world([node(1, replace(GONE, has_jobs=True), vitals="working")], [running("w-1")])
    assert after(sick) == Orders(mend=["w-1"])
    assert after(sick, replace(sick, now=NOW + 9000)) == Orders(drain=["w-1"])


def test_a_run_that_the_scheduler_has_queued_again_is_ended_before_it_runs_twice():
    sick = world([node(1, replace(GONE, has_jobs=True), vitals="working")], [running("w-1")])
    void = world([node(1, GONE, vitals="working")], [Job("on w-1", "alice", "queued")], now=NOW + 300)
    assert after(sick, void) == Orders(fence=["w-1"])
    assert not after(sick, replace(void, jobs=[])).fence  # it was not rerunnable, and may yet finish


def test_rebuilds_back_off_and_end():
    memory, times = Memory(), {}
    for second in range(0, 1000, 10):
        verdict = decide(world([node(1, GONE, "stopped")], now=NOW + second), memory)
        memory = verdict.memory
        times |= [(second, action) for action, nodes in vars(verdict.orders).items() if nodes]
    assert times == {0: "rebuild", 60: "rebuild", 180: "rebuild", 190: "give_up"}


def test_a_worker_without_its_file_system_is_neither_rebuilt_nor_copied():
    unfit = world([node(1, Worker("down", reason="unfit: /lustre"))], queued())
    assert not after(unfit, replace(unfit, now=NOW + 9000))


def test_a_raised_count_is_no_mass_failure():
    nodes = [node(1), *(node(number, None, "absent") for number in (2, 3, 4))]
    assert after(world(nodes, pools=[pool(least=4, most=4)])).restore == ["w-2", "w-3", "w-4"]


REASONS = ["bad disk", f"{OURS}to upgrade it", *(f"{OURS}to {purpose}" for purpose in (IDLE, OLD, FAILING))]
workers = st.none() | st.one_of(
    st.sampled_from([FREE, FREE, BUSY, GONE, replace(GONE, has_jobs=True), Worker("down", reason="unfit: x")]),
    st.builds(Worker, st.just("draining"), st.booleans(), st.sampled_from(REASONS), st.booleans()),
)
rarely = st.sampled_from([False] * 5 + [True])
times = st.integers(NOW - 4000, NOW)


@st.composite
def situations(draw):
    least, most = sorted(draw(st.tuples(st.integers(0, 3), st.integers(1, 8))))
    facts = pool(least=least, most=most, cores=draw(st.integers(1, 2)), max_age=draw(st.sampled_from([None, 100])))
    nodes, jobs, memory = [], queued(draw(st.integers(0, 12)), nodes=draw(st.integers(1, 3))), Memory(at=draw(times))
    for number in sorted(draw(st.sets(st.integers(1, most), min_size=least))):
        machine = draw(st.sampled_from(["running"] * 5 + ["stopped", "absent", "unknown"]))
        each = node(
            number, draw(workers), machine, precious=draw(rarely), drained=draw(rarely), proven=not draw(rarely)
        )
        if each.looks_wrong:
            vitals = draw(st.sampled_from(["idle", "working", "mute", "dead"])) if machine == "running" else "off"
            each = replace(each, vitals=vitals)
        nodes.append(each)
        jobs += [running(each.name)] if each.worker and each.worker.has_jobs else []
        memory.idle[each.name] = draw(times)
        memory.troubles[each.name] = Trouble(
            since=draw(st.none() | times), mended=draw(st.booleans()), rebuilds=draw(st.integers(0, 4))
        )
    return world(nodes, jobs, [facts]), memory


def destroyed(orders):
    return {*orders.remove, *orders.rebuild, *orders.fence, *orders.give_up}


@settings(max_examples=400)
@given(situations())
def test_watch_never_removes_a_busy_node_exceeds_bounds_or_acts_on_what_is_not_its_own(situation):
    seen, memory = situation
    verdict, facts = decide(seen, memory), seen.pools["w"]
    orders = verdict.orders
    touched = {name for action, names in vars(orders).items() if action not in ("tidy", "hold") for name in names}
    for each in seen.nodes:
        has_jobs = each.worker and each.worker.has_jobs
        if each.vitals == "working" or (has_jobs and each.vitals in (None, "mute")):
            assert each.name not in destroyed(orders)
        if each.machine == "unknown" or each.precious or each.held_back:
            assert each.name not in touched
        assert each.name not in orders.start
    assert facts.least <= len(seen.nodes) + len(orders.start) - len(orders.remove) <= facts.most
    assert facts.least <= len(seen.nodes) - len(orders.remove)
    assert all(int(name[2:]) <= facts.most and pool_of(name) == "w" for name in orders.start)
    assert max(Counter([*orders.start, *orders.remove, *orders.rebuild, *orders.renew]).values(), default=1) == 1
    assert len(orders.renew) <= 1
    if verdict.halted:
        assert not {*orders.remove, *orders.rebuild, *orders.fence, *orders.renew}


@given(situations())
def test_watch_does_nothing_on_stale_data(situation):
    seen, memory = situation
    verdict = decide(replace(seen, stale="no answer"), memory)
    assert not verdict.orders and verdict.memory == memory


@given(situations(), st.integers(0, 8))
def test_scale_gives_up_no_busy_node_while_it_keeps_an_idle_one(situation, size):
    seen = situation[0]
    slots, nodes = [f"w-{number}" for number in range(1, 9)], {each.name: each for each in seen.nodes}
    states = {name: each.worker for name, each in nodes.items() if each.worker}
    chosen = choose_members(slots, nodes, size, {name: each.machine for name, each in nodes.items()}, states)
    assert len(chosen) == size and (set(chosen) <= nodes.keys() or nodes.keys() <= set(chosen))
    gone = [each for name, each in nodes.items() if name not in chosen]
    if any(each.machine == "unknown" or (each.machine == "running" and each.worker == BUSY) for each in gone):
        assert not any(nodes[name].worker == FREE and nodes[name].machine == "running" for name in chosen)


names = st.sets(st.sampled_from([f"w-{number}" for number in range(1, 12)]))


@given(names.filter(bool), names, names, st.integers(1, 5))
def test_an_upgrade_takes_no_more_nodes_away_than_it_may(pending, out, busy, size):
    batch = next_batch(pending, out, busy, size)
    assert batch and set(batch) <= pending
    assert len(out.union(batch)) <= max(size, len(out) + 1)


def test_max_unavailable():
    assert [batch_size(text, 10) for text in (3, "25%", "1%")] == [3, 2, 1]
    for text in ("0", "-1", "101%", "many"):
        with pytest.raises(InputError, match="--max-unavailable"):
            batch_size(text, 10)


def test_the_first_site_is_filled_before_a_smaller_pool_of_the_next():
    pools = [replace(pool("far"), rank=1), pool("near", most=1, cores=2)]
    assert after(world(jobs=queued(3), pools=pools)).start == ["near-1", "far-1"]

"""Which steps of a run are tried again, where, and when they are given up."""

from hypothesis import given
from hypothesis import strategies as st

from batchyard.campaigns.onsite.tally import Tally

NODES = ("a", "b", "c")


def play(count, outcome, nodes=NODES, lot=3, untried=()):
    """Jobs take turns on the nodes that they do not shun. `outcome` gives a kind of failure, or None."""
    tally, now, made, tries = Tally(range(count), lambda _: 0, untried), 0, [], []
    while tally.has_work:
        now += 1
        assert now < 5000
        jobs = []
        for shuns, steps in tally.due(nodes, now):
            allowed = [node for node in nodes if node not in shuns]
            for node in allowed[now % len(allowed) :] + allowed[: now % len(allowed)]:
                jobs.append((node, [steps.popleft() for _ in range(min(lot, len(steps)))]))
        for node, steps in jobs:
            while steps:
                tries.append((step := steps.pop(0), node))
                if not (kind := outcome(step, node, now)):
                    made.append(step)
                    tally.made("job", node, step)
                    continue
                tally.fail("job", node, step, {"kind": kind}, now)
                if kind == "lost":
                    break
            tally.ended("job", steps, nodes, now)
    return tally, sorted(made), tries


KINDS = st.sampled_from(["program", "input", "lost", "node", "transfer"])


@given(st.lists(st.one_of(st.none(), KINDS), min_size=1), st.integers(1, 30), st.integers(1, 5))
def test_every_step_ends_once_whatever_happens(outcomes, count, lot):
    tally, made, _ = play(count, lambda step, _, now: outcomes[(step + now) % len(outcomes)], lot=lot)
    assert sorted([*made, *tally.failed]) == list(range(count))


@given(KINDS, st.sets(st.integers(0, 59), max_size=20), st.sampled_from(NODES), st.integers(1, 5))
def test_a_bad_node_costs_no_good_file(kind, corrupt, bad, lot):
    tally, _, _ = play(
        60, lambda step, node, _: kind if node == bad else "program" if step in corrupt else None, lot=lot
    )
    assert tally.failed.keys() == corrupt


def test_a_bad_node_gets_few_files():
    _, _, tries = play(300, lambda step, node, _: "program" if node == "a" else None)
    assert sum(node == "a" for _, node in tries) == 3


def test_a_failure_on_a_node_that_works_afterwards_is_the_files_own():
    tally, _, tries = play(9, lambda step, *_: "program" if step == 1 else None)
    assert list(tally.failed) == [1] and len(tries) == 9


def test_a_storage_server_that_is_down_for_minutes_costs_no_file_and_no_node():
    tally, made, _ = play(30, lambda step, node, now: "transfer" if 2 < now < 200 else None)
    assert made == list(range(30)) and not tally.avoided(NODES, 200)


def test_a_program_that_never_works_is_given_up_early():
    tally, made, tries = play(1000, lambda *_: "program", untried=[0])
    assert tally.hopeless == {0} and not made and len(tries) < 60

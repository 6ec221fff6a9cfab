"""The real engine on simulated nodes: what must hold however many there are."""

import pytest

import scale


@pytest.fixture
def world():
    with scale.simulation() as made:
        yield made


def test_more_nodes_than_open_files_and_one_round_trip_each(world, monkeypatch):
    monkeypatch.setattr(scale, "OPEN_FILES", 512)
    world.declare(600)
    world.batchyard("up", expect="600 nodes changed")
    calls = world.batchyard("up", expect="nothing differed on 600 nodes").calls
    assert calls.pop("probe") == 600 and sum(calls.values()) < 10
    world.call("fill_queue", 5000)
    for words in (["status"], ["search", 'batch == "busy"'], ["watch", "--once"]):
        assert sum(world.batchyard(*words).calls.values()) < 10


def test_a_node_that_hangs_does_not_keep_the_others_from_being_proven(world):
    world.declare(4)
    world.call("hang_until_proven", "worker-2")
    said = world.batchyard("up", expect="4 nodes changed").said
    assert said.index("worker-3: ready, ran a job") < said.index("worker-2: configuring")

import pytest

from batchyard.lifecycle.waiting import Board, Place, WaitedInVainError
from batchyard.model.wanted import Need
from batchyard.progress import Progress
from batchyard.tasks import each


@pytest.fixture
def board():
    return Board(["head", "worker"], Progress())


def test_a_worker_goes_on_once_its_recipe_is_ready_even_if_the_server_then_fails(board):
    def head():
        Place(board, "head").finished("slurm")
        board.end("head", well=False)

    each([lambda: Place(board, "worker").wait_for([Need("head", "slurm")]), head], lambda work: work())
    with pytest.raises(WaitedInVainError, match="without head"):
        Place(board, "worker").wait_for([Need("head", "ganglia")])


def test_nobody_waits_for_a_later_node_or_one_outside_the_run(board):
    assert Place(board, "head").are_ready([Need("worker", None)])
    assert Place(board, "worker").are_ready([Need("elsewhere", None)])
    assert not Place(board, "worker").are_ready([Need("head", None)])


def test_one_failure_stops_no_other_task():
    done = []
    with pytest.raises(ZeroDivisionError):
        each([0, 1, 2], lambda number: done.append(2 // number), at_once=1)
    assert done == [2, 1]

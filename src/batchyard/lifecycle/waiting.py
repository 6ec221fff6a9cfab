"""Lets a node wait for the servers that it needs, and for nothing else."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence

from batchyard.model.errors import BatchyardError
from batchyard.model.wanted import Need
from batchyard.progress import Progress
from batchyard.tasks import Event


class WaitedInVainError(BatchyardError):
    def __init__(self, server: str) -> None:
        super().__init__(f"could not finish without {server}, which failed")


class Board:
    """How far each node of a run has got. A node waits only for earlier ones, so no two wait for each other."""

    def __init__(self, order: Sequence[str], progress: Progress) -> None:
        self.progress = progress
        self.rank = {node: rank for rank, node in enumerate(order)}
        self._reached: set[Need] = set()
        self.ended: dict[str, bool] = {}  # and whether well
        self.last_end = time.monotonic()
        self._news: defaultdict[str, Event] = defaultdict(Event)

    def reach(self, need: Need) -> None:
        self._reached.add(need)
        self._news.pop(need.node, Event()).set()

    def end(self, node: str, *, well: bool) -> None:
        self.ended[node], self.last_end = well, time.monotonic()
        self._news.pop(node, Event()).set()

    def is_met(self, need: Need) -> bool:
        return need in self._reached or self.ended.get(need.node, False)

    def wait_for(self, need: Need) -> None:
        while not self.is_met(need):
            if need.node in self.ended:
                raise WaitedInVainError(need.node)
            self._news[need.node].wait()


class Place:
    """One node's view of the board."""

    def __init__(self, board: Board, node: str) -> None:
        self._board = board
        self._node = node
        self._told: set[str] = set()

    def _unmet(self, needs: Collection[Need]) -> list[Need]:
        rank = self._board.rank
        earlier = [need for need in needs if rank.get(need.node, len(rank)) < rank.get(self._node, len(rank))]
        return [need for need in earlier if not self._board.is_met(need)]

    def are_ready(self, needs: Collection[Need]) -> bool:
        return not self._unmet(needs)

    def wait_for(self, needs: Collection[Need]) -> None:
        for need in self._unmet(needs):
            if need.node not in self._told:
                self._told.add(need.node)
                self._board.progress.step(self._node, f"configuring, in step with {need.node}")
            self._board.wait_for(need)

    def finished(self, recipe: str) -> None:
        self._board.reach(Need(self._node, recipe))

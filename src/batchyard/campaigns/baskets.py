"""A ROOT tree's baskets and clusters as plain data, and the choice of its branches."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from batchyard.model.errors import InputError, printable, unknown


class Basket(NamedTuple):
    """Baskets sort in disk order. `branch` is an index into the tree's branches; `stop` is one past the last entry."""

    offset: int
    size: int
    branch: int
    start: int
    stop: int


@dataclass(frozen=True)
class Branch:
    name: str
    baskets: Sequence[Basket] = ()
    parent: int | None = None
    counters: tuple[int, ...] = ()  # the branches that hold its lengths
    embedded: bool = False  # its last basket is inside the tree's own record, and costs no read


@dataclass(frozen=True)
class Tree:
    name: str
    entries: int
    branches: Sequence[Branch]  # a parent stands before its sub-branches
    zipped: int
    autoflush: int = 0  # entries in a cluster; if negative, a number of bytes that the writer never reached
    ranges: Sequence[tuple[int, int]] = ()  # earlier cluster sizes, as (one past the last entry, size)
    file_size: int = 0

    def on_disk(self) -> list[Basket]:
        return sorted(basket for branch in self.branches for basket in branch.baskets)

    def path(self, index: int) -> str:
        branch = self.branches[index]
        return branch.name if branch.parent is None else f"{self.path(branch.parent)}/{branch.name}"

    def clusters(self, entry: int, guess: int) -> Iterator[tuple[int, int]]:
        """The cluster of an entry and those after it. `guess` is their size where the file records none."""
        ranges = [*self.ranges, (self.entries, self.autoflush)]
        first = bisect_left(self.ranges, (entry + 1,))
        start = ranges[first - 1][0] if first else 0
        for stop, recorded in ranges[first:]:
            size = next(each for each in (recorded, self.autoflush, guess) if each > 0)
            if entry > start:
                start = entry - (entry - start) % size if self.ranges or self.autoflush > 0 else entry
            stop = min(stop, self.entries)
            yield from ((at, min(at + size, stop)) for at in range(start, stop, size))
            start = stop


def choose(tree: Tree, patterns: Iterable[str]) -> list[int]:
    """The branches that a job reads for these names or globs, in the tree's order."""
    # An array's branch is called "fPx[3]" or "p4.", where people say "fPx" and "p4".
    spellings = [
        {each for full in (branch.name, tree.path(index)) for each in (full, full.split("[")[0].rstrip("."))}
        for index, branch in enumerate(tree.branches)
    ]
    named: dict[str, list[int]] = {}
    for index, own in enumerate(spellings):
        for name in own:
            named.setdefault(name, []).append(index)
    chosen: set[int] = set()
    for pattern in patterns:
        found = named.get(pattern) or [i for name, own in named.items() if fnmatchcase(name, pattern) for i in own]
        if not found and set(pattern) & set("*?"):
            raise InputError(printable(f'no branch of {tree.name} matches "{pattern}"'))
        if not found:
            raise InputError(printable(unknown("branch", pattern, (branch.name for branch in tree.branches))))
        chosen.update(found)
    for index, branch in enumerate(tree.branches):
        if branch.parent in chosen:
            chosen.add(index)
    while counters := {counter for index in chosen for counter in tree.branches[index].counters} - chosen:
        chosen |= counters
    return sorted(chosen)

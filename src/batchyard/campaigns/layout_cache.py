"""What ROOT reads for a job that takes some branches of every entry, in order, with or without its TTreeCache."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from batchyard.campaigns.baskets import Basket, Tree

_LEARNING = 100  # entries
_READ_AHEAD = 256_000
_LONGEST_BLOCK = 16_000_000


@dataclass
class Cost:
    reads: int = 0  # requests to a server: a whole fill of the cache is one vector read
    local_reads: int = 0
    bytes: int = 0
    misses: int = 0  # baskets read one by one

    def read_alone(self, basket: Basket) -> None:
        self.reads += 1
        self.local_reads += 1
        self.misses += 1
        self.bytes += basket.size

    def read_together(self, baskets: set[Basket]) -> None:
        self.reads += bool(baskets)
        self.local_reads += local_reads(baskets)
        self.bytes += sum(basket.size for basket in baskets)


def local_reads(baskets: Iterable[Basket]) -> int:
    """For one fill from a local file. Neighbours join into blocks, and blocks that lie close share a read."""
    blocks: list[list[int]] = []
    for basket in sorted(baskets):
        if blocks and blocks[-1][1] == basket.offset and blocks[-1][1] - blocks[-1][0] <= _LONGEST_BLOCK:
            blocks[-1][1] += basket.size
        else:
            blocks.append([basket.offset, basket.offset + basket.size])
    reads = reach = 0
    for start, stop in blocks:
        if stop >= reach:
            reads, reach = reads + 1, start + _READ_AHEAD
    return reads


def automatic_size(tree: Tree) -> int:
    """The cache that ROOT makes unasked: one and a half clusters of all branches."""
    cluster = tree.autoflush or _median_cluster(tree)
    if not cluster:
        return 45_000_000
    size = -cluster if cluster < 0 else int(1.5 * cluster * tree.zipped / (tree.entries + 1))
    return min(size, (2**31 - 1) // 4)


def _median_cluster(tree: Tree) -> int:
    starts = [0, *(stop for stop, _ in tree.ranges)]
    counts = sorted((n, (stop - start) // n) for start, (stop, n) in zip(starts, tree.ranges, strict=False) if n > 0)
    totals = list(accumulate(count for _, count in counts))
    return next((size for (size, _), total in zip(counts, totals, strict=True) if 2 * total >= totals[-1]), 0)


def buffer_size(asked: int) -> int:
    """ROOT replaces a size that it finds too small."""
    return 100_000 if 0 < asked <= 10_000 else asked


def cost(tree: Tree, chosen: Sequence[int], cache_size: int) -> Cost:
    """With a size of 0 there is no cache, and each basket is a read."""
    needed = [basket for index in chosen for basket in tree.branches[index].baskets if basket.start < basket.stop]
    if not cache_size or not needed:
        return Cost(len(needed), len(needed), sum(basket.size for basket in needed), len(needed))
    needed.sort(key=lambda basket: basket.start)
    cache = _Cache(tree, cache_size)
    cache.prefill(needed[0].start)
    cache.watch(chosen)
    for basket in needed:
        cache.read(basket)
    return cache.cost


class _Cache:
    def __init__(self, tree: Tree, size: int) -> None:
        self.tree, self.size, self.cost = tree, buffer_size(size), Cost()
        self.guess = max(1, tree.entries * size // max(tree.zipped, 1))
        self.held: set[Basket] = set()
        self.open: dict[int, Basket] = {}  # each branch keeps the basket that it last read
        self.seen: set[Basket] = set()  # fetched or read in these clusters, so not fetched again
        self.unused: set[Basket] = set()
        self.columns: list[tuple[list[Basket], list[int]]] = []
        self.is_learning = True
        self.refill_at, self.clusters_end, self.fruitless_at = _LEARNING, -1, -1

    def watch(self, branches: Iterable[int]) -> None:
        """Cache these branches, but for baskets that are larger than the whole cache."""
        fitting = ([each for each in self.tree.branches[i].baskets if each.size <= self.size] for i in branches)
        self.columns = [(baskets, [each.stop for each in baskets]) for baskets in fitting if baskets]
        watched = {baskets[0].branch for baskets, _ in self.columns}
        self.unused = {basket for basket in self.unused if basket.branch in watched}

    def prefill(self, entry: int) -> None:
        """Not knowing yet what the job wants, ROOT fetches the first entries of every branch."""
        self.watch(range(len(self.tree.branches)))
        self._fill(entry, min(self.tree.entries, max(_LEARNING, entry)))
        self.refill_at, self.clusters_end, self.fruitless_at = _LEARNING, -1, -1

    def read(self, basket: Basket) -> None:
        if basket not in self.held:
            is_spent = not (self.is_learning or self.unused or self.fruitless_at == basket.start)
            if basket.start >= self.refill_at or is_spent:
                self.is_learning = False
                self._fill(basket.start, self.tree.entries)
            if basket not in self.held:
                self.cost.read_alone(basket)
        self.open[basket.branch] = basket
        self.seen.add(basket)
        self.unused.discard(basket)

    def _fill(self, entry: int, last: int) -> None:
        """Fetch the entry's cluster, and further ones for as long as one more is likely to fit."""
        fill = _Fill(self, entry, last)
        if is_new := entry >= self.clusters_end:
            # What was fetched in vain last time is not fetched again.
            self.seen, self.unused = {each for each in self.unused if each.stop > entry}, set()
        for count, (start, stop) in enumerate(self.tree.clusters(entry, self.guess), 1):
            before = fill.bytes
            if is_new or count > 1:
                self.clusters_end = stop
            self.refill_at = fill.take_cluster(start, min(stop, last), is_first=count == 1)
            if stop >= last or fill.bytes == before or fill.bytes * (count + 1) // count >= self.size:
                break
        self.held = fill.taken
        self.unused |= fill.taken
        self.fruitless_at = -1 if fill.taken else entry
        self.cost.read_together(fill.taken)


class _Fill:
    """One vector read. Branches take turns, so that a cache too small for a cluster holds the same entries of each."""

    def __init__(self, cache: _Cache, entry: int, last: int) -> None:
        self.cache, self.entry, self.last = cache, entry, last
        self.taken: set[Basket] = set()
        self.bytes = self.furthest = 0
        self.reach: dict[int, int] = {}
        self.reaches: list[tuple[int, int]] = []  # a heap, with stale items

    def take_cluster(self, start: int, stop: int, *, is_first: bool) -> int:
        """Returns the entry at which the cache will be filled again."""
        self.start, self.is_first, self.shortest = start, is_first, self.last
        self.furthest = self.furthest or start
        self.full_at: int | None = None
        self.served: set[int] = set()
        self.cursors = [bisect_right(stops, max(start, self.entry)) for _, stops in self.cache.columns]
        progress = is_first and self._round(self.entry + 1, opening=True)
        while progress and self.full_at is None:
            progress = self._round(min(self.furthest, stop), opening=True)
        while self.full_at is None and self._round(stop, opening=False):
            pass
        return stop if self.full_at is None else self.full_at

    def _round(self, stop: int, *, opening: bool) -> bool:
        """Give each branch a turn at its baskets that start before `stop`. Returns whether any was taken."""
        before, seen = self.bytes, self.cache.seen
        for column, (baskets, _) in enumerate(self.cache.columns):
            at = self.cursors[column]
            while at < len(baskets) and (basket := baskets[at]).start < stop:
                if basket in seen or self.cache.open.get(basket.branch) is basket:
                    at += 1
                    continue
                if self._leaves_gap(basket) or not self._take(basket, opening):
                    break
                at += 1
                if opening or basket.stop >= min(self.furthest, self.shortest):
                    self.shortest = min(self.shortest, basket.stop - 1)
                    break
            self.cursors[column] = at
        return self.bytes > before

    def _leaves_gap(self, basket: Basket) -> bool:
        """Whether another branch has yet to catch up with the start of this basket."""
        while self.reaches and self.reaches[0][0] != self.reach[self.reaches[0][1]]:
            heapq.heappop(self.reaches)
        return bool(self.reaches) and basket.start > self.reaches[0][0]

    def _take(self, basket: Basket, opening: bool) -> bool:
        """The size is a soft limit: the first cluster may take twice as much, and the first turns four times."""
        is_served = basket.branch in self.served
        factor = 4 if opening or not is_served else 2 if self.is_first else 1
        if self.bytes + basket.size > factor * self.cache.size:
            self.full_at = self.start if factor == 1 else self.furthest
            return False
        self.taken.add(basket)
        self.cache.seen.add(basket)
        self.served.add(basket.branch)
        self.bytes += basket.size
        self.furthest = max(self.furthest, basket.stop)
        if basket.stop > self.reach.get(basket.branch, 0):
            self.reach[basket.branch] = basket.stop
            heapq.heappush(self.reaches, (basket.stop, basket.branch))
        return True

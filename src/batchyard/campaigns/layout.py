"""Where a tree's baskets lie, what reading some of its branches costs, and what that means."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from batchyard.campaigns.baskets import Basket, Tree, choose
from batchyard.campaigns.layout_cache import Cost, automatic_size, buffer_size, cost
from batchyard.model.errors import InputError

LEGEND = "# chosen   + half or more   : less   . other branches   _ not this tree"
_ROUND_TRIP = 0.01  # seconds, as between two sites
_AMPLE = 32 * 2**20


@dataclass(frozen=True)
class Layout:
    tree: Tree
    baskets: Sequence[Basket]  # of all branches, in disk order
    chosen: frozenset[int]
    cache_size: int
    is_automatic: bool
    uncached: Cost
    cached: Cost

    @property
    def clusters(self) -> int | None:
        """None where the file does not record them."""
        tree = self.tree
        sizes = [size for _, size in tree.ranges]
        if tree.autoflush <= 0 and not (sizes and min(sizes) > 0 and tree.ranges[-1][0] >= tree.entries):
            return None
        return sum(1 for _ in tree.clusters(0, 1))

    def disk_map(self, cells: int) -> str:
        """The file in equal parts, each as a character of the legend."""
        size = max(self.tree.file_size, 1)
        wanted, other = [0] * cells, [0] * cells
        for basket in self.baskets:
            tally = wanted if basket.branch in self.chosen else other
            start, stop = basket.offset * cells, (basket.offset + basket.size) * cells
            for cell in range(start // size, (stop - 1) // size + 1):
                tally[cell] += min(stop, (cell + 1) * size) - max(start, cell * size)
        return "".join(
            ("." if rest else "_") if not own else "#" if not rest else "+" if own >= rest else ":"
            for own, rest in zip(wanted, other, strict=True)
        )

    def meaning(self) -> str:
        plain, cached = self.uncached, self.cached
        if not plain.reads:
            return "These branches have no baskets on disk, so they cost no reads."
        if not self.cache_size:
            return f"With no cache, at 10 ms a round trip, the job waits {_waiting(plain)}."
        larger = f"try --cache {max(_AMPLE, 4 * self.cache_size) // 2**20}M" if self.cache_size < 2**29 else ""
        if larger and cached.misses > max(10, cached.reads // 2):
            return f"{cached.misses:,} baskets miss the cache and are read one by one; {larger}."
        if cached.reads > 20 and cached.bytes / cached.reads < _AMPLE / 8 and self.cache_size < _AMPLE:
            why = "Small clusters keep ROOT's cache small" if self.is_automatic else "The cache is small"
            return f"{why}, so it is filled often; {larger}."
        if cached.bytes > 2 * plain.bytes and cached.bytes - plain.bytes > 2**20:
            times = cached.bytes / plain.bytes
            return f"The cache fetches {times:,.1f} times the bytes needed, as it starts with all branches."
        if cached.reads >= plain.reads:
            return "The cache saves no reads here."
        return f"At 10 ms a round trip, the cache cuts the wait from {_waiting(plain)} to {_waiting(cached)}."

    def to_json(self) -> dict[str, object]:
        tree = self.tree
        paths = [tree.path(index) for index in range(len(tree.branches))]
        return {
            "tree": tree.name,
            "entries": tree.entries,
            "clusters": self.clusters,
            "file_bytes": tree.file_size,
            "cache": {"bytes": self.cache_size, "automatic": self.is_automatic},
            "without_cache": asdict(self.uncached),
            "with_cache": asdict(self.cached),
            "meaning": self.meaning(),
            "branches": [
                {
                    "name": paths[index],
                    "chosen": index in self.chosen,
                    "baskets": len(branch.baskets),
                    "bytes": sum(basket.size for basket in branch.baskets),
                    "embedded": branch.embedded,
                }
                for index, branch in enumerate(tree.branches)
            ],
            "baskets": [
                {"offset": offset, "bytes": size, "branch": paths[branch], "start": start, "stop": stop}
                for offset, size, branch, start, stop in self.baskets
            ],
        }


def lay_out(tree: Tree, patterns: Sequence[str] = (), cache_size: int | None = None) -> Layout:
    """For all branches if none is named, and with ROOT's own cache if no size is given."""
    chosen = choose(tree, patterns) if patterns else range(len(tree.branches))
    size = automatic_size(tree) if cache_size is None else cache_size
    return Layout(
        tree=tree,
        baskets=tree.on_disk(),
        chosen=frozenset(chosen),
        cache_size=buffer_size(size),
        is_automatic=cache_size is None,
        uncached=cost(tree, chosen, 0),
        cached=cost(tree, chosen, size),
    )


def parse_cache(text: str) -> int:
    """Bytes, from `30M`, `500 KiB` or `30000000`. Unlike a machine's memory, a cache is not rounded to MiB."""
    if not (found := re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*(?:([KMG])i?)?B?\s*", text, re.IGNORECASE | re.ASCII)):
        raise InputError(f'--cache: {text!r:.60} is not a size such as "30M" or "500K", or 0 for no cache')
    size: float = float(found[1]) * 1024 ** " KMG".index((found[2] or " ").upper())
    if size and not 10_000 < size < 2**31:
        raise InputError(f'--cache: ROOT\'s cache is over 10,000 bytes and under 2G, such as "30M", not {text!r:.60}')
    return round(size)


def shown_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def _waiting(spent: Cost) -> str:
    seconds = spent.reads * _ROUND_TRIP
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:,.0f} s"

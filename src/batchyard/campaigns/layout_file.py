"""Reads a tree's record from a ROOT file, and none of its baskets."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from batchyard.campaigns.baskets import Basket, Branch, Tree
from batchyard.model.errors import InputError, listed, printable, unknown

_TREES = {"TTree", "TNtuple", "TNtupleD"}
_COLLECTIONS = {3, 4}  # the types of split branch that have baskets of their own, for the lengths
_HEADER = 100


def read_tree(path: Path, name: str | None = None) -> Tree:
    """The named tree, or the only one. The newest cycle, unless the name ends in one such as `;1`."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError("it is a folder" if path.is_dir() else "it is not a regular file")
        with path.open("rb") as file:
            return _read(file, name)
    except InputError as error:
        why = str(error)
    except Exception as error:  # uproot meets a damaged record with errors of every kind
        why = getattr(error, "strerror", None) or _damaged(error)
        if isinstance(error, FileNotFoundError) and path.parts[0] in {"root:", "roots:", "http:", "https:"}:
            why = "only local files can be read; copy it here first"
    raise InputError(printable(f"{path}: {why}"))


def _damaged(error: Exception) -> str:
    said = " ".join(str(error).split("in file")[0].split())
    return f"it is damaged, or uproot cannot read it ({type(error).__name__}: {said:.120})"


def _check_header(head: bytes, size: int) -> None:
    if not head:
        raise InputError("it is empty")
    if not head.startswith(b"root\0"):
        raise InputError("it is not a ROOT file")
    if size < _HEADER:
        raise InputError(f"it is truncated: it has only {size} bytes")
    is_large = int.from_bytes(head[4:8]) >= 1_000_000
    if size < (end := int.from_bytes(head[12 : 20 if is_large else 16])):
        raise InputError(f"it is truncated: it has {size:,} of {end:,} bytes")


def _read(file: BinaryIO, name: str | None) -> Tree:
    size = os.fstat(file.fileno()).st_size
    _check_header(file.read(_HEADER), size)
    import uproot

    # Given a name, uproot and fsspec would find URLs, globs and object paths in it.
    with uproot.ReadOnlyFile(file, handler=uproot.source.object.ObjectSource, use_threads=False) as opened:
        top = opened.root_directory
        if not top.fSeekKeys:
            raise InputError("it lists no contents: its writer is still at work, or never closed it")
        key = _pick(top.classnames(recursive=True, cycle=True), name)
        tree = _tree(key, top.key(key).get(), size)
    if any(basket.offset + basket.size > size for branch in tree.branches for basket in branch.baskets):
        raise InputError(f"baskets of {key} lie beyond its end: it is truncated, or they are in another file")
    return tree


def _pick(classes: dict[str, str], wanted: str | None) -> str:
    """The key, with its cycle, of the tree that is meant."""
    newest = {key.rpartition(";")[0]: key for key in sorted(classes, key=lambda key: int(key.rpartition(";")[2]))}
    trees = sorted(name for name, key in newest.items() if classes[key] in _TREES)
    if wanted is None:
        tuples = sorted(name for name, key in newest.items() if classes[key].endswith("RNTuple"))
        if len(trees) > 1:
            raise InputError(f"it has several trees; choose one with --tree: {listed(trees)}")
        if not trees and not tuples:
            raise InputError(f"it has no tree (it holds: {listed(sorted(newest)) or 'nothing'})")
        wanted = (trees or tuples)[0]
    wanted = wanted.lstrip("/")
    key = newest.get(wanted, wanted)
    if key not in classes:
        stem = wanted.rpartition(";")[0]
        if stem in newest:
            cycles = sorted(each for each in classes if each.rpartition(";")[0] == stem)
            raise InputError(f'there is no cycle "{wanted}" (known: {listed(cycles)})')
        raise InputError(unknown("tree", wanted, trees))
    if classes[key].endswith("RNTuple"):
        raise InputError(f"{wanted} is an RNTuple, which has pages and no baskets; layout shows only TTrees")
    if classes[key] not in _TREES:
        raise InputError(f"{wanted} is a {classes[key]}, not a tree (trees: {listed(trees) or 'none'})")
    return key


def _tree(name: str, record: Any, file_size: int) -> Tree:
    found: list[tuple[Any, int | None]] = []

    def walk(owner: Any, parent: int | None) -> None:
        for branch in owner.member("fBranches"):
            found.append((branch, parent))
            walk(branch, len(found) - 1)

    walk(record, None)
    owners = {id(leaf): index for index, (branch, _) in enumerate(found) for leaf in branch.member("fLeaves")}
    ends, sizes = (record.member(each, none_if_missing=True) for each in ("fClusterRangeEnd", "fClusterSize"))
    return Tree(
        name=name,
        entries=int(record.member("fEntries")),
        branches=[_branch(index, branch, parent, owners) for index, (branch, parent) in enumerate(found)],
        zipped=int(record.member("fZipBytes")),
        autoflush=int(record.member("fAutoFlush", none_if_missing=True) or 0),
        ranges=[] if ends is None else [(int(end) + 1, int(size)) for end, size in zip(ends, sizes, strict=True)],
        file_size=file_size,
    )


def _baskets(index: int, record: Any) -> Iterator[Basket]:
    written = record.member("fWriteBasket")
    offsets, sizes = (record.member(each)[:written].tolist() for each in ("fBasketSeek", "fBasketBytes"))
    starts = [*record.member("fBasketEntry").tolist(), int(record.member("fEntries"))]
    for offset, size, start, stop in zip(offsets, sizes, starts, starts[1:], strict=False):
        if offset > 0 and size > 0:
            yield Basket(offset, size, index, start, stop)


def _branch(index: int, record: Any, parent: int | None, owners: dict[int, int]) -> Branch:
    baskets = list(_baskets(index, record))
    counts = (id(leaf.member("fLeafCount", none_if_missing=True)) for leaf in record.member("fLeaves"))
    has_data = not len(record.member("fBranches")) or record.member("fType", none_if_missing=True) in _COLLECTIONS
    return Branch(
        name=str(record.member("fName")),
        baskets=baskets,
        parent=parent,
        counters=tuple(sorted({owners[count] for count in counts if count in owners} - {index})),
        embedded=has_data and int(record.member("fEntries")) > (baskets[-1].stop if baskets else 0),
    )

"""The command that shows how a ROOT file is laid out."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.cli.context import Json, write_json
from batchyard.cli.display import table
from batchyard.model.errors import InputError, listed, printable
from batchyard.startup import collect_garbage_rarely

if TYPE_CHECKING:
    from batchyard.campaigns.layout import Layout

_WIDTH = 80
_CELLS = 72
_MARKS = 60
_FIRST = 5


def _cut(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else "..." + text[3 - width :]


def _counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _heading(found: "Layout") -> Iterator[str]:
    from batchyard.campaigns.layout import shown_bytes

    tree, clusters = found.tree, found.clusters
    grouping = "no recorded clusters" if clusters is None else _counted(clusters, "cluster")
    yield f"Tree    {_cut(tree.name, 26)}: {_counted(tree.entries, 'entry', 'entries')}, {grouping}"
    embedded = sum(branch.embedded for branch in tree.branches)
    yield (
        f"Holds   {_counted(len(tree.branches), 'branch', 'branches')}, {_counted(len(found.baskets), 'basket')}, "
        + shown_bytes(sum(basket.size for basket in found.baskets))
        + (f", and {embedded:,} embedded" if embedded else "")
    )
    names = [_cut(tree.branches[index].name, 30) for index in sorted(found.chosen)]
    if len(names) == len(tree.branches):
        yield "Chosen  all branches; name those that your job reads with -b"
    else:
        lines = (f"Chosen  {listed(names, most)}" for most in range(12, 0, -1))
        yield next(line for line in lines if len(line) <= _WIDTH)


def _baskets(found: "Layout", *, every: bool) -> Iterator[str]:
    from batchyard.campaigns.layout import LEGEND

    cells = found.disk_map(2 * _CELLS)
    yield f"File    {cells[:_CELLS]}"
    yield f"        {cells[_CELLS:]}"
    marks = "".join("#" if each.branch in found.chosen else "." for each in found.baskets[:_MARKS])
    yield f"Baskets {marks}" + (f" (first {_MARKS})" if len(found.baskets) > _MARKS else "")
    yield f"        {LEGEND}"
    yield ""
    names = [printable(branch.name) if every else _cut(branch.name, 30) for branch in found.tree.branches]
    rows = (
        ["#" if branch in found.chosen else ".", offset, size, f"{start}-{stop - 1}", names[branch]]
        for offset, size, branch, start, stop in (found.baskets if every else found.baskets[:_FIRST])
    )
    yield from table(["", "OFFSET", "BYTES", "ENTRIES", "BRANCH"], rows)
    if not every and len(found.baskets) > _FIRST:
        yield f"   and {len(found.baskets) - _FIRST:,} more; --all lists them"


def _costs(found: "Layout") -> Iterator[str]:
    from batchyard.campaigns.layout import shown_bytes

    costs = {"none": found.uncached}
    if found.cache_size:
        costs[shown_bytes(found.cache_size) + (" (ROOT's choice)" if found.is_automatic else "")] = found.cached
    rows = ([name, f"{each.reads:,}", f"{each.local_reads:,}", shown_bytes(each.bytes)] for name, each in costs.items())
    yield from table(["CACHE", "REMOTE READS", "LOCAL READS", "BYTES"], rows)
    yield found.meaning()


def layout(
    file: Annotated[Path, typer.Argument(metavar="FILE.root", help="A local ROOT file.", show_default=False)],
    tree: Annotated[str | None, typer.Option(help="Which one, if there are several.", metavar="NAME")] = None,
    branches: Annotated[
        list[str] | None,
        typer.Option("--branches", "-b", help="Names or globs, with commas. Else all branches.", metavar="NAMES"),
    ] = None,
    cache: Annotated[
        str | None, typer.Option(help="Such as 30M, or 0. Else what ROOT would choose.", metavar="SIZE")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="List every basket.")] = False,
    json: Json = False,
) -> None:
    """Show a tree's baskets in disk order, and the reads that its branches cost."""
    from batchyard.campaigns.layout import lay_out, parse_cache
    from batchyard.campaigns.layout_file import read_tree

    patterns = [name for given in branches or () for each in given.split(",") if (name := each.strip())]
    if branches and not patterns:
        raise InputError("--branches names no branch; leave it out to read all of them")
    size = None if cache is None else parse_cache(cache)
    collect_garbage_rarely()
    found = lay_out(read_tree(file, tree), patterns, size)
    if json:
        write_json({"file": str(file), **found.to_json()})
        return
    middle = [*_baskets(found, every=every), ""] if found.baskets else []
    typer.echo("\n".join([*_heading(found), "", *middle, *_costs(found)]))

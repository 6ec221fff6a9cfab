"""What the commands share: finding the inventory, asking, and writing JSON."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.startup import collect_garbage_rarely, import_paramiko_alone

if TYPE_CHECKING:
    from batchyard.lifecycle.live import LiveCluster

Inventory = Annotated[
    Path | None,
    typer.Option(
        "--inventory", "-i", help="Else BATCHYARD_INVENTORY, else the only file in inventories/.", metavar="FILE"
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Write one JSON document to stdout.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before destroying.")]
Harmless = Annotated[bool, typer.Option("--yes", "-y", help="Not needed: this command never asks.")]

given_before_command: list[Path] = []


def named_inventory(given: Path | None) -> Path | str | None:
    return given or next(iter(given_before_command), None) or os.environ.get("BATCHYARD_INVENTORY")


def find_inventory(given: Path | None) -> Path:
    if named := named_inventory(given):
        return Path(named)
    found = sorted(Path("inventories").glob("[!._]*.py"))
    if len(found) > 1:
        raise InputError(f"there are several inventories; choose one with -i: {listed(map(str, found))}")
    if not found:
        raise InputError("there is no inventory here. Name one with -i, or make a project with: batchyard init DIR")
    return found[0]


def cooperate() -> None:
    """Let sockets and threads yield to each other, as pyinfra's own command does. Call it before importing them."""
    from gevent import monkey

    collect_garbage_rarely()
    monkey.patch_all()
    import_paramiko_alone()
    from batchyard.tasks import exit_on_interrupt

    exit_on_interrupt()


@contextmanager
def cluster(inventory: Path | None) -> Iterator["LiveCluster"]:
    cooperate()
    from batchyard.cli.display import progress_display
    from batchyard.lifecycle.live import LiveCluster
    from batchyard.project.files import read_inventory

    with progress_display() as progress, LiveCluster(read_inventory(find_inventory(inventory)), progress) as live:
        yield live


def asking(yes: bool) -> Callable[[str], None]:
    def confirm(question: str) -> None:
        if not yes and not sys.stdin.isatty():
            raise InputError(f"{question}\nThere is no terminal to ask on, so nothing was changed. Add -y to agree.")
        print(question, file=sys.stderr)
        if not yes and not typer.confirm("Go on?", err=True):
            raise BatchyardError("declined, so nothing was changed")

    return confirm


def seconds_of(text: str, option: str) -> float:
    from batchyard.model.schema import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None


def write_json(document: object) -> None:
    print(json.dumps(document, indent=2))

"""The commands that back up and restore the head's volumes."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.cli.context import Inventory, Json, Yes, asking, cluster, write_json
from batchyard.cli.start import conclude
from batchyard.model.errors import InputError

if TYPE_CHECKING:
    from batchyard.backup.restic import Repository

Place = Annotated[
    str,
    typer.Argument(
        metavar="REPOSITORY", envvar="RESTIC_REPOSITORY", help="A folder here, or an rclone remote as remote:path."
    ),
]
PasswordFile = Annotated[
    Path | None,
    typer.Option(envvar="RESTIC_PASSWORD_FILE", help="Else RESTIC_PASSWORD, else it is asked for.", metavar="FILE"),
]


def _repository(place: str, file: Path | None, *, twice: bool) -> "Repository":
    from batchyard.backup.restic import Repository

    if file:
        try:
            return Repository(place, file.read_text(encoding="utf-8-sig").strip())  # as restic reads it
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read a password from {file}: {error}") from None
    if password := os.environ.get("RESTIC_PASSWORD"):
        return Repository(place, password)
    if not sys.stdin.isatty():
        raise InputError("a backup is encrypted: give its password with --password-file or RESTIC_PASSWORD")
    return Repository(place, typer.prompt("Password", hide_input=True, confirmation_prompt=twice, err=True))


def backup(place: Place, inventory: Inventory = None, password_file: PasswordFile = None, json: Json = False) -> None:
    """Save /home, the queue, secrets and history, with restic."""
    with cluster(inventory) as live:
        from batchyard.backup.save import backup
        from batchyard.model.schema import shown_size

        made = backup(live, _repository(place, password_file, twice=True))
    if json:
        write_json(asdict(made))
    sizes = f"{made.files} files of {shown_size(made.bytes)}, of which {shown_size(made.added_bytes)} were new"
    text = f"The snapshot {made.snapshot} holds {sizes}. Writers waited for {made.paused_seconds:.1f} s."
    print(text, file=sys.stderr if json else None)


def restore(
    place: Place,
    inventory: Inventory = None,
    snapshot: Annotated[str, typer.Option(help="With none, this cluster's newest.", metavar="ID")] = "",
    password_file: PasswordFile = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Build the cluster from a backup. It never replaces data."""
    with cluster(inventory) as live:
        from batchyard.backup.restore import restore

        outcome = restore(live, _repository(place, password_file, twice=False), snapshot, confirm=asking(yes))
    conclude(live, outcome, json, "restore")

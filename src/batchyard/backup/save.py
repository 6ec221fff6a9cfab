"""Backs up the head's volumes as they were at one moment."""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.resources import files

from batchyard.backup.restic import NoRepositoryError, Repository, lent
from batchyard.converge import ledger as ledgers
from batchyard.lifecycle.live import AT_ONCE, LiveCluster
from batchyard.model.errors import BatchyardError
from batchyard.model.view import DATA, STATE
from batchyard.tasks import each

TAG, _DRAFT = "batchyard", "batchyard-draft"
_STILL = files(__package__).joinpath("still.sh").read_text()
_LEFT_OUT = (f"{DATA}/lost+found", f"{STATE}/lost+found", f"{STATE}/nfs", f"{STATE}/replaced")


@dataclass(frozen=True)
class Backup:
    snapshot: str
    files: int
    bytes: int
    added_bytes: int
    paused_seconds: float


def backup(live: LiveCluster, repository: Repository) -> Backup:
    """A first pass runs beside the users. Writers then wait while a second takes what has changed meanwhile."""
    live.look()
    if not ledgers.read(head := live.link(live.head)):
        raise BatchyardError(f"{live.head} has no cluster on its volumes, so there is nothing to back up")
    with lent(repository, head) as restic:
        try:
            drafts = [found["id"] for found in restic.snapshots(live.name, _DRAFT)]
        except NoRepositoryError:
            repository.require_empty()
            live.progress.step("backup", f"making the repository {repository.place}")
            restic.run("init")
            drafts = []
        what = ["--host", live.name, "--one-file-system", *(f"--exclude={path}" for path in _LEFT_OUT), DATA, STATE]
        live.progress.step("backup", "copying, while the cluster works")
        draft = restic.backup("--tag", _DRAFT, *what, live=True)
        with live.locked("backup"):
            live.progress.step("backup", "copying what has changed, while writers wait")
            began = time.monotonic()
            with ExitStack() as still:
                # Containers write to the homes by themselves. VMs do it through the head.
                others = [node for node in live.running if node != live.head and live.blueprint.site.has_containers]
                for nodes in ([live.head], others):
                    each(
                        nodes, lambda node: still.enter_context(live.link(node).holding(_STILL, "keep still")), AT_ONCE
                    )
                final = restic.backup("--tag", TAG, "--parent", draft["snapshot_id"], *what)
            paused = time.monotonic() - began
            live.journal.note("backed up", live.head, snapshot=final["snapshot_id"][:8])
        with suppress(BatchyardError):  # another user of the repository may have it locked; the next backup tries again
            restic.run("unlock")
            restic.run("forget", draft["snapshot_id"], *drafts)
    live.progress.step("backup", "done", last=True)
    added = draft["data_added"] + final["data_added"]
    return Backup(
        final["snapshot_id"][:8], final["total_files_processed"], final["total_bytes_processed"], added, paused
    )

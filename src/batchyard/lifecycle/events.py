"""The event log on the head. Events wait in a file on the controller until the head can take them."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchyard.lifecycle.lock import operator
from batchyard.model.errors import BatchyardError
from batchyard.model.view import STATE
from batchyard.ssh.link import Link
from batchyard.tasks import file_lock

FORMAT = 1
FILE = f"{STATE}/batchyard/events"
_APPEND = f"[ ! -e {STATE}/restoring ] && exec dd of={FILE} oflag=append conv=notrunc,fsync status=none"

_FIELDS = {"at": float, "event": str, "node": str, "site": str}

Event = dict[str, Any]


def _read_text(file: Path) -> str:
    return file.read_text() if file.exists() else ""


class Journal:
    def __init__(self, file: Path, site_of: Callable[[str], str]) -> None:
        self._file = file
        self._turn = file.with_name("events.lock")
        self._site_of = site_of

    def note(self, event: str, node: str, **details: object) -> None:
        facts = {
            "format": FORMAT,
            "at": round(time.time(), 3),
            "event": event,
            "node": node,
            "site": self._site_of(node),
        }
        with file_lock(self._turn), self._file.open("a") as file:
            print(json.dumps(facts | {"by": operator()} | details), file=file)

    @property
    def has_news(self) -> bool:
        return self._file.exists()

    def send(self, head: Link) -> None:
        """What the head cannot take now stays for a later run. A power cut may have torn the log's last line."""
        with file_lock(self._turn), suppress(BatchyardError):
            if not head.run(_APPEND, f"\n{_read_text(self._file)}".encode(), seconds=20).status:
                self.discard()

    def discard(self) -> None:
        self._file.unlink(missing_ok=True)

    def read(self, head: Link) -> tuple[list[Event], int]:
        text = head.script(f"mountpoint -q {STATE}; [ ! -e {FILE} ] || cat {FILE}", "read the event log")
        return parse(f"{text}\n{_read_text(self._file)}")


def parse(text: str) -> tuple[list[Event], int]:
    """The events in order of time, and how many lines are damaged. One that was sent twice counts once."""
    events, damaged = [], 0
    for row in dict.fromkeys(filter(None, text.splitlines())):
        try:
            event = json.loads(row)
            if event["format"] != FORMAT:
                raise BatchyardError(f"the event log is from a newer batchyard (format {event['format']})")
            events.append(event | {key: kind(event[key]) for key, kind in _FIELDS.items()})
        except (ValueError, KeyError, TypeError):
            damaged += 1
    return sorted(events, key=lambda event: event["at"]), damaged

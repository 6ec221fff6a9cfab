"""The leases, kept on the head's data volume."""

import hashlib
import json
import time
from collections.abc import Callable, Collection
from typing import Literal, TypeVar

from pydantic import BaseModel

from batchyard.model.errors import BatchyardError, last_line
from batchyard.model.view import STATE
from batchyard.shell import Shell
from batchyard.tasks import Semaphore

FORMAT = 1
FILE = f"{STATE}/batchyard/leases"
_LONGEST_CLOSURE = 3600
_RATE_SECONDS = 86400  # after which a rate that rules an action out would otherwise never be measured again
_TRIES = 20
_TAKEN = 75

State = Literal["waiting", "starting", "running", "suspended", "stopped", "failed"]
R = TypeVar("R")


class Lease(BaseModel):
    id: int
    pool: str
    count: int
    priority: int = 0
    duration: float | None = None  # of running
    interactive: bool = False
    by: str = ""
    at: float = 0
    state: State = "waiting"  # "stopped" lasts until its machines are cleared away
    since: float = 0
    seen: float = 0  # running, by watch
    used: float = 0  # seconds of running, before `since`
    cause: str = ""  # of its last stop, suspension or failure
    why: str = ""  # it waits, for all its nodes or for some
    nodes: tuple[str, ...] = ()
    paused: tuple[str, ...] = ()  # jobs, while it is suspended
    ending: Literal["", "drain", "now"] = ""
    failures: int = 0  # to start, in a row
    next_try: float = 0

    def has_run(self, now: float) -> float:
        return self.used + (max(now - self.since, 0) if self.state == "running" else 0)

    def become(self, state: State, cause: str | None = None) -> None:
        now = time.time()
        self.used, self.state, self.since, self.why = self.has_run(now), state, now, ""
        self.cause = self.cause if cause is None else cause

    def note_outage(self) -> None:
        """The time since it was last seen does not count."""
        ran = self.has_run(self.seen)
        self.become("stopped", "its machines were found off")
        self.used = ran


class Closure(BaseModel):
    until: float = 0
    seconds: float = 0


class Rate(BaseModel):
    value: float
    at: float


class SiteNotes(BaseModel):
    """What was learnt about a site."""

    closures: dict[str, Closure] = {}  # of the hosts that guests had to leave
    rates: dict[str, Rate] = {}

    def close(self, host: str, calm: float, now: float) -> None:
        """Twice as long as the last time, if that was not long ago."""
        last = self.closures.get(host, Closure())
        if now < last.until:
            seconds = last.seconds
        else:
            seconds = 2 * last.seconds if now - last.until < max(4 * last.seconds, 600) else 0
        seconds = max(calm, min(seconds, _LONGEST_CLOSURE))
        self.closures[host] = Closure(until=now + seconds, seconds=seconds)

    def rate(self, action: str, declared: float, now: float) -> float:
        rate = self.rates.get(action)
        return rate.value if rate and (rate.value > declared or now - rate.at < _RATE_SECONDS) else declared


class Book(BaseModel):
    format: int = FORMAT
    last_id: int = 0
    leases: list[Lease] = []
    sites: dict[str, SiteNotes] = {}
    watched: float = 0  # when watch last served it

    @property
    def queue(self) -> list[Lease]:
        return sorted(self.leases, key=lambda lease: (-lease.priority, lease.state == "waiting", lease.id))

    def find(self, number: int) -> Lease | None:
        return next((lease for lease in self.leases if lease.id == number), None)

    def among(self, numbers: Collection[int], *states: State) -> list[Lease]:
        return [lease for lease in self.leases if lease.id in numbers and lease.state in states]

    def notes(self, site: str) -> SiteNotes:
        return self.sites.setdefault(site, SiteNotes())


def parse(text: str, place: str) -> Book:
    try:
        if (version := json.loads(text)["format"]) != FORMAT:
            raise BatchyardError(f"{place} is from a newer batchyard (format {version}), and was left untouched")
        return Book.model_validate_json(text)
    except (ValueError, KeyError, TypeError):
        raise BatchyardError(f"{place} is damaged. Move it away, and request the leases again.") from None


class Shelf:
    """Reads and changes the book without the cluster's lock, which a guest that must make way cannot wait for."""

    def __init__(self) -> None:
        self.last = Book()
        self._turn = Semaphore()

    def _fetch(self, head: Shell) -> tuple[Book, str]:
        text = head.script(f"mountpoint -q {STATE}; [ ! -e {FILE} ] || cat {FILE}", "read the leases")
        return parse(text, f"{FILE} on {head.name}") if text.strip() else Book(), text

    def read(self, head: Shell) -> Book:
        with self._turn:
            self.last = self._fetch(head)[0]
        return self.last

    def edit(self, head: Shell, change: Callable[[Book], R]) -> R:
        """If another writer comes between, `change` is made again on what that one wrote."""
        with self._turn:
            for _ in range(_TRIES):
                book, before = self._fetch(head)
                result, text = change(book), book.model_dump_json()
                digest = hashlib.sha256(before.encode()).hexdigest()
                steps = (
                    f"set -e; exec 9>{FILE}.lock; flock 9; cat >{FILE}.new",
                    f"""[ "$(cat {FILE} 2>/dev/null | sha256sum)" = "{digest}  -" ] || exit {_TAKEN}""",
                    f"[ $(wc -c <{FILE}.new) = {len(text.encode())} ]; sync {FILE}.new; mv {FILE}.new {FILE}",
                )
                if not (reply := head.run("; ".join(steps), text.encode())).status:
                    self.last = book
                    return result
                if reply.status != _TAKEN:
                    raise BatchyardError(f"{head.name} could not store the leases: {last_line(reply.err)}")
        raise BatchyardError(f"others keep writing to {FILE} on {head.name}; try again")

"""Which machines of leases go, from the book, the site and the scheduler."""

import time
from types import SimpleNamespace

import pytest

from batchyard.batch.monitor import Snapshot
from batchyard.batch.protocol import Job, Worker
from batchyard.leases.book import Book, Lease
from batchyard.leases.clearing import Chores, chores
from batchyard.model.sites.policies import Terms

BOTH = ["w-1", "w-2"]
ASLEEP = {"state": "suspended", "paused": ("7",)}
JOB = Job("7", "alice", "running", ("w-1",))


def found(terms, states, *, jobs=(JOB,), saved=True, worker="draining", leaving=(), busy=()):
    machines = dict(zip(BOTH, states.split(), strict=True))
    fleet = SimpleNamespace(is_saved=lambda _: saved, site=SimpleNamespace(leases=Terms()))
    live = SimpleNamespace(
        state=machines.get,
        monitor=SimpleNamespace(look=lambda **_: Snapshot(dict.fromkeys(BOTH, Worker(worker, bool(jobs))), jobs)),
        record=SimpleNamespace(leaving=leaving),
        blueprint=SimpleNamespace(leased=frozenset(BOTH)),
        observation=SimpleNamespace(machines=[n for n in BOTH if machines[n] in ("running", "stopped")]),
        sites=SimpleNamespace(at=lambda _: fleet, of=lambda _: fleet, site_of=str),
    )
    lease = {"id": 1, "pool": "w", "count": 2, "state": "running", "nodes": BOTH, "since": time.time()}
    return chores(live, Book(leases=[Lease(**lease | terms)]), busy)


def void(why, **more):
    return Chores(void={1: why}, doomed=BOTH, **more)


@pytest.mark.parametrize(
    ("terms", "states", "more", "wanted"),
    [
        ({}, "running running", {}, Chores()),
        ({}, "running unknown", {}, Chores()),
        ({}, "running stopped", {}, Chores(doomed=["w-2"])),
        ({"since": 1, "seen": 2, "duration": 5}, "absent absent", {}, void("its machines were found off", off=[1])),
        ({}, "stopped stopped", {"busy": ["w-1"]}, Chores()),
        ({"nodes": ["w-1"]}, "running running", {}, Chores(leaving=["w-2"])),
        ({"state": "starting"}, "running absent", {}, void("its start was cut short")),
        ({"state": "stopped", "cause": "c"}, "stopped unknown", {}, Chores(void={1: "c"}, doomed=["w-1"])),
        ({"duration": 5, "used": 6}, "running running", {}, Chores(expired=[1], leaving=BOTH)),
        ({"ending": "drain"}, "running running", {"leaving": BOTH}, Chores()),
        ({"ending": "drain"}, "running running", {"leaving": BOTH, "jobs": ()}, Chores(leaving=BOTH)),
        ({"ending": "now"}, "running running", {}, void("it was cancelled")),
        (ASLEEP, "stopped stopped", {}, Chores()),
        (ASLEEP, "stopped stopped", {"worker": "idle"}, Chores(unguarded=BOTH)),
        (ASLEEP, "stopped absent", {}, void("w-2 is gone")),
        (ASLEEP, "stopped stopped", {"saved": False}, void("w-1 was not saved")),
        (ASLEEP, "stopped stopped", {"jobs": [Job("7", "a", "queued")]}, void("the scheduler has queued job 7 again")),
        (ASLEEP | {"since": 1}, "stopped stopped", {}, void("it was suspended for over 12h")),
        (ASLEEP | {"ending": "drain"}, "stopped stopped", {}, Chores()),
        (ASLEEP | {"ending": "drain"}, "stopped stopped", {"jobs": ()}, void("it has ended")),
    ],
)
def test_only_what_can_hold_no_live_job_goes_at_once(terms, states, more, wanted):
    assert found(terms, states, **more) == wanted

import json

import pytest

from batchyard import BatchyardError
from batchyard.lifecycle.events import parse
from batchyard.lifecycle.history import Usage, summarise

LOG = """
{"format": 1, "at": 0, "event": "made", "node": "w-1", "site": "lab", "by": "a@b", "image": "k", "cpus": 1}
{"format": 1, "at": 100, "event": "ready", "node": "w-1", "site": "lab", "by": "a@b"}
{"format": 1, "at": 3130, "event": "failed", "node": "w-1", "site": "lab", "machine": "stopped", "last_seen": 3100}
{"format": 1, "at": 3131, "event": "failed", "node": "w-1", "site": "lab", "machine": "stopped"}
{"format": 1, "at": 3135, "event": "destroyed", "node": "w-1", "site": "lab", "to_replace": true}
{"format": 1, "at": 3140, "event": "made", "node": "w-1", "site": "lab"}
{"format": 1, "at": 3200, "event": "ready", "node": "w-1", "site": "lab"}
"""


def events(*rows):
    return [{"at": at, "event": event, "node": node, "site": "lab"} for at, event, node in rows]


def test_format_1_gives_hours_and_the_three_terms():
    found, damaged = parse(LOG)
    (pool, site), unseen = summarise(found, 7240, {"w-1"})
    assert pool == Usage("lab", "w", 2.0, 1, 7040, 30, 70, 7040 / 7140)
    assert (site.pool, site.instance_hours, damaged, unseen) == (None, 2.0, 0, 0)


def test_a_torn_line_and_a_second_copy_spoil_nothing():
    assert parse(LOG + '{"format": 1, "at": 4\n' + LOG) == (parse(LOG)[0], 1)


def test_a_newer_format_is_refused():
    with pytest.raises(BatchyardError, match="newer batchyard"):
        parse(json.dumps({"format": 2}))


def test_a_removal_is_no_failure_and_a_machine_found_off_is_one():
    log = events((0, "made", "a-1"), (0, "ready", "a-1"), (3600, "destroyed", "a-1"))
    log += events((0, "made", "b-1"), (0, "ready", "b-1"), (900, "started", "b-1"), (1000, "ready", "b-1"))
    (removed, restarted, site), unseen = summarise(log, 7200, {"b-1"})
    assert removed == Usage("lab", "a", 1.0, 0, None, None, None, 1.0)
    assert (restarted.failures, restarted.time_to_repair, unseen) == (1, 100, 1)
    assert (site.instance_hours, site.mttf) == (3.0, 3600 + 7100)

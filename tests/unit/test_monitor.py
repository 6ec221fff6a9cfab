"""The one view of a batch system, over a scripted adapter."""

import gevent
import pytest

from batchyard import BatchyardError
from batchyard.batch import monitor
from batchyard.batch.monitor import Monitor
from batchyard.batch.protocol import Job, Submission
from batchyard.tasks import each

JOB = Job("1", "alice", "running", ("w-1",))


class Scripted:
    def __init__(self):
        self.listed, self.seconds, self.queries = [JOB], 0.01, 0

    def jobs(self):
        self.queries += 1
        gevent.sleep(self.seconds)
        if self.listed is None:
            raise BatchyardError("no answer")
        return self.listed

    def workers(self, jobs):
        return {}

    def submit(self, submissions):
        return ["2"]


@pytest.fixture
def batch():
    return Scripted()


def test_callers_share_a_query(batch):
    view = Monitor(lambda: batch)
    assert each(range(100), lambda _: view.look(max_age=5).jobs) == [[JOB]] * 100
    assert batch.queries == 1
    each(range(100), lambda _: view.look())  # the first one's began too early for the others
    assert batch.queries == 3


@pytest.mark.parametrize("fault", [{"listed": None}, {"seconds": 5}])
def test_a_failed_query_gives_the_last_good_answer_marked_stale(batch, fault, monkeypatch):
    monkeypatch.setattr(monitor, "QUERY_SECONDS", 0.2)
    view = Monitor(lambda: batch)
    good = view.look().fresh()
    vars(batch).update(fault)
    stale = view.look()
    assert (stale.jobs, stale.taken) == ([JOB], good.taken) and "no answer" in stale.stale
    for refused in (stale.fresh, Monitor(lambda: batch).look):
        with pytest.raises(BatchyardError, match="no answer"):
            refused()


def test_a_job_is_not_finished_before_it_was_listed(batch, monkeypatch):
    view, submission = Monitor(lambda: batch), Submission("bob", "w-1", "", "")
    view.submit([submission])
    assert view.look().jobs == [JOB, Job("2", "bob", "queued")]
    batch.listed = [Job("2", "bob", "running")]
    assert view.look().jobs == batch.listed
    batch.listed = []
    assert view.look().jobs == []
    view.submit([submission])
    monkeypatch.setattr(monitor, "LISTING_SECONDS", 0)
    assert view.look().jobs == []

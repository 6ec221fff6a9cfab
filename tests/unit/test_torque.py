"""Torque's parsers, on the recorded output of a real server."""

from pathlib import Path

import pytest

from batchyard import BatchyardError
from batchyard.batch.protocol import Job, Worker
from batchyard.batch.torque import parse_jobs, parse_workers

SILENT = "it does not answer the server"


def recorded(name):
    return (Path(__file__).parent / "recorded" / f"{name}.xml").read_text()


def test_a_dead_worker_still_has_its_jobs():
    assert parse_workers(recorded("pbsnodes-x-down-with-jobs")) == {
        "worker-01": Worker("busy", has_jobs=True),
        "worker-02": Worker("down", has_jobs=True, reason=SILENT),
        "worker-03": Worker("down", reason=SILENT),
    }


def test_an_offline_worker_drains_by_its_own_list_of_jobs():
    text = recorded("pbsnodes-x-exclusive-offline-down")
    assert parse_workers(text)["worker-02"] == Worker("draining", has_jobs=True, reason="draining")
    assert not parse_workers(text.replace("<jobs>0/9.head</jobs>", ""))["worker-02"].has_jobs


@pytest.mark.parametrize(
    ("inside", "reason"),
    [
        ("<state>down,offline,MOM-list-not-sent</state>", "it has not joined yet"),
        (
            "<state>down</state><status>a=1,message=ERROR unfit: /x fails: a, b,state=down</status>",
            "unfit: /x fails: a, b",
        ),
        ("<state>state-unknown</state>", SILENT),
    ],
)
def test_why_a_worker_is_down(inside, reason):
    assert parse_workers(f"<Data><Node><name>w-1</name>{inside}</Node></Data>") == {
        "w-1": Worker("down", reason=reason)
    }


def test_jobs_that_have_not_ended():
    assert parse_jobs(recorded("qstat-x-mixed")) == [
        Job("7.head", "alice", "running", ("worker-01",)),
        Job("8.head", "alice", "running", ("worker-01",)),
        Job("9.head", "alice", "running", ("worker-02",)),
        Job("10.head", "alice", "queued"),
    ]
    for name in ("qstat-x-empty", "qstat-x-lost-in-reboot-exit0", "qstat-x-t-array"):
        assert parse_jobs(recorded(name)) == []


def test_a_job_on_several_nodes_with_control_characters_in_its_environment():
    text = recorded("qstat-x-t-array").replace(">C<", ">R<").replace("PBS_O_QUEUE=", "X=\x01\x1b,PBS_O_QUEUE=")
    job = parse_jobs(text.replace("worker-01/1", "w-10/0-1+w-2-0/0,3+w-10/2"))[0]
    assert job == Job("6[1].head", "alice", "running", ("w-10", "w-2"))


@pytest.mark.parametrize("text", ["", "qstat: cannot connect", "<Data><Job>"])
def test_an_answer_that_is_cut_short_is_an_error_and_not_an_empty_queue(text):
    with pytest.raises(BatchyardError, match="cannot read the answer of qstat"):
        parse_jobs(text)

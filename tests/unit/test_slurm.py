import pytest

from batchyard.batch.protocol import Job, Worker
from batchyard.batch.slurm import expand_hosts, parse_jobs, parse_workers
from batchyard.model.errors import BatchyardError


@pytest.mark.parametrize(
    ("row", "worker"),
    [
        ("idle|0/1/0/1|none", Worker("idle")),
        ("planned|0/1/0/1|none", Worker("idle")),
        ("mixed|1/1/0/2|none", Worker("busy", True)),
        ("allocated+|2/0/0/2|none", Worker("busy", True)),
        ("completing|0/1/0/1|none", Worker("busy", True)),
        ("idle*|0/1/0/1|none", Worker("down", False, "it does not answer the server")),
        ("allocated*|1/0/0/1|none", Worker("down", True, "it does not answer the server")),
        ("unknown|0/1/0/1|none", Worker("down", False, "its state is unknown")),
        ("down*|0/0/1/1|Not responding", Worker("down", False, "Not responding")),
        ("inval|0/0/1/1|Low RealMemory", Worker("down", False, "Low RealMemory")),
        ("draining|1/0/0/1|a|b", Worker("draining", True, "a|b")),
        ("drained*|0/0/1/1|batchyard: x", Worker("draining", False, "batchyard: x")),
    ],
)
def test_worker_states(row, worker):
    assert parse_workers(f"w-1|{row}\n", lambda: ["w-1"]) == {"w-1": worker}


def test_an_empty_partition_has_no_workers():
    assert parse_workers("|n/a|0/0/0/0|none\n", list) == {}


def test_host_lists():
    assert expand_hosts("w-[1-3,10],gpu-1,n[08-10]") == ("w-1", "w-2", "w-3", "w-10", "gpu-1", "n08", "n09", "n10")


def test_jobs():
    assert parse_jobs("7|alice|PENDING|\n8|bob|SUSPENDED|w-[1-2]\n") == [
        Job("7", "alice", "queued"),
        Job("8", "bob", "running", ("w-1", "w-2")),
    ]
    with pytest.raises(BatchyardError, match="cannot read"):
        parse_jobs("slurm_load_jobs error\n")


def test_a_worker_that_slurm_calls_allocated_is_idle_if_no_job_is_there():
    assert parse_workers("w-1|allocated|0/1/0/1|none\n", list) == {"w-1": Worker("idle")}

"""Runs on a node, for the length of a benchmark. It answers each line of JSON with one, and ends with its input."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from db12.benchmark import single_dirac_benchmark

from batchyard.streams import chunks, tls


def _say(answer: object) -> None:
    os.write(1, json.dumps(answer).encode() + b"\n")


def _in_child(work: Callable[[], object]) -> None:
    if not os.fork():
        try:
            work()
        except Exception as error:
            _say({"error": str(error) or type(error).__name__})
        finally:
            os._exit(0)


def _score(out: int) -> None:
    result = single_dirac_benchmark(correction=False)
    os.write(out, json.dumps([result["NORM"], result["NORM"] * result["CPU"] / result["WALL"]]).encode() + b"\n")
    os.close(out)
    single_dirac_benchmark(correction=False)  # so that slower cores are not measured on a machine that has gone quiet


def cpu(copies: int) -> dict[str, Any]:
    reading, writing = os.pipe()
    for _ in range(copies):
        _in_child(lambda: _score(writing))
    os.close(writing)
    with os.fdopen(reading) as rows:
        if len(scores := [json.loads(row) for row in rows]) < copies:
            raise OSError("a copy of DB12 was killed")
    return {"scores": [score for score, _ in scores], "wall_scores": [score for _, score in scores]}


def read(url: str, seconds: float) -> dict[str, Any]:
    """At most for so long. A file is first dropped from this machine's cache."""
    if url.startswith("https:"):
        tls()
    if url.startswith("/"):
        with Path(url).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, count, whole = time.monotonic(), 0, True
    with contextlib.closing(chunks(url, seconds)) as source:
        for chunk in source:
            count += len(chunk)
            if time.monotonic() - start >= seconds:
                whole = False
                break
    return {"bytes": count, "seconds": time.monotonic() - start, "whole": whole}


def _carry_out(order: dict[str, Any]) -> None:
    work: Callable[..., object] = cpu if "copies" in order else read
    _say(work(**order))


def main() -> None:
    with contextlib.suppress(OSError):
        os.setsid()
    model = re.search(r"^model name\s*: (.*\S)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    _say({"model": model[1] if model else "unknown", "cores": len(os.sched_getaffinity(0)), "python": sys.version})
    for row in sys.stdin:
        _in_child(lambda: _carry_out(json.loads(row)))  # noqa: B023
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()

"""Runs on a node, for the length of a benchmark. It answers each line of JSON with one, and ends with its input."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from db12.benchmark import single_dirac_benchmark

_CHUNK = 1 << 20
_AUTHORITIES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_GRID = "/etc/grid-security/certificates"


def _say(answer: object) -> None:
    os.write(1, json.dumps(answer).encode() + b"\n")


def _in_child(work: Callable[[], object]) -> None:
    if not os.fork():
        try:
            work()
        except Exception as error:
            cause = error.reason if type(error) is urllib.error.URLError else error
            _say({"error": str(cause) or type(error).__name__})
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


def _drain(source: io.BufferedIOBase, end: float) -> tuple[int, bool]:
    """The bytes, and whether that was all."""
    count = 0
    while time.monotonic() < end:
        if not (chunk := source.read1(_CHUNK)):
            return count, True
        count += len(chunk)
    return count, False


def _file(path: str, end: float) -> tuple[int, bool]:
    with Path(path).open("rb") as file:
        return _drain(file, end)


def _xrootd(url: str, end: float) -> tuple[int, bool]:
    with tempfile.TemporaryFile(dir=".") as said:
        try:
            copy = subprocess.Popen(
                ["xrdcp", "--nopbar", url, "-"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=said
            )
        except FileNotFoundError:
            raise OSError('it has no xrdcp; give it the role "xrootd_client"') from None
        assert isinstance(copy.stdout, io.BufferedIOBase)
        count, whole = _drain(copy.stdout, end)
        if not whole:
            copy.kill()
        elif copy.wait():
            said.seek(0)
            raise OSError(said.read().decode(errors="replace").strip())
    return count, whole


def _http(url: str, end: float, context: ssl.SSLContext | None) -> tuple[int, bool]:
    login, _, host = (parts := urllib.parse.urlsplit(url)).netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        secret = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    with urllib.request.urlopen(request, timeout=end - time.monotonic(), context=context) as reply:
        count, whole = _drain(reply, end)
        if whole and reply.length:
            raise OSError(f"the server closed the connection {reply.length} bytes early")
    return count, whole


def read(url: str, seconds: float) -> dict[str, Any]:
    """At most for so long. A file is first dropped from this machine's cache."""
    context = None
    if url.startswith("https:"):
        known = next(filter(os.path.exists, _AUTHORITIES), None)
        context = ssl.create_default_context(cafile=known, capath=_GRID if Path(_GRID).is_dir() else None)
    if url.startswith("/"):
        with Path(url).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    end = (start := time.monotonic()) + seconds
    count, whole = (
        _file(url, end)
        if url.startswith("/")
        else _http(url, end, context)
        if url.startswith("http")
        else _xrootd(url, end)
    )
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

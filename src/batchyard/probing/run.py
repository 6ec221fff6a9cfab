"""Sends probes to a machine in one round trip, and reads their answers, of which it trusts none."""

import hashlib
import io
import json
import math
import signal
import tarfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any

from batchyard.archive import archive
from batchyard.model.errors import BatchyardError, last_line, last_lines, printable
from batchyard.shell import line
from batchyard.ssh.link import Link

PROBE_SECONDS = 20
MOST_BYTES = 256 << 10
MOST_DEPTH = 20
WORKSPACE = files(__package__).joinpath("workspace.sh").read_text()
_SCRIPT = files(__package__).joinpath("run.sh").read_text()
_GRACE_SECONDS = 30
_KILLED, _FLOODED = 128 + signal.SIGKILL, 128 + signal.SIGXFSZ


@dataclass(frozen=True)
class Answers:
    identity: str
    results: dict[str, dict[str, Any]]
    failures: dict[str, str]


def _check(value: object, depth: int = 0) -> None:
    if depth > MOST_DEPTH:
        raise ValueError(f"it is nested deeper than {MOST_DEPTH} levels")
    match value:
        case dict():
            for part in (*value, *value.values()):
                _check(part, depth + 1)
        case list():
            for part in value:
                _check(part, depth + 1)
        case str():
            value.encode()  # JSON can spell half of a character
        case float() | int() if not (abs(value) < 1e30 and math.isfinite(value)):
            raise ValueError("a number is out of range")


def _result(status: int, out: bytes, err: bytes, seconds: float) -> dict[str, Any]:
    if status == _FLOODED or max(len(out), len(err)) > MOST_BYTES:
        raise BatchyardError(f"it printed more than {MOST_BYTES >> 10}K")
    if status == _KILLED:
        raise BatchyardError(f"it did not end in {seconds:g} s, or was killed")
    if status:
        said = " ".join(last_lines((err.strip() or out).decode(errors="replace"), 2).split())[-200:]
        lacking = " (does the node have its interpreter?)" * (status == 127 and "timeout:" in said)
        raise BatchyardError(printable(f"exit status {status}{lacking or (said and f': {said}')}"))
    try:
        _check(value := json.loads(out.decode("utf-8-sig", errors="replace")))
    except RecursionError:
        raise BatchyardError(f"it printed no usable JSON: it is nested deeper than {MOST_DEPTH} levels") from None
    except ValueError as error:
        raise BatchyardError(f"it printed no usable JSON: {error}" if out.strip() else "it printed nothing") from None
    return value if isinstance(value, dict) else {"value": value}


def _against_our_clock(clock: dict[str, Any], sent: float, received: float) -> dict[str, Any]:
    """The least offset that the round trip leaves possible, so that a slow answer is never taken for a wrong clock."""
    if not isinstance(then := clock.get("time"), float):
        return clock
    return clock | {"offset": round(then - min(max(then, sent), received), 3), "within": round(received - sent, 3)}


class Bundle:
    """Some probes, packed once for all machines."""

    def __init__(self, probes: Mapping[str, bytes], seconds: float = PROBE_SECONDS) -> None:
        self._probes, self.seconds = probes, seconds
        self.script = f"seconds={seconds:g} most_bytes={MOST_BYTES}\n{WORKSPACE}{_SCRIPT}"

    @cached_property
    def archive(self) -> bytes:
        return b"".join(archive((f"{name}.probe", program, 0o700) for name, program in self._probes.items()))

    def run(self, link: Link) -> Answers:
        link.client()
        sent, reply = time.time(), link.run(line("sh", "-c", self.script), self.archive, self.seconds + _GRACE_SECONDS)
        if reply.status:
            said = last_line(reply.err)
            raise BatchyardError(f"{link.name} could not run the probes: {said}")
        return self.read(reply.out, link.name, sent, time.time())

    def read(self, data: bytes, node: str, sent: float, received: float) -> Answers:
        try:
            with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
                said = {each.name.removeprefix("./"): data[(at := each.offset_data) : at + each.size] for each in tar}
            answers = Answers(hashlib.sha256(said["identity"]).hexdigest()[:16], {}, {})
        except (tarfile.TarError, KeyError):
            raise BatchyardError(f"the answer of {node} cannot be read; does a login there print something?") from None
        for name in self._probes:
            status, out, err = (said.get(f"{name}.probe.{part}", b"") for part in ("status", "out", "err"))
            try:
                answers.results[name] = _result(int(status) if status.strip().isdigit() else 1, out, err, self.seconds)
            except BatchyardError as error:
                answers.failures[name] = str(error)
        if "clock" in answers.results:
            answers.results["clock"] = _against_our_clock(answers.results["clock"], sent, received)
        return answers

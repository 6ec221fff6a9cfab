"""Reads the counters of a host and of its guests. libvirt tells neither a host's traffic nor its available memory."""

import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from batchyard.model.errors import BatchyardError, last_line
from batchyard.providers.stored import Tags
from batchyard.shell import line

# Real cards have a `device`. A host that is itself a container has none.
_SCRIPT = """cd /sys/class/net; ticks=$(getconf CLK_TCK)
while read -r _; do
    echo "ticks $ticks"; grep ^cpu /proc/stat; grep ^Mem /proc/meminfo
    set -- */device; [ -e "$1" ] || set -- */ifindex
    for card; do
        card=${card%/*}
        [ "$card" = lo ] || [ -e "$card/bridge" ] || [ -e "$card/tun_flags" ] ||
            { read -r in <"$card/statistics/rx_bytes"; read -r out <"$card/statistics/tx_bytes"; echo "card $in $out"; }
    done
    echo end
done"""


@dataclass(frozen=True)
class Counters:
    cpu: float  # seconds of a core, so far
    memory: int  # in use now
    network: int  # bytes so far, in and out together


@dataclass(frozen=True)
class Usage:
    tags: Tags
    counters: Counters
    disk: int  # what it has written over its image
    is_arriving: bool = False  # by a migration, so it still runs on another host


@dataclass(frozen=True)
class Totals:
    counters: Counters
    cores: int
    memory: int


def usage_of(tags: Tags, nanoseconds: int, stats: Mapping[str, Any], *, is_arriving: bool) -> Usage:
    """A domain that is busy with a long call may leave out its memory, which is then 0."""
    traffic = sum(value for key, value in stats.items() if key.startswith("net.") and key.endswith("x.bytes"))
    counters = Counters(nanoseconds / 1e9, stats.get("balloon.rss", 0) << 10, traffic)
    return Usage(tags, counters, stats.get("block.0.physical", 0), is_arriving)


def parse_totals(text: str) -> Totals:
    rows = [words for row in text.splitlines() if (words := row.split())]
    first = {name: rest for name, *rest in rows}
    # The guests' time is a part of the first two. Time that was stolen from this host is nobody's load.
    user, nice, system, _, _, hard, soft = map(int, first["cpu"][:7])
    memory, available = (int(first[key][0]) << 10 for key in ("MemTotal:", "MemAvailable:"))
    traffic = sum(int(words[1]) + int(words[2]) for words in rows if words[0] == "card")
    counters = Counters((user + nice + system + hard + soft) / int(first["ticks"][0]), memory - available, traffic)
    return Totals(counters, sum(name.removeprefix("cpu").isdecimal() for name in first), memory)


class LoadReader(Protocol):
    def read(self) -> Totals: ...

    def close(self) -> None: ...


class ShellReader:
    """One shell stays open on the host, and answers each line with a reading."""

    def __init__(self, host: str, shell: Sequence[str]) -> None:
        self._host = host
        self._stream, theirs = socket.socketpair()
        with theirs:
            os.set_blocking(end := theirs.fileno(), True)
            words = [*shell, line("exec", "sh", "-c", _SCRIPT)]
            self._process = subprocess.Popen(words, stdin=end, stdout=end, stderr=end, start_new_session=True)

    def read(self) -> Totals:
        said = b""
        try:
            self._stream.sendall(b"\n")
            while not said.endswith(b"\nend\n") and (more := self._stream.recv(1 << 16)):
                said += more
            return parse_totals(said.decode(errors="replace"))
        except (OSError, KeyError, ValueError, IndexError):
            cause = last_line(said) or "its shell has ended"
            raise BatchyardError(f"{self._host} does not tell its load: {cause}") from None

    def close(self) -> None:
        self._stream.close()
        self._process.kill()
        self._process.wait()

"""The load of one of the lab's hypervisors. They share a kernel, so each has that of the processes in its cgroup."""

import os
from contextlib import suppress
from pathlib import Path

from batchyard.model.errors import BatchyardError
from batchyard.providers.libvirt.hypervisor import Capacity
from batchyard.providers.libvirt.load import Counters, Totals


class LabReader:
    def __init__(self, host: str, cgroup: str, capacity: Capacity) -> None:
        self._host, self._cgroup, self._capacity = host, f"{cgroup}/cgroup.procs", capacity
        self._ticks: dict[str, int] = {}
        self._total = 0

    def read(self) -> Totals:
        root, ticks, pages, traffic = Path("/sys/fs/cgroup"), dict[str, int](), 0, None
        lists = [root / hierarchy / self._cgroup for hierarchy in ("", "unified", "systemd")]
        for pid in {pid for file in lists if file.exists() for pid in file.read_text().split()}:
            with suppress(OSError):
                fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
                ticks[pid], pages = int(fields[11]) + int(fields[12]), pages + int(fields[21])
                for row in Path(f"/proc/{pid}/net/dev").read_text().splitlines() if traffic is None else ():
                    if (words := row.split())[0] == "uplink:":
                        traffic = int(words[1]) + int(words[9])
        if traffic is None:
            raise BatchyardError(f"{self._host} is off")
        self._total += sum(count - self._ticks.get(pid, count) for pid, count in ticks.items())
        self._ticks = ticks
        counters = Counters(self._total / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"), traffic)
        return Totals(counters, self._capacity.cpus, self._capacity.memory)

    def close(self) -> None:
        pass

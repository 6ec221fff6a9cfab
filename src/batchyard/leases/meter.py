"""Reads one lent host, again and again."""

import time
from collections.abc import Callable

from batchyard.leases.fleets import fleet_at
from batchyard.leases.readings import Readings, Sample
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import as_ours
from batchyard.providers.libvirt.load import LoadReader
from batchyard.providers.protocol import SiteUnreachableError
from batchyard.tasks import Event, Task, deadline, pause

_QUICKEST, _SLOWEST = 0.5, 5
_ANSWER_SECONDS = 15


class Meter:
    def __init__(self, live: LiveCluster, site: str, host: str, is_guest: Callable[[str], bool]) -> None:
        self._fleet, self._host, self._is_guest = fleet_at(live, site), host, is_guest
        self._cluster_id, policies = live.sites.id_at(live.record, site), self._fleet.site.lent[host]
        self._interval: float = min(max(min(each.within for each in policies) / 20, _QUICKEST), _SLOWEST)
        self._reader: LoadReader | None = None
        self.readings = Readings(policies, self._fleet.site.leases.calm)
        self.failure = ""
        self.has_told = Event()  # its load, or that it cannot
        self._task = Task(self._keep_reading)

    def _sample(self) -> Sample:
        self._reader = self._reader or self._fleet.load_reader(self._host)
        totals, at = self._reader.read(), time.monotonic()
        guests = self._fleet.hosts.all[self._host].guests(self._cluster_id)
        return Sample(at, totals, {node: usage for node, usage in guests.items() if self._is_guest(node)})

    def _keep_reading(self) -> None:
        hosts, silence = self._fleet.hosts, f"{self._host} did not tell its load in {_ANSWER_SECONDS} s"
        while True:
            try:
                with deadline(_ANSWER_SECONDS, SiteUnreachableError(silence)):
                    if self._host in hosts.silent:
                        hosts.try_again(self._host)
                    self.readings.add(self._sample())
                self.failure = ""
            except Exception as error:
                self.failure = str(as_ours(error))
                if isinstance(error, SiteUnreachableError):
                    hosts.silent[self._host] = self.failure
                self.readings.interrupt()
                self._close_reader()
            if has_told := bool(self.failure or self.readings.is_warm):
                self.has_told.set()
            pause(self._interval if has_told else _QUICKEST)

    def await_next(self) -> None:
        """Until all that was done so far shows in the readings."""
        asked = time.monotonic()
        while not (self.failure or self._task.wait(0.05) or (self.readings.last and self.readings.last.at > asked)):
            pass

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.close()

    def close(self) -> None:
        self._task.cancel()
        self._close_reader()

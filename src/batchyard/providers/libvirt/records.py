"""Keeps a copy of the cluster's record on each hypervisor. Each copy names the files that are ours on its host."""

import time
from collections.abc import Collection, Iterable, Mapping

from batchyard.model.errors import listed
from batchyard.providers.libvirt.census import Census, is_quorate
from batchyard.providers.libvirt.hosts import Hosts
from batchyard.providers.protocol import SiteUnreachableError
from batchyard.providers.stored import Record


class Records:
    """Changes to what is owned count from the next `store`. With shared storage, all hosts own the same."""

    def __init__(self, hosts: Hosts, *, shared: bool) -> None:
        self._hosts = hosts
        self._shared = shared
        self._owned: dict[str, Record] = {}

    def read(self, found: Census) -> None:
        self._owned = {"": found.record} if self._shared and found.record else dict(found.records)

    def _key(self, host: str) -> str:
        return "" if self._shared else host

    def disks(self, host: str) -> Collection[str]:
        return own.disks if (own := self._owned.get(self._key(host))) else ()

    def volumes(self, host: str) -> Collection[str]:
        return own.volumes if (own := self._owned.get(self._key(host))) else ()

    def _on(self, host: str, record: Record) -> Record:
        return record.model_copy(update={"here": host, "disks": self.disks(host), "volumes": self.volumes(host)})

    def own(self, host: str, record: Record, disks: Iterable[str], volumes: Iterable[str] = ()) -> None:
        self._owned[self._key(host)] = self._on(host, record).owning(disks, volumes)

    def delete(self, doomed: Mapping[str, Collection[str]]) -> None:
        """Those of the files that are ours, by host."""
        for host, names in doomed.items():
            if ours := {*self.disks(host), *self.volumes(host)}.intersection(names):
                self._hosts[host].delete(ours)
                self._owned[self._key(host)] = self._owned[self._key(host)].without(ours)

    def whole(self, record: Record) -> Record:
        """With the files of all hosts."""
        record = record.model_copy(update={"here": "", "disks": (), "volumes": ()})
        for own in self._owned.values():
            record = record.owning(own.disks, own.volumes)
        return record

    def require_quorum(self, fenced: Collection[str]) -> None:
        if not is_quorate(self._hosts.answering, self._hosts.all, fenced):
            silent = [host for host in self._hosts.silent if host not in fenced]
            raise SiteUnreachableError(
                f"too few hypervisors answer to be sure of the cluster's record: {self._hosts.silent[silent[0]]}\n"
                f"If {listed(silent)} are off for good, say so: batchyard rebuild --fenced {' --fenced '.join(silent)}"
            )

    def store(self, record: Record) -> Record:
        self.require_quorum(record.placement.fenced)
        # By the clock too, so that a cluster of this name that was deleted cannot win from a host that was away.
        record = record.model_copy(update={"generation": max(record.generation + 1, time.time_ns() // 10**6)})
        self._hosts.ask(lambda host: host.store(self._on(host.name, record)))
        self.require_quorum(record.placement.fenced)
        return self.whole(record)

"""A batch system whose hosts are not called as our nodes are. Those of other people are neither shown nor touched."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from batchyard.batch.protocol import Batch, Demand, Job, Submission, Worker
from batchyard.model.errors import BatchyardError
from batchyard.model.naming import HostNames

_FOREIGN = "@"  # before a host's name, so that it cannot be taken for a node's


class Renamed:
    def __init__(self, batch: Batch, names: HostNames, *, is_ours: bool) -> None:
        self._batch, self._names, self._is_ours = batch, names, is_ours
        self._node = cache(lambda host: names.node(host) or f"{_FOREIGN}{host}")
        self._demand = cache(self._with_nodes)
        self.is_installed, self.bars_another_system = batch.is_installed, batch.bars_another_system
        self.cancel, self.pause, self.admit, self.rejoin = batch.cancel, batch.pause, batch.admit, batch.rejoin
        self.runs_jobs, self.worker_log, self.set_features = batch.runs_jobs, batch.worker_log, batch.set_features

    def _host(self, node: str) -> str:
        return node.removeprefix(_FOREIGN) if node.startswith(_FOREIGN) else self._names.host(node)

    def _hosts(self, nodes: Collection[str]) -> list[str]:
        """An outside server is asked which are ours, as another's node may have such a name."""
        hosts = list(map(self._host, nodes))
        if hosts and not self._is_ours and (others := set(hosts) - self._batch.workers().keys()):
            raise BatchyardError(f"the outside server has no node {min(others)} of this cluster")
        return hosts

    def _with_nodes(self, demand: Demand) -> Demand:
        features = tuple(frozenset(self._names.node(word) or word for word in each) for each in demand.features)
        return replace(demand, features=features)

    def _as_listed(self, jobs: Sequence[Job]) -> list[Job]:
        return [job._replace(nodes=tuple(map(self._host, job.nodes))) for job in jobs]

    def workers(self, jobs: Sequence[Job] | None = None) -> dict[str, Worker]:
        found = self._batch.workers(None if jobs is None else self._as_listed(jobs))
        return {self._node(host): worker for host, worker in found.items()}

    def jobs(self) -> list[Job]:
        return [
            job._replace(
                nodes=tuple(map(self._node, job.nodes)),
                queued_on=job.queued_on and self._node(job.queued_on),
                demand=job.demand and self._demand(job.demand),
            )
            for job in self._batch.jobs()
        ]

    def submit(self, submissions: Sequence[Submission]) -> list[str]:
        return self._batch.submit([replace(each, node=self._host(each.node)) for each in submissions])

    def hold(self, jobs: Collection[str]) -> None:
        if self._is_ours:
            self._batch.hold(jobs)

    def drain(self, nodes: Collection[str], reason: str) -> None:
        self._batch.drain(self._hosts(nodes), reason)

    def resume(self, nodes: Collection[str]) -> None:
        self._batch.resume(self._hosts(nodes))

    def write_off(self, nodes: Collection[str], reason: str, lost: Sequence[Job], *, hurry: bool = False) -> None:
        self._batch.write_off(self._hosts(nodes), reason, self._as_listed(lost), hurry=hurry and self._is_ours)

    def leave(self, nodes: Collection[str]) -> None:
        self._batch.leave(self._hosts(nodes))

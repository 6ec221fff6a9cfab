"""What watch sees and does, for Prometheus."""

import time
from collections import Counter as Tally
from collections.abc import Iterable, Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server, write_to_textfile

from batchyard.leases.book import Lease
from batchyard.model.errors import BatchyardError, InputError
from batchyard.watch.decide import Verdict
from batchyard.watch.world import World


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"batchyard_{name}", meaning, labels, registry=self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"batchyard_{name}", meaning, labels, registry=self._registry)

        self._nodes = gauge("nodes", "Nodes, as status shows them.", "pool", "machine", "batch")
        self._jobs = gauge("jobs", "Jobs in the last good answer of the scheduler.", "state")
        self._given_up = gauge("nodes_given_up", "Workers that wait for a person.")
        self._stale = gauge("stale", "1 if the last cycle had no answer from the site or the scheduler.")
        self._halted = gauge("halted", "1 while so many workers look dead that none is destroyed.")
        self._last_good = gauge("last_good_cycle_timestamp_seconds", "When a cycle last had all its answers.")
        self._seconds = gauge("cycle_duration_seconds", "Of the last cycle, with its actions.")
        self._leases = gauge("leases", "Leases.", "state")
        self._lent = gauge("lent_hosts", "Hypervisors that have policies.", "state")
        self._missed = gauge("missed_limits", "Violations that lasted too long, since the project last changed.")
        self._cycles = counter("cycles", "Cycles.", "result")
        self._actions = counter("actions", "Nodes that were acted on.", "action", "result")

    def serve(self, address: str) -> None:
        """At `PORT` on loopback, or at `HOST:PORT`."""
        host, _, port = address.rpartition(":")
        if not (port.isdecimal() and 0 < int(port) < 65536):
            raise InputError(f'--metrics takes PORT or HOST:PORT, not "{address}"')
        try:
            start_http_server(int(port), host.strip("[]") or "127.0.0.1", self._registry)
        except OSError as error:
            raise InputError(f"cannot serve metrics at {address}: {error.strerror}") from None

    def write(self, file: Path) -> None:
        try:
            write_to_textfile(str(file), self._registry)
        except OSError as error:
            raise BatchyardError(f"cannot write {file}: {error.strerror}") from None

    def saw(self, world: World, verdict: Verdict) -> None:
        self._nodes.clear()
        for node in world.nodes:
            batch = (
                "unknown" if world.stale else node.worker.state if node.worker and node.machine == "running" else "down"
            )
            self._nodes.labels(node.pool, node.machine, batch if node.is_worker else "").inc()
        states = Tally(job.state for job in world.jobs)
        self._jobs.labels("queued").set(states["queued"])
        self._jobs.labels("running").set(states["running"])
        if not world.stale:
            self._given_up.set(sum(trouble.given_up for trouble in verdict.memory.troubles.values()))
            self._halted.set(bool(verdict.halted))
            self._last_good.set(time.time())

    def guarded(self, leases: Iterable[Lease], hosts: Mapping[str, int], missed: int) -> None:
        for gauge, counts in ((self._leases, Tally[str](lease.state for lease in leases)), (self._lent, hosts)):
            gauge.clear()
            for state, count in counts.items():
                gauge.labels(state).set(count)
        self._missed.set(missed)

    def acted(self, action: str, nodes: int, failed: int) -> None:
        self._actions.labels(action, "ok").inc(nodes - failed)
        self._actions.labels(action, "failed").inc(failed)

    def ended(self, seconds: float, *, well: bool, stale: bool) -> None:
        self._seconds.set(seconds)
        self._stale.set(stale)
        self._cycles.labels("ok" if well else "failed").inc()

"""Keeps the lent hosts' policies, beside the cycles of `watch` and whatever holds those up."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from batchyard.leases.book import Book, Shelf
from batchyard.leases.lookout import TICK_SECONDS, Lookout, lookouts_of
from batchyard.leases.relief import relieve
from batchyard.leases.usher import Deed, Usher
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import BatchyardError, as_ours
from batchyard.tasks import Semaphore, Task, each, pause

REFRESH_SECONDS = 20
_FIRST_LOOK_SECONDS = 5  # for which a silent head may keep the guard from acting


def _clock() -> float:
    pause(0)
    return time.monotonic()


class Guard:
    """It has a view of the cluster of its own, which lasts."""

    def __init__(self, seen: LiveCluster, tell: Callable[[Deed], None]) -> None:
        self.live = live = LiveCluster(seen.blueprint.cluster, seen.progress)
        live.look(seen.observation)
        self.is_for, self.shelf = (live.digest, live.record.cluster_id), Shelf()
        self.lookouts = lookouts_of(live, self.shelf)
        self._ushers = {site: Usher(live, lookout, self.shelf, tell) for site, lookout in self.lookouts.items()}
        self._turn, self._is_hasty = Semaphore(), False
        self._problems: dict[str, None] = {}
        self._missed: set[tuple[str, object, float]] = set()
        first = Task(self._refresh)
        self._tasks = [first, Task(partial(self._repeat, self._refresh, REFRESH_SECONDS))]
        first.wait(_FIRST_LOOK_SECONDS)
        self._tasks += [Task(partial(self._repeat, partial(self._tick, site), TICK_SECONDS)) for site in self.lookouts]

    def _repeat(self, work: Callable[[], None], seconds: float) -> None:
        while True:
            pause(seconds)
            try:
                work()
            except Exception as error:
                self._problems[f"guarding the lent hosts: {as_ours(error)}"] = None

    def take_stock(self) -> None:
        with self._turn:
            self.live.look()
            for site, lookout in self.lookouts.items():
                if site not in self.live.sites.silent:
                    lookout.take_stock()

    def _ask_the_head(self) -> None:
        def note(book: Book) -> None:
            book.watched = time.time()
            for lease in book.leases:
                if any(self.live.state(node) == "running" for node in lease.nodes):
                    lease.seen = book.watched

        with suppress(BatchyardError):  # each cycle tells of a head that is away
            self.shelf.edit(self.live.link(self.live.head), note)
            jobs = self.live.monitor.look().jobs
            for lookout in self.lookouts.values():
                lookout.saw(jobs)

    def _refresh(self) -> None:
        each([self._ask_the_head, self.take_stock], lambda step: step())

    def _tick(self, site: str) -> None:
        lookout = self.lookouts[site]
        troubled = [name for name, meter in lookout.meters.items() if meter.readings.since]
        if not troubled:
            lookout.pinned.clear()
            return
        for name in troubled:
            self._note_misses(lookout, name)
        scene = lookout.scene()
        if sources := [host for host in scene.violated if host.is_due or self._is_hasty]:
            self._ushers[site].carry_out(relieve(scene, sources, _clock), scene)

    def _note_misses(self, lookout: Lookout, name: str) -> None:
        host, since = lookout.as_it_is(name), lookout.meters[name].readings.since
        for limit in host.violated:
            if host.lasted.get(limit, 0) > limit.within and (key := (name, limit, since[limit])) not in self._missed:
                self._missed.add(key)
                self._problems[f"a limit was missed: for over {limit.within:g} s, {host.violation(limit)}"] = None

    @property
    def missed(self) -> int:
        return len(self._missed)

    def hosts_by_state(self) -> Counter[str]:
        return Counter(host.state for lookout in self.lookouts.values() for host in lookout.scene().hosts.values())

    @property
    def is_idle(self) -> bool:
        return all(usher.is_idle for usher in self._ushers.values())

    def problems(self) -> list[str]:
        """Those since the last call, and the hosts that cannot be read now."""
        found, self._problems = list(self._problems), {}
        meters = [each for lookout in self.lookouts.values() for each in lookout.meters.items()]
        return found + [f"{host} admits nothing: {meter.failure}" for host, meter in meters if meter.failure]

    def await_readings(self) -> None:
        for lookout in self.lookouts.values():
            lookout.await_readings()

    def settle(self) -> None:
        """End the present violations without waiting for any to pass, as nobody will be here to see that."""
        self._tasks[0].wait()
        self.await_readings()
        self._is_hasty, quiet = True, 0
        while quiet < 3 and not self._problems:
            pause(TICK_SECONDS)
            quiet = quiet + 1 if self.is_idle else 0
        while not self.is_idle:
            pause(TICK_SECONDS)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        while not self.is_idle:
            pause(TICK_SECONDS)
        for lookout in self.lookouts.values():
            lookout.close()
        self.live.close()

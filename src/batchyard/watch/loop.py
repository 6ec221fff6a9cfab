"""Runs cycles, and tells of them in lines of JSON. No failure of one cycle reaches the next."""

import json
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from batchyard.batch.monitor import Snapshot
from batchyard.leases.guard import Guard
from batchyard.leases.lookout import needs_guard
from batchyard.leases.steward import Steward
from batchyard.leases.usher import Deed
from batchyard.lifecycle.deploys import load_deploys
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.errors import BatchyardError, listed
from batchyard.progress import Progress
from batchyard.project.files import read_inventory
from batchyard.watch.act import act
from batchyard.watch.decide import Orders, Verdict, decide
from batchyard.watch.look import look, recall, remember
from batchyard.watch.metrics import Metrics
from batchyard.watch.rematch import rematch
from batchyard.watch.world import Memory, World

_RECENT_SECONDS = 2


def log(level: str, event: str, **facts: object) -> None:
    stamp = datetime.now(UTC).isoformat(timespec="milliseconds")
    print(json.dumps({"time": stamp, "level": level, "event": event, **facts}), file=sys.stderr, flush=True)


class _Log(Progress):
    def say(self, text: str) -> None:
        log("info", "message", text=text)

    def step(self, subject: str, text: str, *, last: bool = False) -> None:
        log("info", "step", node=subject, text=text)


@dataclass
class Cycle:
    actions: list[dict[str, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    stale: bool = True
    exit_status: int = 0

    def problem(self, event: str, error: BatchyardError, **facts: object) -> None:
        log("error", event, **facts, error=str(error))
        self.problems.append(str(error))
        self.exit_status = max(self.exit_status, error.exit_status)


class Watch:
    def __init__(self, inventory: Path | str, metrics_file: Path | None = None) -> None:
        self.metrics = Metrics()
        self._inventory = inventory
        self._metrics_file = metrics_file
        self._last: Snapshot | None = None
        self._head_seen: float | None = None
        self._probed = -float("inf")
        self._guard: Guard | None = None
        self._deeds = Cycle()  # the guard's, since the last cycle

    def close(self) -> None:
        """Stop guarding the lent hosts, once the guests that are on their way have left."""
        guard, self._guard = self._guard, None
        if guard:
            guard.close()

    def cycle(self, *, last: bool = False) -> Cycle:
        """With leased pools, their hosts are guarded from the first cycle until the `last`, or `close`."""
        began, cycle = time.monotonic(), Cycle()
        try:
            load_deploys.cache_clear()
            with LiveCluster(read_inventory(self._inventory), _Log()) as live:
                live.monitor.last = self._last
                try:
                    self._post_guard(live, last=last)
                    self._reconcile(live, cycle)
                    self._serve_leases(live, cycle)
                    self._rematch(live, cycle)
                finally:
                    self._last = live.monitor.last
        except BatchyardError as error:
            cycle.problem("cycle failed", error)
        except Exception as error:
            cycle.problem("cycle failed", BatchyardError(f"{type(error).__name__}: {error}"))
        self._hear_guard(cycle, last=last)
        self.metrics.ended(time.monotonic() - began, well=not cycle.problems, stale=cycle.stale)
        try:
            if self._metrics_file:
                self.metrics.write(self._metrics_file)
        except BatchyardError as error:
            cycle.problem("metrics failed", error)
        return cycle

    def _post_guard(self, live: LiveCluster, *, last: bool) -> None:
        cluster_id, guard = live.require_made().cluster_id, self._guard
        if guard and guard.is_idle and guard.is_for != (live.digest, cluster_id):
            self.close()
        if not self._guard and needs_guard(live):
            self._guard = Guard(live, lambda deed: self._tell_deed(deed, self._deeds))
        if self._guard and last:
            self._guard.settle()

    def _serve_leases(self, live: LiveCluster, cycle: Cycle) -> None:
        if self._guard and self._guard.is_for[0] == live.digest and live.blueprint.batch_system and not cycle.stale:
            for deed in Steward(live, self._guard).serve():
                self._tell_deed(deed, cycle)

    def _hear_guard(self, cycle: Cycle, *, last: bool) -> None:
        if guard := self._guard:
            self.metrics.guarded(guard.shelf.last.leases, guard.hosts_by_state(), guard.missed)
            if last:
                self.close()
            for text in guard.problems():
                cycle.problem("needs a person", BatchyardError(text))
        deeds, self._deeds = self._deeds, Cycle()
        cycle.actions[:0], cycle.problems[:0] = deeds.actions, deeds.problems
        cycle.exit_status = max(cycle.exit_status, deeds.exit_status)

    def _tell_deed(self, deed: Deed, cycle: Cycle) -> None:
        lease = deed.lease if deed.lease and deed.lease > 0 else None
        facts = {"lease": lease, "why": deed.why, "seconds": round(deed.seconds, 1)}
        self._acted(deed.action, deed.nodes, deed.outcome or Outcome(), cycle, **facts)

    def _acted(self, action: str, nodes: list[str], outcome: Outcome, cycle: Cycle, **facts: object) -> None:
        log(
            "info",
            action,
            nodes=nodes,
            **facts,
            proven=outcome.proven,
            lost_jobs=outcome.lost_jobs,
            notes=outcome.notes,
        )
        cycle.actions += [{"node": node, "action": action} for node in nodes]
        self.metrics.acted(action, len(nodes), len(outcome.failures.keys() & set(nodes)))
        for node, error in outcome.failures.items():
            cycle.problem(f"{action} failed", error, node=node)

    def _judge(self, live: LiveCluster) -> tuple[World, Verdict]:
        if (state := live.state(live.head)) != "running":
            if self._head_seen and live.head in live.record.members:
                live.journal.note("failed", live.head, machine=state, last_seen=self._head_seen)
            self._head_seen = None
            raise BatchyardError(f"{live.head} is {state}, and watch leaves the head to you; run: batchyard up")
        world = look(live)
        self._head_seen = self._head_seen if world.stale else world.now
        return world, decide(world, Memory() if world.stale else recall(live))

    def _reconcile(self, live: LiveCluster, cycle: Cycle) -> None:
        """The lock is taken only for work, and then all is looked at again: its last holder may have done that work."""
        world, verdict = self._judge(live)
        if not verdict.orders:
            self._tell(live, world, verdict, cycle)
            if not world.stale:
                live.send_events()
                live.refuse_if_behind()
            return
        cycle.stale = False
        seen = live.observation
        with live.changing("watch"):
            # Starting harms no job, and whoever had started workers for the same ones would have changed the site.
            is_recent = time.time() - world.now < _RECENT_SECONDS and live.observation == seen
            if not (is_recent and verdict.orders == Orders(start=verdict.orders.start)):
                world, verdict = self._judge(live)
            self._tell(live, world, verdict, cycle)
            for action, nodes, outcome in act(live, verdict.orders, verdict.memory):
                self._acted(action, nodes, outcome, cycle)
            with suppress(BatchyardError):
                if verdict.orders:
                    remember(live, verdict.memory)

    def _rematch(self, live: LiveCluster, cycle: Cycle) -> None:
        blueprint = live.blueprint
        is_due = time.monotonic() - self._probed >= blueprint.slots[live.head].settings["watch"].probe_every
        if cycle.stale or not (is_due and blueprint.needs_probes and blueprint.batch_system):
            return
        outcome, self._probed = rematch(live), time.monotonic()
        changes = outcome.to_json()["changes"]
        log("info", "match", nodes=list(outcome.changed), changes=changes, notes=outcome.notes)
        cycle.actions += [{"node": node, "action": "match"} for node in outcome.changed]
        if outcome.changed:
            self.metrics.acted("match", len(outcome.changed), 0)
        for node, error in outcome.failures.items():
            cycle.problem("needs a person", error, nodes=[node])

    def _tell(self, live: LiveCluster, world: World, verdict: Verdict, cycle: Cycle) -> None:
        """Before any action, so that a try counts even if watch is killed in it."""
        cycle.stale = bool(world.stale)
        self.metrics.saw(world, verdict)
        machines, jobs = Counter(node.machine for node in world.nodes), Counter(job.state for job in world.jobs)
        log("info", "cycle", cluster=live.name, machines=machines, jobs=jobs, stale=cycle.stale)
        if verdict.halted:
            cycle.problem(
                "stale" if world.stale else "halted", BatchyardError(f"nothing is destroyed: {verdict.halted}")
            )
        if world.stale:
            return
        troubles = verdict.memory.troubles
        remember(live, verdict.memory)
        for node in verdict.failed:
            live.journal.note("failed", node.name, machine=node.machine, last_seen=troubles[node.name].last_seen)
            log("warning", "failed", node=node.name, machine=node.machine, vitals=node.vitals)
        for name in verdict.recovered:
            live.journal.note("ready", name)
            log("info", "recovered", node=name)
        failing = [
            node
            for node in world.nodes
            if node.name in troubles and troubles[node.name].declared and not node.held_back
        ]
        if left := [
            node.name for node in failing if node.precious or not node.is_worker or troubles[node.name].given_up
        ]:
            cycle.problem(
                "needs a person",
                BatchyardError(f"watch will not replace {listed(left)}; see batchyard status, up and rebuild"),
                nodes=left,
            )

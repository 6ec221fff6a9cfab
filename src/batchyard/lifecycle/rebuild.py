"""Replaces nodes' machines. Their names, addresses and volumes stay."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from batchyard import folders
from batchyard.batch.protocol import OURS
from batchyard.converge.compare import Change
from batchyard.lifecycle import images, machines
from batchyard.lifecycle.carry import carry_out, check
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.drain import PATIENT_SECONDS, as_they_empty, stop_admission
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import MACHINE, Outcome
from batchyard.lifecycle.standby import standing_by
from batchyard.lifecycle.up import Confirm, refuse
from batchyard.lifecycle.vitals import ask, note_failures
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.providers.boot import plain_console

_CONSOLES_KEPT = 10  # of each node


def rebuild(
    live: LiveCluster,
    nodes: Collection[str],
    *,
    confirm: Confirm = refuse,
    now: bool = False,
    keep_disk: bool = False,
    timeout: float = PATIENT_SECONDS,
) -> Outcome:
    """A live worker is drained first, for at most `timeout` seconds. With `now`, its jobs are queued again instead."""
    nodes = require_members(live, nodes)
    with live.changing(f"rebuild {listed(nodes, 3)}"):
        for node in live.observation.unknown.keys() & set(nodes):
            host = live.record.placement.hosts.get(node, "HOST")
            raise BatchyardError(
                f"{live.unknown_error(node)}.\nIf that is off for sure: batchyard rebuild --fenced {host}"
            )
        if live.head not in nodes:
            live.link(live.head)
        live.reach_ahead(nodes)
        decision = check(live, require_members(live, nodes), replacing=nodes)
        jobs = " Their running jobs are interrupted." if now else ""
        verb = "resets" if all(live.sites.of(node).site.borrows for node in nodes) else "destroys"
        confirm(
            f"This {verb} {listed(nodes)} and makes {'it' if len(nodes) == 1 else 'them'} anew. Volumes stay.{jobs}"
        )
        images.have_ready(live, decision.create)
        replacement = Replacement(live, "rebuild it", "run rebuild again. With --now they are queued again.", keep_disk)
        replacement.replace(nodes, None if now else timeout)
        return replacement.outcome


def require_members(live: LiveCluster, nodes: Iterable[str]) -> list[str]:
    nodes, members = list(dict.fromkeys(nodes)), set(live.members)
    for node in nodes:
        if any(pool.name == node for pool in live.blueprint.cluster.pools):
            raise InputError(f"{node} is a pool. Name its nodes, which this lists: batchyard search {node}")
        live.require_known(node)
        if node not in members and node in live.blueprint.leased:
            raise InputError(f"{node} is no member now, and only a lease starts it; see: batchyard lease list")
        if node not in members and node in standing_by(live):
            raise InputError(f"{node} stands by, so it is no member now; start it with: batchyard scale")
        if node not in members:
            raise InputError(f"{node} is no member of {live.name} now; a pool grows with: batchyard scale")
    if not nodes:
        raise InputError("name at least one node")
    live.require_made()
    return nodes


class Replacement:
    """The steps of replacing machines, for a caller that holds the lock and has their images ready."""

    def __init__(
        self, live: LiveCluster, purpose: str, again: str, keep_disk: bool = False, upgrading: bool = False
    ) -> None:
        self._live = live
        self._purpose = purpose
        self._again = again
        self._keep_disk = keep_disk
        self._upgrading = upgrading
        self.outcome = Outcome()

    def replace(self, nodes: Collection[str], drain_seconds: float | None) -> None:
        """The head first, as all others need it. With no time to drain, running jobs are interrupted."""
        live, slots = self._live, self._live.blueprint.slots
        for group in ([node for node in nodes if node == live.head], [node for node in nodes if node != live.head]):
            if live.head in self.outcome.failures:
                return
            workers = [node for node in group if slots[node].is_worker]
            can_drain = ("working", "idle") if live.blueprint.joins else ("working",)
            if group == [live.head] and ask(live, workers).get(live.head) not in can_drain:
                workers = []  # its scheduler may be what is broken
            if workers and drain_seconds is None and group != [live.head]:
                stop_admission(live, workers, self._purpose)
            draining = [] if drain_seconds is None else workers
            if at_once := [node for node in group if node not in draining]:
                found = ask(live, at_once)
                note_failures(live, {node: "dead" if vitals == "mute" else vitals for node, vitals in found.items()})
                self._swap(at_once)
            for empty in as_they_empty(live, draining, self._purpose, drain_seconds or 0, self.outcome, self._again):
                self._swap(empty)

    def _swap(self, nodes: list[str]) -> None:
        live, label = self._live, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        # One that has made way for its host's owner meanwhile
        nodes = [node for node in nodes if node not in live.blueprint.leased or live.state(node) == "running"]
        if not self._upgrading:
            self._save_consoles(nodes, label)
        self._end_holds(nodes)
        for node in nodes:
            if live.state(node) != "absent":
                self.outcome.changes[node].append(Change(MACHINE, "destroy", f"to {self._purpose}"))
        # Before their jobs are queued again, so that none runs twice at once.
        with live.placing({node: host for node in nodes if (host := live.lent_host(node))}):
            kept = machines.remove(live, nodes, to_replace=True, keep_as=label if self._keep_disk else "")
            for node, place in kept.items():
                self.outcome.notes.append(
                    f"The old disk of {node} is {f'kept as {place}' if place else 'gone already'}."
                )
            self.outcome.add(carry_out(live, decide(live, nodes), upgrading=self._upgrading))

    def _save_consoles(self, nodes: Collection[str], label: str) -> None:
        folder = folders.private(self._live.own_file("consoles"))
        for node in nodes:
            if text := plain_console(self._live.sites.of(node).console(node)):
                (file := folder / f"{node}.{label}.log").write_text(text)
                self.outcome.notes.append(f"The old console log of {node} is in {file}")
                for old in sorted(folder.glob(f"{node}.*.log"))[:-_CONSOLES_KEPT]:
                    old.unlink()

    def _end_holds(self, nodes: Collection[str]) -> None:
        """An administrator's drain was about the old machine."""
        live = self._live
        live.forget_drains(nodes)
        if workers := [node for node in nodes if live.blueprint.slots[node].is_worker]:
            with suppress(BatchyardError):
                states = live.monitor.look(max_age=10).workers
                held = [node for node in workers if node in states and states[node].held_back]
                live.scheduler().drain(held, f"{OURS}to {self._purpose}")

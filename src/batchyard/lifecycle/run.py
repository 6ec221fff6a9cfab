"""One run over the nodes of a decision: each boots and converges, in step with its servers. Then the surplus goes."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from batchyard.converge import ledger as ledgers
from batchyard.converge import stages
from batchyard.converge.compare import Change, compare, harmless
from batchyard.converge.diffs import with_diffs
from batchyard.converge.ledger import Ledger
from batchyard.converge.probe import Seen, probe
from batchyard.images.bakery import Bakery
from batchyard.lifecycle import images, machines
from batchyard.lifecycle.decide import Decision, has_members
from batchyard.lifecycle.deploys import run_deploys
from batchyard.lifecycle.drain import drain, hold_jobs_of, refuse_to_strand_jobs, write_off
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.lifecycle.plan import ledger_gaps
from batchyard.lifecycle.vetting import vet
from batchyard.lifecycle.waiting import Board, Place, WaitedInVainError
from batchyard.model.checks import Vetting
from batchyard.model.errors import BatchyardError, listed
from batchyard.model.resources import PHASES, Phase
from batchyard.model.view import STATE
from batchyard.model.wanted import Need, Wanted
from batchyard.providers.boot import await_boot
from batchyard.ssh.keys import is_lasting
from batchyard.ssh.link import UnreachableError
from batchyard.tasks import Once, Task, each

_STRAGGLER_SECONDS = 5


def _is_unconfigured(wanted: Wanted, seen: Seen) -> bool:
    return not any(key in seen.manifest for key, resource in wanted.resources.items() if resource.phase == "configure")


class Run:
    def __init__(
        self,
        live: LiveCluster,
        decision: Decision,
        powering: dict[str, Task[None]],
        outcome: Outcome,
        diffs: bool,
        upgrading: bool,
    ) -> None:
        self._live = live
        self._decision = decision
        self._powering = powering
        self._diffs = diffs
        self._upgrading = upgrading
        self._bakery = Bakery(live.lab, live.progress)
        self.nodes = sorted([*decision.servers, *decision.nodes], key=lambda node: node != live.head)
        self._board = Board(self.nodes, live.progress)
        self._ledger_open = Need(live.head, "the ledger")
        self._once = Once()
        self._remade = [node for node in decision.create if node != live.head]
        self.ledger: Ledger | None = None
        self.outcome = outcome
        for node in self.nodes:
            self.outcome.changes[node] = []

    def waves(self, at_once: int) -> Iterator[list[str]]:
        """Bring all up, and give the decision's nodes once they have ended, well or not.

        When the others have waited a while for some that are slow, they come first, and those go on meanwhile.
        Lost jobs are queued again while the new machines boot, and even if they do not.
        """
        requeueing = Task(lambda: self._requeue_lost_jobs(self._remade))
        working, left = Task(lambda: each(self.nodes, self._bring_up, at_once)), self._decision.nodes
        try:
            while not working.wait(_STRAGGLER_SECONDS / 5):
                ended, quiet = self._board.ended, time.monotonic() - self._board.last_end
                if quiet < _STRAGGLER_SECONDS or not requeueing.wait(0) or any(self._is_awaited(n) for n in self.nodes):
                    continue
                wave = [node for node in left if node in ended]
                if any(self._live.blueprint.slots[node].is_worker and ended[node] for node in wave):
                    left = [node for node in left if node not in ended]
                    yield wave
            working.result()
        finally:
            working.cancel()
        requeueing.wait()
        yield left

    def _is_awaited(self, node: str) -> bool:
        """No worker is proven before its servers are whole."""
        return node not in self._board.ended and (
            node == self._live.head or not self._live.blueprint.slots[node].is_worker
        )

    def _requeue_lost_jobs(self, nodes: list[str]) -> None:
        """Before the new machines join. A server that finds jobs missing there might drop them."""

        def work() -> None:
            if nodes and self._await_ledger().proven:
                self._await_head(nodes[0])
                self._live.lock.check()
                hurry = not (self._upgrading or self._live.blueprint.needs_probes)
                write_off(self._live, nodes, "prove its new machine", self.outcome, hurry=hurry)

        self._once(nodes[0] if nodes else None, work)

    def install(self, node: str) -> None:
        self._boot(node)
        self._install(node, probe(self._live.link(node), self._live.wanted(node)))

    def _bring_up(self, node: str) -> None:
        well = False
        try:
            with self.outcome.catching(node):
                self._boot(node)
                self._converge(node, whole=node not in self._decision.servers)
                well = True
        finally:
            self._board.end(node, well=well)
        if node in self.outcome.failures:
            self._live.progress.step(node, "failed", last=True)
        elif self.outcome.changes[node]:
            self._live.progress.step(node, "configured", last=True)

    def _boot(self, node: str) -> None:
        live, profile = self._live, self._live.blueprint.slots[node]
        slept = node in self._decision.start and profile.pool.standby and not profile.site.has_containers
        ahead = (
            self._once("clock", partial(machines.heads_lead, live))
            if slept and live.head not in self._powering
            else None
        )
        if node in self._powering:
            self._powering[node].result()
        self.outcome.changes[node] += self._decision.machine_changes(node)
        tags = live.observation.machines[node].tags
        if node not in self._powering and is_lasting(tags.host_key):
            try:
                live.link(node).client(patience=3)
                return
            except UnreachableError:
                live.progress.step(node, "waiting for an SSH answer")
        own_system, is_new = bool(profile.vendor_image), node in self._decision.create
        live.note_tags(await_boot(live.link(node), live.sites.of(node), tags, own_system=own_system, is_new=is_new))
        if ahead is not None:
            machines.set_clock(live, node, ahead)

    def _announce(self, node: str, changes: Sequence[Change], seen: Seen) -> None:
        live, packages = self._live, [change.name for change in changes if change.kind in ("package", "build")]
        live.lock.check()
        live.progress.step(node, f"installing {listed(packages, 4)}" if packages else "configuring")
        if self._diffs and node not in self._decision.create:
            changes = with_diffs(changes, live.link(node), live.wanted(node), seen, self.ledger or Ledger())
        self.outcome.changes[node] += changes

    def _install(self, node: str, seen: Seen) -> Seen:
        live, target = self._live, self._live.target(node)
        supply = partial(
            self._bakery.build, system=target.system, node=None if images.builds_here(live, node) else target
        )
        return stages.install(target, live.wanted(node), seen, partial(self._announce, node), supply)

    def _converge(self, node: str, *, whole: bool) -> None:
        """All of the node, or only its lists of members."""
        live = self._live
        wanted, target = live.wanted(node), live.target(node)
        reading = Task(partial(ledgers.read, target.link)) if node == live.head else None
        seen = first = probe(target.link, wanted)
        if whole:
            seen = self._install(node, seen)
        if reading:  # the install phase may have mounted its volume
            seen = self._open_ledger(reading.result() if seen is first else ledgers.read(target.link), seen)
        ledger = self._await_ledger().read_by(live.identity(node))
        phases: Collection[Phase] = PHASES if whole else ["join"]
        changes = compare(wanted, seen, ledger, phases)
        still_busy = self._protect_jobs(node, changes)
        if still_busy:
            changes = harmless(changes, wanted)
        if node != live.head and live.blueprint.slots[node].is_worker and _is_unconfigured(wanted, seen):
            self._requeue_lost_jobs(self._remade if node in self._decision.create else [node])
        if changes:
            self._announce(node, changes, seen)
        place = Place(self._board, node)
        stages.configure(target, wanted, seen, ledger, changes, phases, place, complete=whole and not still_busy)
        if still_busy:
            raise still_busy
        if whole and (deploys := live.blueprint.slots[node].deploys):
            place.wait_for(frozenset[Need]().union(*wanted.needs.values()))
            self.outcome.changes[node] += run_deploys(target, live.blueprint.folder, deploys, execute=True)

    def _open_ledger(self, ledger: Ledger | None, seen: Seen) -> Seen:
        """Gives the head's state afterwards."""
        head = self._live.link(self._live.head)
        if ledger is None:
            raise BatchyardError(f"{head.name} has no state volume at {STATE}")
        gaps = ledger_gaps(self._live, ledger)
        if (system := self._live.blueprint.batch_system or "none") != ledger.batch_system:
            refuse_to_strand_jobs(self._live, ledger.batch_system)
            gaps = replace(gaps, batch_system=system)
        if any(self._live.wanted(head.name).checks_of(Vetting)):
            # A uid is for ever, so it is stored only once it has passed.
            if first := replace(gaps, uids={}):
                ledger, gaps = ledgers.append(head, first), Ledger(gaps.uids)
            proposed = ledger.plus(gaps).read_by(self._live.identity(head.name))
            seen = vet(self._live, seen, proposed, partial(self._announce, head.name))
        if gaps:
            ledger = ledgers.append(head, gaps)
        self.ledger = ledger
        self._board.reach(self._ledger_open)
        return seen

    def _await_ledger(self) -> Ledger:
        self._board.wait_for(self._ledger_open)
        assert self.ledger is not None
        return self.ledger

    def _await_head(self, node: str) -> None:
        """Not for its late recipes, which may be waiting for this node."""
        recipes = self._live.blueprint.slots[self._live.head].recipes
        last = [name for name, recipe in recipes.items() if not (recipe.late or recipe.batch_worker)][-1]
        Place(self._board, node).wait_for([Need(self._live.head, last)])

    def _protect_jobs(self, node: str, changes: Sequence[Change]) -> BatchyardError | None:
        """Drain the node if a change would disturb its jobs. Gives the error if that must wait."""
        live, is_worker = self._live, self._live.blueprint.slots[node].is_worker
        if node == live.head and not live.blueprint.joins:
            removed = [change.name for change in changes if (change.kind, change.action) == ("user", "remove")]
            self.outcome.notes += hold_jobs_of(live, removed)
        disturbing = [change for change in changes if change.disruptive]
        disturbing += [change for change in changes if change.action == "stop" and not is_worker]
        has_worked = is_worker or (self.ledger and node in self.ledger.proven)
        if not (disturbing and (has_worked or (node != live.head and disturbing[0].disruptive))):
            return None
        try:
            self._await_head(node)
            return drain(live, [node], f"{disturbing[0].action} {disturbing[0].name}").get(node)
        except BatchyardError as error:
            return error

    def remove_surplus(self) -> None:
        live, nodes = self._live, self._decision.remove
        if not nodes:
            return
        with self.outcome.catching(*nodes):
            # A server that could not take up its new list of members may still need the old ones.
            for server in list(self.outcome.failures):
                if server == live.head or (
                    server in live.topology.nodes
                    and has_members(live, server)
                    and any(live.observation.machines[node].tags.volumes for node in nodes)
                ):
                    raise WaitedInVainError(server)
            self.outcome.failures |= drain(live, nodes, "destroy it")
            if emptied := [node for node in nodes if node not in self.outcome.failures]:
                machines.remove(live, emptied)
                for node in emptied:
                    self.outcome.changes[node] += self._decision.machine_changes(node)
                if workers := write_off(live, emptied, "destroy it", self.outcome):
                    live.scheduler().leave(workers)
                live.amend(**dict(live.wanted_record()))
                each([node for node in self.nodes if has_members(live, node)], self._update_members)

    def _update_members(self, server: str) -> None:
        if server not in self.outcome.failures:
            with self.outcome.catching(server):
                self._converge(server, whole=False)
                self._live.progress.step(server, "configured", last=True)

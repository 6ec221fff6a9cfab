"""Ready means proven: workers have joined, a user's job ran on them, and servers know their nodes."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from batchyard.batch.protocol import Batch, Worker
from batchyard.converge import ledger as ledgers
from batchyard.converge.compare import Change
from batchyard.converge.ledger import Ledger, Proven
from batchyard.lifecycle.drain import stop_admission, write_off
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.matching import Matching
from batchyard.lifecycle.outcome import Outcome
from batchyard.lifecycle.trial import Trial, explain
from batchyard.model.checks import Roster
from batchyard.model.errors import BatchyardError
from batchyard.tasks import each, polls

JOIN_SECONDS = 60
ROSTER_SECONDS = 60


def _join_seconds(live: LiveCluster) -> int:
    """An emulated VM on a busy host may take a minute just to start its daemon."""
    return JOIN_SECONDS * (1 if live.blueprint.site.has_containers else 3)


def ready(live: LiveCluster, nodes: Collection[str], ledger: Ledger, outcome: Outcome) -> None:
    """Add a failure to the outcome for each converged node that does not work."""
    if live.head in outcome.failures:
        return
    sound = [node for node in nodes if node not in outcome.failures]
    matching = Matching(live, sound)
    outcome.notes += matching.notes
    outcome.failures |= {node: error for node, error in matching.failures.items() if node != live.head}

    def batch_system() -> None:
        if batch := live.batch():
            with outcome.catching(live.head):
                _prove_workers(live, batch, sound, ledger, matching, outcome)
            # A new machine that has failed, or could not be tried, would fail the users' jobs too.
            doubtful = nodes if live.head in outcome.failures else outcome.failures.keys() & set(nodes)
            with outcome.catching(live.head):
                if failed := unproven(live, doubtful, ledger):
                    stop_admission(live, failed, "keep jobs off a machine that failed")

    def servers() -> None:
        for server, roster in rosters(live):
            if server not in outcome.failures:
                with outcome.catching(server):
                    for node in unlisted(live, server, roster, sound, ROSTER_SECONDS):
                        text = f"{roster.name} on {server} has not heard from {node} in {ROSTER_SECONDS} s"
                        outcome.failures.setdefault(node, BatchyardError(text))

    each([batch_system, servers], lambda step: step())
    outcome.failures = matching.failures | outcome.failures


def rosters(live: LiveCluster) -> list[tuple[str, Roster]]:
    running = [node for node in live.topology.nodes if live.state(node) == "running"]
    return [(node, roster) for node in running for roster in live.wanted(node).checks_of(Roster)]


def unlisted(live: LiveCluster, server: str, roster: Roster, nodes: Collection[str], seconds: float) -> list[str]:
    missing = sorted(set(roster.nodes).intersection(nodes))
    for _ in polls(seconds, 0.5) if missing else ():
        words, names = live.link(server).run(roster.command).text.split(), live.names
        known = {*words, *map(names.node, words)}
        if not (missing := [node for node in missing if node not in known]):
            break
    return missing


def unproven(live: LiveCluster, nodes: Collection[str], ledger: Ledger) -> dict[str, Proven]:
    """The workers whose present machine has run no job, with what the ledger will say once it has."""
    machines, slots = live.observation.machines, live.blueprint.slots
    tags = {node: machines[node].tags for node in nodes if node in machines and slots[node].is_worker}
    found = {node: Proven(each.cpus, each.memory, each.host_key) for node, each in tags.items()}
    return {node: machine for node, machine in found.items() if ledger.proven.get(node) != machine}


def forget(live: LiveCluster, nodes: Collection[str]) -> None:
    """Have any later run prove and admit these workers, as it would new machines."""
    if machines := unproven(live, nodes, Ledger()):
        ledgers.append(
            live.link(live.head), Ledger(proven={node: replace(on, host_key="none") for node, on in machines.items()})
        )


def departed(live: LiveCluster, states: Mapping[str, Worker], ledger: Ledger) -> list[str]:
    """Nodes of ours that the scheduler lists, though they are no members and have no machine."""
    present = {*live.members, *live.observation.machines}
    return [node for node in states if node not in present and (node in ledger.proven or node in live.blueprint.slots)]


def _bring_in_line(
    live: LiveCluster, batch: Batch, nodes: Collection[str], ledger: Ledger, outcome: Outcome
) -> dict[str, Worker]:
    """Have the scheduler forget former workers, learn new sizes, and keep the administrators' drains."""
    states = batch.workers()
    gone = write_off(live, departed(live, states, ledger), "remove it", outcome)
    retired = [
        node for node in nodes if node in states and node in ledger.proven and not live.blueprint.slots[node].is_worker
    ]
    batch.leave([*gone, *retired])
    resized = [
        node
        for node, machine in unproven(live, nodes, ledger).items()
        if node in states
        and node in ledger.proven
        and ledger.proven[node].size != machine.size
        and not states[node].has_jobs
        and not states[node].held_back
    ]
    # As by a run that was killed here. A worker that has just been set up joins by itself.
    settled = [node for node in nodes if live.blueprint.slots[node].is_worker and not outcome.changes[node]]
    if again := resized + [node for node in settled if node in ledger.proven and node not in states]:
        batch.rejoin([live.link(node) for node in again])
    return batch.workers() if again else states


def keep_drains(live: LiveCluster, states: Mapping[str, Worker]) -> None:
    """HTCondor forgets a drain when its worker restarts."""
    for node, reason in live.record.drained.items():
        if node in states and not (states[node].held_back or states[node].silent):
            live.scheduler().drain([node], reason)


def keep_matched(live: LiveCluster, matching: Matching, states: Mapping[str, Worker], outcome: Outcome) -> None:
    """Set the workers' features, and drain those that fail a requirement. They are proven anew once they meet it."""
    batch, unmet = live.scheduler(), matching.to_drain(states)
    for node in unmet:
        batch.drain([node], matching.reason(node))
        live.journal.note("drained", node, reason=matching.reason(node))
        outcome.changes[node].append(Change("worker", "drain", matching.unmet[node]))
    forget(live, unmet)
    batch.admit([live.link(node) for node in unmet], admitted=False)
    outcome.add(Outcome(defaultdict(list, matching.label(states))))


def _witness(live: LiveCluster, batch: Batch, failed: Collection[str]) -> tuple[list[str], dict[str, Worker]]:
    """Any idle worker can show that the head works. They take a while to find a new one."""
    members = set(live.members).difference(failed)
    running = [node for node in live.running if node in members and live.blueprint.slots[node].is_worker]
    # One that still has the former system may be too old for this server.
    running = [node for node in running if live.topology.nodes[node].profile is live.blueprint.slots[node]]
    for _ in polls(_join_seconds(live), 0.5):
        states = batch.workers()
        heard = [node for node in running if node in states and not states[node].silent]
        if (idle := [node for node in heard if states[node].state == "idle"]) or len(heard) == len(running):
            return idle[:1], states
    if not heard:
        raise BatchyardError(f"no worker has found {live.head} in {_join_seconds(live)} s")
    return [], states


def _prove_workers(
    live: LiveCluster, batch: Batch, nodes: Collection[str], ledger: Ledger, matching: Matching, outcome: Outcome
) -> None:
    states, held = _bring_in_line(live, batch, nodes, ledger, outcome), live.record.drained
    own = [node for node in nodes if live.blueprint.slots[node].is_worker]
    workers = [node for node in own if node not in held and node not in matching.failures]
    new, pardoned = unproven(live, workers, ledger), set(matching.to_resume(states))
    restarted = [node for node in own if (node in held or node in matching.unmet) and outcome.changes[node]]
    for node in pardoned:
        outcome.changes[node].append(Change("worker", "resume", "it meets its requirements"))
    ours: set[str] = set()

    def awaiting(*, late: bool) -> list[str]:
        """A new machine that turns out to be drained has a fault, unless new ones start so."""
        found = [node for node in workers if node not in ours and node in states]
        found = [node for node in found if states[node].awaits_us or node in pardoned]
        return [node for node in found if not late or live.topology.starts_drained or node not in new]

    with Trial(live) as trial:
        for waited in polls(_join_seconds(live), 0.3):
            states = batch.workers() if waited else states
            if back := awaiting(late=bool(waited)):
                keep_matched(live, matching, states, outcome)
                # While they are still drained, so that no user's job gets to a new machine first.
                trial.submit([node for node in back if node in new and not states[node].has_jobs], first=True)
                batch.resume(back)
                ours.update(back)
                states = batch.workers()
            are_heard = all(node in states and states[node].state != "down" for node in (*workers, *restarted))
            if are_heard and not awaiting(late=True):
                break
        keep_drains(live, states)
        keep_matched(live, matching, states, outcome)
        outcome.notes += [f"{node} takes no jobs: it is drained ({held[node]})." for node in nodes if node in held]

        to_try, head_changed = [], live.head in nodes and outcome.changes[live.head]
        for node in workers:
            if node not in states or states[node].state == "down" or (states[node].state == "draining" and node in new):
                outcome.failures[node] = explain(live, node, states.get(node))
            elif states[node].state == "draining":
                outcome.notes.append(f"{node} takes no jobs: it is drained ({states[node].reason}).")
            elif node in new or outcome.changes[node] or node in ours or head_changed:
                to_try.append(node)
        if not workers and head_changed:
            to_try, states = _witness(live, batch, outcome.failures)
        for node in to_try:
            live.progress.step(node, "running a job")
        for node, result in trial.run(to_try, states).items():
            if isinstance(result, BatchyardError):
                outcome.failures[node] = result
            elif not result:
                outcome.proven.append(node)
            live.progress.step(
                node, "failed" if node in outcome.failures else f"ready, {result or 'ran a job'}", last=True
            )
        if fresh := {node: machine for node, machine in new.items() if node not in outcome.failures}:
            batch.admit([live.link(node) for node in fresh])
            ledgers.append(live.link(live.head), Ledger(proven=fresh))

"""What `up` would change. It only looks."""

from collections.abc import Collection

from batchyard.converge import ledger as ledgers
from batchyard.converge.compare import Change, compare
from batchyard.converge.diffs import with_diffs
from batchyard.converge.ledger import Ledger
from batchyard.converge.probe import Seen, probe
from batchyard.lifecycle import standby
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.deploys import run_deploys
from batchyard.lifecycle.live import AT_ONCE, LiveCluster
from batchyard.lifecycle.matching import Matching
from batchyard.lifecycle.outcome import MACHINE, Outcome
from batchyard.model.errors import BatchyardError, InputError
from batchyard.model.resources import BAKED, PHASES, File, Group, Phase, User
from batchyard.tasks import Task, each


def ledger_gaps(live: LiveCluster, ledger: Ledger) -> Ledger:
    """The uids and secrets that the members need and the ledger lacks."""
    resources = {id(found): found for node in live.topology.nodes for found in live.wanted(node).resources.values()}
    users = [resource for resource in resources.values() if isinstance(resource, User)]
    gids = {each.gid for each in resources.values() if isinstance(each, User | Group) and each.gid}
    secrets = {secret.name for file in resources.values() if isinstance(file, File) for secret in file.secrets}
    try:
        return ledger.lacks(users, secrets, gids)
    except InputError as error:
        raise InputError(f"{live.blueprint.cluster.source.at()}: {error}") from None


def expected_ledger(live: LiveCluster) -> Ledger | None:
    """The ledger as `up` would leave it, or None when the head cannot show it."""
    stored = ledgers.read(live.link(live.head)) if live.state(live.head) == "running" else None
    return None if stored is None else stored.plus(ledger_gaps(live, stored))


def _add_matching(live: LiveCluster, nodes: list[str], outcome: Outcome) -> None:
    matching = Matching(live, [node for node in nodes if node not in outcome.failures])
    wrong = {node: error for node, error in matching.failures.items() if isinstance(error, InputError)}
    outcome.failures |= wrong
    outcome.notes += [*matching.notes, *(str(error) for node, error in matching.failures.items() if node not in wrong)]
    try:
        for node, changes in matching.differences(batch.workers() if (batch := live.batch()) else {}).items():
            outcome.changes[node] += changes
    except BatchyardError as error:
        outcome.notes.append(f"Features were not compared: {error}")


def plan(live: LiveCluster, only: Collection[str] | None = None, *, diffs: bool = False) -> Outcome:
    live.look()
    live.reach_ahead(only)
    decision = decide(live, only)
    outcome = Outcome(notes=list(decision.notes))
    outcome.failures = {node: live.unknown_error(node) for node in decision.unknown}
    blank = ledger_gaps(live, Ledger())
    reading = Task(lambda: expected_ledger(live))

    def new_node(node: str) -> list[Change]:
        return compare(live.wanted(node), Seen(), blank)

    def standing_node(node: str) -> list[Change]:
        wanted, link, whole = live.wanted(node), live.link(node), node not in decision.servers
        seen = probe(link, wanted)
        try:
            ledger = reading.result()
        except BatchyardError as error:
            if node == live.head or isinstance(error, InputError):
                raise
            ledger = None
        phases: Collection[Phase] = PHASES if whole else ["join"]
        if ledger is None:
            outcome.notes.append(
                f"{node}: only its install phase was compared, as the rest needs the head's state volume."
            )
            phases = BAKED
        changes = compare(wanted, seen, (ledger or Ledger()).read_by(live.identity(node)), phases)
        if diffs:
            changes = with_diffs(changes, link, wanted, seen, ledger or Ledger())
        deploys = live.blueprint.slots[node].deploys if whole else ()
        return changes + run_deploys(live.target(node), live.blueprint.folder, deploys, execute=False)

    def look(node: str) -> None:
        with outcome.catching(node):
            if node in decision.create:
                outcome.changes[node] += new_node(node)
            elif live.state(node) == "running":
                outcome.changes[node] += standing_node(node)

    for node in (*decision.servers, *decision.nodes, *decision.remove):
        outcome.changes[node] = decision.machine_changes(node)
    for node in standby.lacking(live, decision.remove) if only is None else ():
        outcome.changes[node].append(Change(MACHINE, "create", "to stand by"))
    with live.as_if_gone(decision.remove):
        each([*decision.servers, *decision.nodes], look, AT_ONCE)
    if live.blueprint.needs_probes and live.state(live.head) == "running" and live.head not in outcome.failures:
        _add_matching(live, [node for node in decision.nodes if live.state(node) == "running"], outcome)
    for node in standby.unfinished(live) if only is None else ():
        outcome.changes[node].append(Change(MACHINE, "suspend", standby.REASON))
    if refusal := decision.refusal:
        outcome.failures[live.name] = refusal
    with outcome.catching(live.name):
        live.refuse_if_behind()
    return outcome

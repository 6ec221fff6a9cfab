"""Keeps the workers' features and requirements current. Probes cost a command on each, so not in every cycle."""

from batchyard.lifecycle import proof
from batchyard.lifecycle.carry import carry_out
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.matching import Matching
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.errors import InputError


def _running_workers(live: LiveCluster) -> list[str]:
    return [node for node in live.members if live.blueprint.slots[node].is_worker and live.state(node) == "running"]


def rematch(live: LiveCluster) -> Outcome:
    """Those that seem to differ are probed again under the lock. One that still fails a requirement is a failure."""
    live.look()
    first = Matching(live, _running_workers(live))
    failures = {
        node: error for node, error in first.failures.items() if node in first.unmet or isinstance(error, InputError)
    }
    outcome = Outcome(failures=failures, notes=first.notes)
    if differing := first.differences(live.monitor.look().fresh().workers):
        with live.changing("watch"):
            matching = Matching(live, [node for node in _running_workers(live) if node in differing], first)
            proof.keep_matched(live, matching, states := live.monitor.look().fresh().workers, outcome)
            if back := matching.to_resume(states):
                outcome.add(carry_out(live, decide(live, back)))
    return outcome

"""Makes a cluster what its inventory declares, and proves that it works."""

from collections.abc import Callable, Collection

from batchyard.lifecycle.carry import carry_out, check
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.elastic import keep_standby
from batchyard.lifecycle.live import AT_ONCE, LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.errors import InputError, listed
from batchyard.providers.protocol import NoRoomError

Confirm = Callable[[str], None]


def refuse(question: str) -> None:
    raise InputError(f"{question} That needs a confirmation.")


def up(
    live: LiveCluster,
    only: Collection[str] | None = None,
    *,
    confirm: Confirm = refuse,
    diffs: bool = False,
    at_once: int = AT_ONCE,
) -> Outcome:
    """A node's failure is in the outcome, and stops no other. `confirm` raises to save machines from destruction."""
    live.reach_ahead(only)
    check(live, only)
    with live.changing("up"):
        decision = decide(live, only)
        if decision.remove:
            are_stale = decision.outdated.keys() >= set(decision.remove)
            why = "out of date for standing by" if are_stale else f"which {live.name} is no longer to have"
            confirm(f"This destroys {listed(decision.remove)}, {why}.")
        outcome = carry_out(live, decision, diffs=diffs, at_once=at_once)
        if only is None and not outcome.failures:
            try:
                outcome.add(keep_standby(live))
            except NoRoomError as error:
                outcome.notes.append(f"There is no room for standby workers: {error}")
        return outcome

"""The nodes that a benchmark runs on, and the ways to them."""

from collections.abc import Collection

from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.survey.account import require_user
from batchyard.survey.crew import Way, over


def chosen(live: LiveCluster, nodes: Collection[str] | None) -> list[str]:
    live.require_made()
    if nodes is not None:
        return list(nodes)
    return [node for node in live.members if live.blueprint.slots[node].is_worker] or live.members


def ways_to(live: LiveCluster, nodes: Collection[str], outcome: Outcome, user: str = "") -> dict[str, Way]:
    ways = {}
    for node in nodes:
        with outcome.catching(node):
            ways[node] = over(live.link(node), user)
    for node in list(ways)[:1] if user else ():
        require_user(live.link(node), user)
    return ways

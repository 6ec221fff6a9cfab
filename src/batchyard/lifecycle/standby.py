"""Which machines stand by: they are no members, but are as a new one would be, and their pool keeps some such."""

from collections import Counter
from collections.abc import Collection

from batchyard.lifecycle import images
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.layout import pool_of

REASON = "standing by"


def standing_by(live: LiveCluster) -> list[str]:
    slots, machines = live.blueprint.slots, live.observation.machines
    spare = [node for node in live.surplus if node in slots and slots[node].pool.standby and node in machines]
    unfit, counts, kept = {*images.outdated(live, spare), *(live.record.drained if spare else ())}, Counter[str](), []
    for node in sorted(spare, key=lambda node: machines[node].state == "running"):
        pool = slots[node].pool
        if node not in unfit and machines[node].tags.disk == pool.disk and counts[pool.name] < pool.standby:
            counts[pool.name] += 1
            kept.append(node)
    return kept


def outdated(live: LiveCluster) -> dict[str, str]:
    """Those that stood by and no longer may, and why."""
    slots, spare = live.blueprint.slots, set(standing_by(live))
    nodes = [
        n
        for n in live.surplus
        if n not in spare and n in slots and slots[n].pool.standby and live.state(n) == "stopped"
    ]
    return {node: f"it stood by, but needs a new {what}" for node, what in images.outdated(live, nodes).items()}


def _gaps(live: LiveCluster) -> dict[str, int]:
    pools = [pool for pool in live.blueprint.cluster.pools if pool.standby]
    counts = Counter(map(pool_of, standing_by(live) if pools else ()))
    return {pool.name: pool.standby - counts[pool.name] for pool in pools}


def unfinished(live: LiveCluster) -> list[str]:
    """Members that were made to stand by, in a run that did not get so far."""
    if not (gaps := _gaps(live)) or not live.observation.record:
        return []
    members = set(live.members)
    begun, sizes = [node for node in live.record.stocking if node in members], Counter(map(pool_of, members))
    return [
        node
        for pool in live.blueprint.cluster.pools
        for node in [n for n in begun if pool_of(n) == pool.name][
            : min(gaps.get(pool.name, 0), sizes[pool.name] - pool.count[0])
        ]
    ]


def lacking(live: LiveCluster, going: Collection[str] = ()) -> list[str]:
    """The slots in which to make more: those that are free once these machines have gone."""
    if not (gaps := _gaps(live)):
        return []
    taken, begun = {*live.members, *live.surplus}.difference(going), Counter(map(pool_of, unfinished(live)))
    free = {pool.name: [node for node in pool.slots if node not in taken] for pool in live.blueprint.cluster.pools}
    return [node for pool, gap in gaps.items() for node in free[pool][: gap - begun[pool]]]

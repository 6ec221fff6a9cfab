"""Which machines stand by: they are no members, but are as a new one would be, and their pool keeps some such."""

from collections import Counter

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


def lacking(live: LiveCluster) -> list[str]:
    """The free slots in which to make more."""
    if not (pools := [pool for pool in live.blueprint.cluster.pools if pool.standby]):
        return []
    taken, counts = {*live.members, *live.surplus}, Counter(map(pool_of, standing_by(live)))
    free = {pool.name: [node for node in pool.slots if node not in taken] for pool in pools}
    return [node for pool in pools for node in free[pool.name][: pool.standby - counts[pool.name]]]

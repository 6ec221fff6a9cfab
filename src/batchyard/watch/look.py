"""Gathers a cycle's facts: one query each to the site and the scheduler, and a word with each node that looks wrong."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from batchyard.batch.monitor import Snapshot
from batchyard.converge import ledger as ledgers
from batchyard.lifecycle import proof, standby
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.vitals import ask, confirm_deaths
from batchyard.model.blueprint import Profile
from batchyard.model.errors import BatchyardError
from batchyard.model.layout import pool_of
from batchyard.model.view import STATE
from batchyard.watch.world import Memory, NodeFacts, PoolFacts, World

_MEMORY = f"{STATE}/batchyard/watch"


def _pool(profile: Profile, server: Any, sites: list[str]) -> PoolFacts:
    pool = profile.pool
    queues = server.queues_of(pool.name) if hasattr(server, "queues_of") else None
    grows = pool.is_elastic and profile.is_worker and not (profile.volumes or pool.leased)
    settings, rank = profile.settings["watch"], sites.index(profile.site.name)
    return PoolFacts(
        pool.name, *pool.count, pool.cpus, pool.memory, profile.features, settings, grows, rank, pool.gpus, queues
    )


def look(live: LiveCluster) -> World:
    slots, system, machines = live.blueprint.slots, live.blueprint.batch_system or "", live.observation.machines
    profiles = {profile.pool.name: profile for profile in slots.values()}
    now = live.monitor.look() if system else Snapshot()
    members, surplus = live.members, live.surplus
    leaving, spare = set(surplus), set(standby.standing_by(live))
    unproven, untidy = set[str](), False
    if not now.stale:
        if (ledger := ledgers.read(live.link(live.head))) is None:
            raise BatchyardError(f"{live.head} has no state volume at {STATE}")
        unproven = set(proof.unproven(live, members, ledger))
        untidy = live.observation.untidy or bool(
            proof.departed(live, now.workers, ledger) or live.record.addresses.keys() - {*members, *surplus}
        )

    def facts(node: str) -> NodeFacts:
        profile = slots.get(node) or profiles[pool_of(node)]
        tags = machines[node].tags if node in machines else None
        size = tags or profile.pool
        return NodeFacts(
            node,
            pool_of(node),
            live.state(node),
            now.workers.get(node),
            is_worker=profile.is_worker,
            precious=bool(profile.volumes or (tags and tags.volumes)),
            drained=node in live.record.drained,
            leaving=node in leaving,
            standby=node in spare and live.state(node) == "stopped",
            proven=node not in unproven,
            made=tags.made if tags else 0,
            cores=size.cpus,
            memory=size.memory,
        )

    going = [node for node in surplus if node not in live.blueprint.leased]
    nodes = [facts(node) for node in (*members, *going) if pool_of(node) in profiles]
    suspects = [node.name for node in nodes if node.looks_wrong and not (node.held_back or node.standby or now.stale)]
    vitals = confirm_deaths(live, ask(live, suspects), now.workers)
    return World(
        time.time(),
        {
            name: _pool(profile, slots[live.head].settings.get(system), list(live.blueprint.sites))
            for name, profile in profiles.items()
        },
        [replace(node, vitals=vitals.get(node.name)) for node in nodes],
        now.jobs,
        slots[live.head].settings["watch"].dead_share,
        now.stale,
        untidy,
        standby.lacking(live),
        frozenset(live.blueprint.features),
        live.digest,
    )


def recall(live: LiveCluster) -> Memory:
    """It is on the head, so that `--once` and a watch on another machine go on where the last one stopped."""
    text = live.link(live.head).script(f"[ ! -e {_MEMORY} ] || cat {_MEMORY}", "read what watch remembers")
    with suppress(ValidationError):
        return Memory.model_validate_json(text)
    return Memory()  # every delay starts afresh, which harms nothing


def remember(live: LiveCluster, memory: Memory) -> None:
    reply = live.link(live.head).run(
        f"cat >{_MEMORY}.$$ && mv {_MEMORY}.$$ {_MEMORY}", memory.model_dump_json().encode()
    )
    if reply.status:
        raise BatchyardError(
            f"{live.head} could not store what watch remembers: {reply.err.decode(errors='replace').strip()}"
        )

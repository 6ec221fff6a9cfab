"""Each node's machine and its place in the batch system, from one query to each."""

import time
from dataclasses import dataclass, replace

from batchyard.batch.protocol import Worker
from batchyard.lifecycle import facts, standby
from batchyard.lifecycle.live import LiveCluster
from batchyard.model import query
from batchyard.model.errors import BatchyardError
from batchyard.model.layout import pool_of
from batchyard.project.probes import probe_files
from batchyard.providers.protocol import MachineState, Observation, SiteUnreachableError


@dataclass(frozen=True)
class NodeStatus:
    name: str
    pool: str
    address: str | None
    host: str | None
    machine: MachineState
    batch: str | None
    reason: str = ""
    image: str | None = None
    image_age: float | None = None  # seconds since its packages were fetched
    site: str = ""


def status(live: LiveCluster) -> tuple[list[NodeStatus], list[str]]:
    """The nodes, and what of the site or the scheduler is out of service."""
    problems = []
    try:
        live.look()
    except SiteUnreachableError as error:
        problems.append(str(error))
        live.look(Observation())
    site_answers, workers = not problems, None
    problems += live.observation.problems
    records = [seen.record for seen in live.sites.seen.values() if seen.record]
    problems += [
        f"{host} is evacuated, and gets no new nodes until: batchyard evacuate --undo {host}"
        for record in records
        for host in record.placement.closed
    ]
    if live.state(live.head) == "running":
        try:
            workers = batch.workers() if (batch := live.batch()) else {}
        except BatchyardError as error:
            problems.append(f"{error}\nIf the head is not just starting, run: batchyard up")

    surplus, spare, now = set(live.surplus), set(standby.standing_by(live)), time.time()

    def row(node: str) -> NodeStatus:
        machine, profile = live.observation.machines.get(node), live.blueprint.slots.get(node)
        state = live.state(node) if site_answers else "unknown"
        worker = (workers or {}).get(node, Worker("down", reason="it has not joined"))
        batch, reason = None, "no longer a member" if node in surplus else ""
        if (profile and profile.is_worker) or node in (workers or {}):
            if state in ("absent", "stopped"):
                batch = "down"
            else:
                batch, reason = ("unknown", reason) if workers is None else (worker.state, reason or worker.reason)
        if node in spare:
            reason = standby.REASON + f", but drained: {worker.reason}" * worker.held_back
        if node in surplus and node in live.blueprint.leased:
            reason = "its lease is ending" if state == "running" else "it has made way; see: batchyard lease list"
        if node in live.observation.unknown:
            reason = live.observation.unknown[node]
        record = live.observation.record
        address = record.addresses.get(node) if record else None
        host = record.placement.hosts.get(node) if record and state == "unknown" else None
        found = NodeStatus(node, pool_of(node), address, host, state, batch, reason, site=live.sites.site_of(node))
        if not machine:
            return found
        age = round(now - machine.tags.baked) if machine.tags.baked else None
        return replace(found, host=machine.host, image=machine.tags.image, image_age=age)

    return [row(node) for node in (*live.members, *live.surplus)], problems


def search(live: LiveCluster, text: str) -> list[str]:
    """The members that match a query. The scheduler and the probes are asked only when it needs them."""
    asked, state = query.Query(text), dict.fromkeys(("machine", "batch"))
    probes = () if asked.words else asked.probes(probe_files(live.blueprint.folder), {**query.DECLARED, **state})
    rows = {row.name: row for row in status(live)[0]} if "batch" in text else {}
    readings = facts.known(live, probes) if probes else {}
    for name in probes:
        if not any(name in reading.results for reading in readings.values()):
            why = next((each.failures[name] for each in readings.values() if name in each.failures), "none answers")
            raise BatchyardError(f"the query needs the probe {name}, which has worked on no node: {why}")
    nodes = {
        name: facts.properties(live, name, readings.get(name))
        | {"machine": live.state(name), "batch": rows[name].batch if rows else None}
        for name in live.topology.nodes
    }
    return asked.select(nodes)

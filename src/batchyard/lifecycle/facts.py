"""What is known of the members' present machines, from their probes."""

import hashlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from batchyard.lifecycle.live import AT_ONCE, LiveCluster
from batchyard.model import query
from batchyard.model.errors import BatchyardError
from batchyard.model.layout import pool_of
from batchyard.model.view import STATE
from batchyard.probing.run import Answers, Bundle
from batchyard.probing.store import READINGS, Finding, Reading, Store
from batchyard.project.probes import read_probes
from batchyard.ssh.link import UnreachableError
from batchyard.tasks import each

F = TypeVar("F", bound=Finding)


def store(live: LiveCluster) -> Store:
    return Store(live.link(live.head), f"{STATE}/batchyard/survey", f"mountpoint {STATE} >&2")


def about(live: LiveCluster, node: str) -> dict[str, Any]:
    """The fields of a finding that name the node's present machine."""
    tags = live.observation.machines[node].tags
    tag = hashlib.sha256(f"{tags.host_key} {tags.made}".encode()).hexdigest()[:16]
    return {"node": node, "pool": pool_of(node), "site": live.sites.site_of(node), "tag": tag}


def reading_of(answers: Answers, **fields: Any) -> Reading:
    return Reading(identity=answers.identity, results=answers.results, failures=answers.failures, **fields)


def current(live: LiveCluster, findings: Iterable[F]) -> dict[str, F]:
    """By node, the last that is not about a former machine of that name."""
    machines = live.observation.machines
    return {one.node: one for one in findings if one.node in machines and one.tag == about(live, one.node)["tag"]}


def ask(
    live: LiveCluster, nodes: Collection[str], bundle: Bundle
) -> tuple[dict[str, Reading], dict[str, BatchyardError]]:
    """The readings, and why other nodes gave none."""

    def one(node: str) -> Reading | BatchyardError:
        try:
            return reading_of(bundle.run(live.link(node)), **about(live, node))
        except BatchyardError as error:
            return error

    found = dict(zip(nodes, each(nodes, one, 4 * AT_ONCE), strict=True))
    readings = {node: reading for node, reading in found.items() if isinstance(reading, Reading)}
    return readings, {node: error for node, error in found.items() if isinstance(error, BatchyardError)}


def known(live: LiveCluster, only: Collection[str] | None = None) -> dict[str, Reading]:
    """As last stored. A running member that has no answer of one of these probes is asked now."""
    programs, stored = read_probes(live.blueprint.folder, only), []
    if live.state(live.head) == "running":
        with suppress(UnreachableError):
            stored = store(live).read(READINGS)
    readings = current(live, sorted(stored, key=lambda reading: reading.via == "ssh"))
    lacking = [
        node
        for node in live.members
        if live.state(node) == "running"
        and not (node in readings and programs.keys() <= readings[node].by_probe.keys())
    ]
    return readings | ask(live, lacking, Bundle(programs))[0]


def properties(live: LiveCluster, node: str, reading: Reading | None) -> dict[str, Any]:
    return query.properties(live.topology.nodes[node]) | {query.PROBED: reading.results if reading else {}}

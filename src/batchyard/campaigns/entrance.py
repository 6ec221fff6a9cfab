"""Where a run's commands are given: a submit node, as one user. And which nodes a query picks from there."""

import getpass
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from batchyard.batch.replies import node_of
from batchyard.lifecycle import facts
from batchyard.lifecycle.live import LiveCluster
from batchyard.model import query as queries
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.model.query import PROBED, Query
from batchyard.progress import Progress
from batchyard.project.probes import probe_files
from batchyard.shell import ThisMachine
from batchyard.ssh.link import Link, Pipes
from batchyard.survey.account import Account, logged_in, require_user
from batchyard.survey.crew import Way, over, through
from batchyard.survey.login import properties_at, system_at


@dataclass(frozen=True)
class Entrance:
    name: str
    progress: Progress
    way: Way
    system: Callable[[], str]
    nodes: Callable[[Query], list[str]]  # by their host names


def as_member(live: LiveCluster, user: str = "") -> Entrance:
    """For an administrator, as any user of the cluster. A login node has the file systems that users see."""
    live.require_made()
    live.scheduler()
    slots = live.blueprint.slots
    node = next((n for n in live.members if "login" in slots[n].recipes and live.state(n) == "running"), live.head)
    if not user and (user := getpass.getuser()) not in (known := slots[node].settings["users"].root):
        raise InputError(f"say whose jobs these are, with --user: {listed(known) or 'the inventory has no users'}")
    require_user(live.link(node), user)

    def way(command: str) -> AbstractContextManager[Pipes]:
        try:
            live.link(node).client()
        except BatchyardError:  # it may have been rebuilt
            live.look()
        return over(live.link(node), user)(command)

    system = live.blueprint.batch_system or ""
    return Entrance(node, live.progress, way, lambda: system, lambda query: _workers(live, query))


def _workers(live: LiveCluster, query: Query) -> list[str]:
    """A worker that has no machine yet is known only by what the inventory says."""
    if query.text in live.blueprint.features:
        query = live.blueprint.features[query.text]
    needed = query.probes(probe_files(live.blueprint.folder))
    readings, head = facts.known(live, needed) if needed else {}, live.topology.head
    found = {
        node: facts.properties(live, node, readings.get(node))
        if node in live.topology.nodes
        else queries.properties(replace(head, name=node, profile=profile)) | {PROBED: {}}
        for node, profile in live.blueprint.slots.items()
        if profile.is_worker
    }
    return [live.names.host(node) for node in query.select(found)]


def _at(account: Account, way: Way, progress: Progress, system: str) -> Entrance:
    def nodes(query: Query) -> list[str]:
        needed = query.probes(probe_files(Path.cwd()), {"name": None, "pool": None})
        found = properties_at(account, progress, Path.cwd(), system, probed=bool(needed))
        return list(map(node_of, query.select(found)))

    return Entrance(account.name, progress, way, lambda: system_at(account, system), nodes)


@contextmanager
def by_login(login: str, progress: Progress | None = None, system: str = "") -> Iterator[Entrance]:
    """At `[USER@]HOST[:PORT]`, by the user's own SSH settings."""
    with logged_in(login, progress := progress or Progress()) as account:
        assert isinstance(account.link, Link)
        yield _at(account, over(account.link), progress, system)


def here(progress: Progress | None = None, system: str = "") -> Entrance:
    """On a submit node itself."""
    return _at(Account(ThisMachine()), through(["sh", "-c"]), progress or Progress(), system)

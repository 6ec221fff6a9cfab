"""Checks, through testinfra, that a cluster is as declared and works. It changes nothing but runs a job."""

from collections.abc import Callable
from typing import Any

from testinfra.backend.base import BaseBackend, CommandResult
from testinfra.host import Host

from batchyard.lifecycle import proof
from batchyard.lifecycle.decide import crowded
from batchyard.lifecycle.live import AT_ONCE, LiveCluster
from batchyard.lifecycle.outcome import Verdict
from batchyard.lifecycle.plan import plan
from batchyard.lifecycle.report import counted
from batchyard.lifecycle.trial import Trial, explain
from batchyard.model.checks import Listening, Succeeds
from batchyard.model.errors import BatchyardError, last_lines, listed
from batchyard.model.resources import Service
from batchyard.ssh.link import Link
from batchyard.tasks import each

_ROSTER_SECONDS = 25  # a restarted collector may need 20 to list an agent again


class _Backend(BaseBackend):
    NAME = "batchyard"

    def __init__(self, link: Link) -> None:
        super().__init__(link.name)
        self._link = link
        self._encoding = "utf-8"

    def run(self, command: str, *args: str, **kwargs: Any) -> CommandResult:
        full = self.get_command(command, *args)
        reply = self._link.run(full)
        return self.result(reply.status, full.encode(), reply.out, reply.err)


def host_of(live: LiveCluster, node: str) -> Any:
    """A node as testinfra's `host`, for checks of one's own."""
    host = Host(backend := _Backend(live.link(node)))
    backend.set_host(host)
    return host


def verify(live: LiveCluster) -> list[Verdict]:
    drift = plan(live)
    reachable = [node for node in live.members if live.state(node) == "running" and node not in drift.failures]
    verdicts = [Verdict("nodes are apart", False, text) for text in crowded(live)]
    verdicts += [Verdict("what the site supplies is at hand", False, text) for text in live.supplies.lacking]
    for node, changes in drift.changes.items():
        differences = listed((f"{change.action} {change.resource}" for change in changes), 5)
        problem = str(drift.failures.get(node, "")) or (f"up would {differences}" if changes else "")
        if live.state(node) != "running":
            problem = f"its machine is {live.state(node)}"
        verdicts.append(Verdict(f"{node}: is as declared", not problem, problem))
    for found in each(reachable, lambda node: _node(live, node), AT_ONCE):
        verdicts += found
    for server, roster in proof.rosters(live):
        if server in reachable:
            seconds = _ROSTER_SECONDS if all(verdict.ok for verdict in verdicts) else 0
            missing = proof.unlisted(live, server, roster, roster.nodes, seconds)
            detail = f"it has not heard from {listed(missing)}" if missing else counted(len(roster.nodes), "node")
            verdicts.append(Verdict(f"{roster.name} lists each node", not missing, detail))
    down = {node for node, changes in drift.changes.items() if any(change.action == "start" for change in changes)}
    return verdicts + _jobs(live, [node for node in reachable if node not in down])


def _node(live: LiveCluster, node: str) -> list[Verdict]:
    host, wanted = host_of(live, node), live.wanted(node)

    def verdict(name: str, fault: Callable[[], str]) -> Verdict:
        try:
            detail = fault()
        except (BatchyardError, AssertionError) as error:  # testinfra asserts on a command that fails
            detail = str(error)
        return Verdict(f"{node}: {name}", not detail, detail)

    def runs(service: Service) -> Verdict:
        return verdict(f"{service.name} runs", lambda: "" if host.service(service.name).is_running else "it does not")

    def listens(check: Listening) -> Verdict:
        def fault() -> str:
            sockets = host.socket.get_listening_sockets()
            return "" if any(s.startswith("tcp:") and s.endswith(f":{check.port}") for s in sockets) else "nothing does"

        return verdict(f"listens on port {check.port}", fault)

    def succeeds(check: Succeeds) -> Verdict:
        def fault() -> str:
            result = host.run("sh -c %s", check.command)
            return "" if result.succeeded else last_lines(result.stderr, 3).strip() or f"exit status {result.rc}"

        return verdict(check.name, fault)

    return [
        *map(runs, wanted.of(Service)),
        *map(listens, wanted.checks_of(Listening)),
        *map(succeeds, wanted.checks_of(Succeeds)),
    ]


def _jobs(live: LiveCluster, sound: list[str]) -> list[Verdict]:
    workers = [node for node, member in live.topology.nodes.items() if member.profile.is_worker]
    results: dict[str, BatchyardError | str] = {}
    trial = Trial(live)
    try:
        if batch := live.batch():
            states = batch.workers()
            for node in workers:
                if node not in sound:  # a job would wait for minutes, and get the worker marked as down
                    results[node] = BatchyardError("not tried, as the node or one of its services is down")
                elif node not in states or not states[node].takes_jobs:
                    results[node] = explain(live, node, states.get(node))
            with trial:
                results |= trial.run([node for node in workers if node not in results], states)
    except BatchyardError as error:
        return [Verdict("the batch system answers", False, str(error))]
    return [
        Verdict(f"{node}: runs a user's job", isinstance(results[node], str), str(results[node]) or f"as {trial.user}")
        for node in workers
    ]

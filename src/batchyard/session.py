"""One cluster during one pyinfra command: the engine plans or runs once, and each host takes its share."""

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import click
import pyinfra
from pyinfra.api import Host, State

from batchyard.lifecycle import report
from batchyard.lifecycle.live import AT_ONCE, LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.lifecycle.plan import plan
from batchyard.lifecycle.up import up
from batchyard.model.cluster import Cluster
from batchyard.model.errors import InputError, exiting_under_pyinfra
from batchyard.progress import Progress
from batchyard.tasks import Semaphore, exit_on_interrupt

R = TypeVar("R")

_sessions: WeakKeyDictionary[State, dict[int, "Session"]] = WeakKeyDictionary()


class _Log(Progress):
    def say(self, text: str) -> None:
        # Not through pyinfra's logger, which takes any line with an arrow for a heading.
        click.echo(f"    {text}", err=True)


def session_for(state: State, host: Host) -> "Session":
    cluster, sessions = host.host_data.get("batchyard"), _sessions.setdefault(state, {})
    with exiting_under_pyinfra():
        if not isinstance(cluster, Cluster):
            raise InputError("@batchyard hosts come from an inventory file, through cluster.groups(...)")
        if id(cluster) not in sessions:
            sessions[id(cluster)] = Session(state, cluster)
    return sessions[id(cluster)]


class Session:
    def __init__(self, state: State, cluster: Cluster) -> None:
        self._state = state
        self._turn = Semaphore()
        self._results: dict[object, Any] = {}
        self._outcome: Outcome | None = None
        self.live = LiveCluster(cluster, _Log())
        self._hosts = [host for host in state.inventory if host.host_data.get("batchyard") is cluster]
        self._limited = state.limit_hosts is not None
        context = click.get_current_context(silent=True)
        self._options: dict[str, Any] = context.params if context else {}
        if self._limited and not state.limit_hosts:
            raise InputError("--limit and --exclude leave no host to work on")
        if any(pool.is_elastic for pool in cluster.pools):
            members = set(self.live.members)
            empty = {host for host in self._hosts if host.name not in members}
            state.limit_hosts = [host for host in state.limit_hosts or state.inventory if host not in empty]
        if context and pyinfra.is_cli:
            context.call_on_close(self._finish)
            exit_on_interrupt()
            # pyinfra inspects the stack for each host, and `inspect` would search all modules for the deploy file.
            inspect.modulesbyfile.update(dict.fromkeys(self._options.get("operations", ()), ""))

    def connect(self, node: str) -> None:
        """A deploy may be about to make the machine, and reports by itself one that does not answer."""
        self._first_does(self.live.look)
        if self._options.get("operations", [""])[0] in ("exec", "fact"):
            self.live.link(node).client()
        else:
            self._first_does(self._reach_ahead)

    def _reach_ahead(self) -> None:
        self.live.reach_ahead(self._only)

    @cached_property
    def _only(self) -> list[str] | None:
        chosen = set(self._state.limit_hosts or ())
        return [host.name for host in self._hosts if host in chosen] if self._limited else None

    @cached_property
    def _listed(self) -> set[str]:
        return {host.name for host in self._hosts if host in self._state.activated_hosts}

    def share(self, host: Host) -> tuple[bool, bool]:
        """Whether the host changes, and whether it failed. One host also answers for the nodes that pyinfra lacks."""
        outcome = self._first_does(self._up if self._state.is_executing else self._plan)
        nodes = {host.name}
        if host.name == (self.live.head if self.live.head in self._listed else min(self._listed)):
            nodes |= {*outcome.changes, *outcome.failures} - self._listed
        return any(outcome.changes.get(node) for node in nodes), not nodes.isdisjoint(outcome.failures)

    def _first_does(self, work: Callable[[], R]) -> R:
        """The first host does the work, and all get its result. If it ends pyinfra, the others never get a turn."""
        self._turn.acquire()
        if work not in self._results:
            with exiting_under_pyinfra():
                self._results[work] = work()
        self._turn.release()
        result: R = self._results[work]
        return result

    def _say(self, lines: Iterable[str]) -> None:
        for text in lines:
            self.live.progress.say(text.replace("\n", "\n    "))

    def _plan(self) -> Outcome:
        outcome = plan(self.live, self._only, diffs=self._state.config.DIFF)
        self._say([*report.change_lines(outcome), *report.problem_lines(outcome)])
        if outcome.exit_status == InputError.exit_status or (outcome.failures and self._options.get("dry")):
            raise SystemExit(outcome.exit_status)
        return outcome

    def _up(self) -> Outcome:
        planned = self._plan in self._results
        agreed = self.live.surplus

        def confirm(question: str) -> None:
            if planned and not set(self.live.surplus) <= set(agreed):
                raise InputError(f"{question} That was not in the plan; run the command again.")

        at_once = 1 if self._options.get("serial") else self._options.get("parallel") or AT_ONCE
        diffs = self._state.config.DIFF and not planned
        self._outcome = up(self.live, self._only, confirm=confirm, diffs=diffs, at_once=at_once)
        if not planned:
            self._say(report.change_lines(self._outcome))
        return self._outcome

    def _finish(self) -> None:
        self.live.close()
        if self._outcome:
            click.echo("\n" + "\n".join(report.summary_lines(self.live, self._outcome)), err=True)
            if self._outcome.failures:
                raise SystemExit(self._outcome.exit_status)

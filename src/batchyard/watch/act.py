"""Carries out a cycle's orders, under the lock. Each step that destroys drains and looks again first."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

from batchyard.lifecycle import images, machines, proof
from batchyard.lifecycle.carry import carry_out, check
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.drain import drain, stop_admission, write_off
from batchyard.lifecycle.elastic import checked_intent, intend, keep_standby, retire
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.lifecycle.rebuild import Replacement
from batchyard.model.errors import BatchyardError
from batchyard.model.layout import pool_of
from batchyard.providers.protocol import NoRoomError
from batchyard.watch.decide import FAILING, IDLE, OLD, Orders
from batchyard.watch.decide import decide as decide_cycle
from batchyard.watch.look import look
from batchyard.watch.world import Memory, Setback


def act(live: LiveCluster, orders: Orders, memory: Memory) -> Iterator[tuple[str, list[str], Outcome]]:
    """Gives each action with its nodes and its outcome. One that fails stops no other."""
    steps: dict[str, Callable[[LiveCluster, list[str]], Outcome]] = {
        "hold": _hold,
        "resume": _converge,
        "drain": _drain,
        "give_up": _give_up,
        "fence": lambda live, nodes: _replace(live, nodes, FAILING, None),
        "rebuild": lambda live, nodes: _replace(live, nodes, FAILING, 0),
        "mend": _converge,
        "restore": _converge,
        "remove": lambda live, nodes: retire(live, nodes, IDLE),
        "start": _start,
        "stock": lambda live, _: keep_standby(live),
        "renew": lambda live, nodes: _replace(live, nodes, OLD, 0),
    }
    for action, step in steps.items():
        batches = _with_room(live, orders.start, memory) if action == "start" else [getattr(orders, action)]
        for nodes in filter(None, batches):
            outcome = Outcome()
            with outcome.catching(*nodes):
                outcome.add(step(live, nodes))
            if action in ("start", "stock", "renew"):
                _note_setbacks(live, nodes, outcome, memory)
            yield action, nodes, outcome
    if orders.tidy:
        yield "tidy", [], _converge(live, [])


def _note_setbacks(live: LiveCluster, nodes: list[str], outcome: Outcome, memory: Memory) -> None:
    failed = {pool_of(node) for node in nodes if node in outcome.failures}
    for pool, node in {pool_of(node): node for node in nodes}.items():
        failures = memory.setbacks.pop(pool, Setback()).failures + 1
        if pool in failed:
            settings = live.blueprint.slots[node].settings["watch"]
            memory.setbacks[pool] = Setback(failures=failures, next_try=settings.next_try(time.time(), failures))


def _converge(live: LiveCluster, nodes: list[str]) -> Outcome:
    return carry_out(live, decide(live, nodes))


def _hold(live: LiveCluster, nodes: list[str]) -> Outcome:
    proof.keep_drains(live, live.scheduler().workers())
    return Outcome()


def _drain(live: LiveCluster, nodes: list[str]) -> Outcome:
    leaving = set(live.surplus)
    stop_admission(live, [node for node in nodes if node in leaving], "destroy it")
    stop_admission(live, [node for node in nodes if node not in leaving], FAILING)
    return Outcome()


def _give_up(live: LiveCluster, nodes: list[str]) -> Outcome:
    """Its machine stays to be looked at, unless the scheduler has jobs there, which must run elsewhere."""
    outcome, busy = Outcome(), drain(live, nodes, FAILING, 0)
    workers = live.monitor.look(max_age=5).fresh().workers
    stuck = [node for node in nodes if node not in busy and node in workers and workers[node].has_jobs]
    machines.remove(live, stuck, to_replace=True)
    write_off(live, stuck, FAILING, outcome)
    for node in nodes:
        live.journal.note("given up", node)
    return outcome


def _replace(live: LiveCluster, nodes: list[str], purpose: str, drain_seconds: float | None) -> Outcome:
    """One that turns out to run jobs stays draining, for a later cycle."""
    images.have_ready(live, check(live, nodes, replacing=nodes).create)
    replacement = Replacement(live, purpose, "watch tries again.")
    replacement.replace(nodes, drain_seconds)
    outcome = replacement.outcome
    for node in [node for node in outcome.failures if node in nodes and not outcome.changes[node]]:
        outcome.notes.append(str(outcome.failures.pop(node)))
    return outcome


def _start(live: LiveCluster, nodes: list[str]) -> Outcome:
    if not set(nodes).issubset(live.members):
        intend(live, nodes, [])
    return _converge(live, nodes)


def _admitted(live: LiveCluster, nodes: list[str]) -> list[str]:
    """As many of them as their site has room for. If that is all, they are members now."""

    def is_too_many(count: int) -> bool:
        try:
            checked_intent(live, nodes[:count], [])
        except BatchyardError as error:
            return isinstance(error, NoRoomError)
        return False

    try:
        intend(live, nodes, [])
    except NoRoomError as error:
        live.progress.say(f'The site "{live.sites.site_of(nodes[0])}" is full: {error}')
        return nodes[: bisect_left(range(1, len(nodes)), True, key=is_too_many)]
    except BatchyardError:
        pass  # `_start` meets it again, and reports it
    return nodes


def _with_room(live: LiveCluster, nodes: list[str], memory: Memory) -> Iterator[list[str]]:
    """The caller starts each batch. What a pool could not start spills to the next that will do."""
    passed: set[str] = set()
    while nodes:
        for group in live.sites.by_site(nodes).values():
            yield _admitted(live, group)
        if not (short := {pool_of(node) for node in nodes if live.state(node) != "running"}):
            return
        passed |= short
        world = look(live)
        pools = {name: replace(pool, grows=pool.grows and name not in passed) for name, pool in world.pools.items()}
        nodes = decide_cycle(replace(world, pools=pools), memory.model_copy(deep=True)).orders.start

"""Moves nodes between hypervisors: live while those work, and by making them anew when one is off."""

from collections.abc import Collection
from typing import Any

from batchyard.converge.compare import Change
from batchyard.lifecycle.carry import bare_head, carry_out
from batchyard.lifecycle.decide import decide
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import MACHINE, Outcome
from batchyard.lifecycle.standby import standing_by
from batchyard.lifecycle.up import Confirm, refuse
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.model.layout import in_natural_order
from batchyard.providers.protocol import Migrating, Provider


def _migrating(provider: Provider[Any]) -> Migrating[Any]:
    if not isinstance(provider, Migrating):
        raise InputError(f'"{provider.site.name}" is a site of {provider.site.provider}, which has no hypervisors')
    return provider


def _owner_of(live: LiveCluster, host: str) -> Provider[Any]:
    """The site that has this host. With none, the head's, which then says what it has."""
    return next((provider for provider in live.sites.answering if provider.has_host(host)), live.sites.home)


def _move(live: LiveCluster, provider: Migrating[Any], nodes: Collection[str], goal: str | None) -> Outcome:
    """One at a time, since they share the wire. None moves unless there is room for all."""
    if stopped := [node for node in nodes if live.state(node) != "running"]:
        advice = "first run: batchyard up" if live.blueprint.leased.isdisjoint(stopped) else "see: batchyard lease list"
        raise BatchyardError(f"only running machines move, and not {listed(stopped)}; {advice}")
    outcome = Outcome()
    for node, host in provider.plan_moves(nodes, goal, live.blueprint.leased).items():
        source = live.observation.machines[node].host
        with outcome.catching(node):
            live.lock.renew()
            live.progress.step(node, f"moving from {source} to {host}")
            provider.migrate(node, host)
            live.journal.note("migrated", node, source=source, host=host)
            outcome.changes[node].append(Change(MACHINE, "migrate", f"{source} -> {host}"))
        live.progress.step(node, "failed" if node in outcome.failures else f"runs on {host}", last=True)
    live.look()
    return outcome


def migrate(live: LiveCluster, node: str, host: str) -> Outcome:
    """Its jobs run on."""
    live.require_known(node)
    live.require_made()
    provider = _migrating(live.sites.of(node))
    with live.changing(f"migrate {node}"):
        if node in live.observation.unknown:
            raise live.unknown_error(node)
        live.sites.open()
        return _move(live, provider, [] if node in provider.nodes_on(host) else [node], host)


def evacuate(live: LiveCluster, host: str) -> Outcome:
    """Move the cluster's nodes off the host, which then gets no new ones until `readmit`."""
    live.require_made()
    with live.changing(f"evacuate {host}"):
        provider = _migrating(_owner_of(live, host))
        spare = set(standing_by(live)).intersection(provider.nodes_on(host)).difference(live.running)
        provider.plan_moves(
            nodes := in_natural_order(set(provider.nodes_on(host)) - spare), None, live.blueprint.leased
        )
        live.sites.open()
        provider.set_closed(host, closed=True)
        outcome = _move(live, provider, nodes, None)
        if spare:  # a saved machine cannot move, and holds nothing
            outcome.add(carry_out(live, decide(live, [], remove=spare)))
    outcome.notes.append(f"{host} gets no new nodes until: batchyard evacuate --undo {host}")
    return outcome


def readmit(live: LiveCluster, host: str) -> Outcome:
    """Let the host take new nodes again. None moves back."""
    live.require_made()
    with live.changing(f"readmit {host}"):
        live.sites.open()
        _migrating(_owner_of(live, host)).set_closed(host, closed=False)
    return Outcome(notes=[f"{host} takes new nodes."])


def rebuild_fenced(live: LiveCluster, hosts: Collection[str], *, confirm: Confirm = refuse) -> Outcome:
    """The caller knows that the hosts are off. Their nodes are made anew elsewhere, and their jobs queued again."""
    live.require_made()
    with live.changing(f"fence {listed(hosts, 3)}"):
        provider = _owner_of(live, next(iter(hosts)))
        nodes = provider.plan_fencing(hosts)
        rows = [f"If {listed(hosts)} is not really off, jobs will run twice."]
        rows += [f"This makes {listed(in_natural_order(nodes))} anew elsewhere."] if nodes else []
        if emptied := [node for node, loses in nodes.items() if loses]:
            rows.append(f"The volumes of {listed(emptied)} are given up: the new ones are empty.")
        confirm(" ".join(rows))
        live.lock.renew()
        provider.fence(hosts)
        for node in nodes:
            live.journal.note("failed", node, machine="fenced")
            live.journal.note("destroyed", node, to_replace=True)
        live.look()
        if live.head in emptied:
            bare_head(live)
            return Outcome(notes=[f"{live.head} is empty. Bring its data back with: batchyard restore REPOSITORY"])
        absent = [node for node in live.members if live.state(node) == "absent"]
        outcome = carry_out(live, decide(live, absent))
        outcome.failures |= {
            node: live.unknown_error(node)
            for node in live.observation.unknown
            if node in live.blueprint.slots and live.blueprint.slots[node].volumes
        }
        return outcome

"""Probes the workers of a site where we have no more than a login."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from batchyard.batch.clients import CLIENTS
from batchyard.batch.protocol import Queue, Worker
from batchyard.lifecycle import facts
from batchyard.model.errors import BatchyardError, InputError, listed, unknown
from batchyard.model.query import PROBED, Query
from batchyard.probing.run import PROBE_SECONDS, Bundle
from batchyard.probing.store import READINGS, Reading
from batchyard.progress import Progress
from batchyard.project.probes import read_probes
from batchyard.shell import Shell
from batchyard.survey.account import Account
from batchyard.survey.jobs import ProbeJobs
from batchyard.survey.probe import WAIT_SECONDS, Survey


def system_at(account: Shell, named: str) -> str:
    """The batch system whose commands a login has."""
    if named and named not in CLIENTS:
        raise InputError(unknown("batch system", named, CLIENTS))
    commands = {name: client.command for name, client in CLIENTS.items() if named in ("", name)}
    ask = "; ".join(f"! command -v {command} >/dev/null || echo {name}" for name, command in commands.items())
    if not (found := account.script(ask, "name its commands").split()):
        raise InputError(f"a login at {account.name} finds none of these on its PATH: {listed(commands.values())}")
    return found[0]


def _pool_by_name(node: str) -> str:
    return re.sub(r"[-_.\d]+$", "", node.partition(".")[0]) or node


def _chosen(states: Mapping[str, Worker], names: str) -> list[str]:
    if not (query := Query(names)).words:
        raise InputError("at another's site, choose nodes by their names, as in 'wn1*,gpu-2'")
    return query.select({node: _by_its_name(node) for node in states})


def _by_its_name(node: str) -> dict[str, object]:
    return {"name": node.partition(".")[0], "pool": _pool_by_name(node), "roles": ()}


def _workers_at(account: Account, system: str) -> tuple[Queue, dict[str, Worker]]:
    client = CLIENTS[system_at(account, system)](account)
    return client, client.workers()


def properties_at(
    account: Account, progress: Progress, project: Path, system: str, *, probed: bool
) -> dict[str, dict[str, object]]:
    """Of a login's workers. They are probed by jobs if the login has never done that."""
    states, readings = _workers_at(account, system)[1], dict[str, Reading]()
    if probed and not (readings := {each.node: each for each in account.store.read(READINGS)}):
        readings = probe_site(account, progress, project, system=system).readings
    if probed and (others := [node for node in states if node not in readings]):
        progress.say(
            f"note: `batchyard probe --login` has no answer of these, so they match no probe: {listed(others)}"
        )
    return {n: _by_its_name(n) | {PROBED: readings[n].results if n in readings else {}} for n in states}


def probe_site(
    account: Account,
    progress: Progress,
    project: Path,
    names: str | None = None,
    *,
    system: str = "",
    options: Sequence[str] = (),
    seconds: float = PROBE_SECONDS,
    wait: float = WAIT_SECONDS,
) -> Survey:
    """The workers of a batch system that is somebody else's. With no names, all that take jobs."""
    bundle = Bundle(read_probes(project), seconds)
    batch, states = _workers_at(account, system)
    usable = [node for node, worker in states.items() if worker.takes_jobs]
    if not (nodes := usable if names is None else _chosen(states, names)):
        raise BatchyardError(f"the batch system at {account.name} has no worker that takes jobs")
    if names is None and len(usable) < len(states):
        progress.say(f"note: these take no jobs, and are left out: {listed(n for n in states if n not in usable)}")
    (jobs := ProbeJobs(batch, account, "", options, progress)).run(nodes, states, bundle, wait)
    readings = {
        node: facts.reading_of(answers, via="batch", node=node, pool=_pool_by_name(node), site=account.name)
        for node, answers in jobs.answers.items()
    }
    (survey := Survey(readings, jobs.failures)).keep(account.store)
    survey.fellows = list({one.node: one for one in survey.before if one.node in states.keys() - readings}.values())
    return survey

"""`probe`: asks nodes what they are, and keeps their answers."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field

from batchyard.lifecycle import facts
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.trial import job_options
from batchyard.model.accounts import PROOF_USER
from batchyard.model.errors import BatchyardError, InputError
from batchyard.model.layout import in_natural_order
from batchyard.probing.run import PROBE_SECONDS, Bundle
from batchyard.probing.store import READINGS, Reading, Store
from batchyard.project.probes import read_probes
from batchyard.survey.account import Account, require_user
from batchyard.survey.compare import Difference, changes, outliers
from batchyard.survey.jobs import ProbeJobs

WAIT_SECONDS = 600


@dataclass
class Survey:
    readings: dict[str, Reading]
    failures: dict[str, BatchyardError]  # of the nodes that gave none
    before: list[Reading] = field(default_factory=list)  # the latest of every machine, until now
    fellows: list[Reading] = field(default_factory=list)  # those of them that are of other nodes of today

    @property
    def is_whole(self) -> bool:
        return not (self.failures or any(reading.failures for reading in self.readings.values()))

    @property
    def changes(self) -> list[Difference]:
        return changes(self.before, self.readings.values())

    @property
    def outliers(self) -> list[Difference]:
        return [each for each in outliers([*self.fellows, *self.readings.values()]) if each.node in self.readings]

    def to_json(self, *, diff: bool = False) -> dict[str, object]:
        failures = [{"node": node, "probe": None, "error": str(error)} for node, error in self.failures.items()]
        for node, reading in self.readings.items():
            failures += [{"node": node, "probe": name, "error": why} for name, why in reading.failures.items()]
        document: dict[str, object] = {
            "nodes": {node: reading.by_probe for node, reading in self.readings.items()},
            "machines": {n: each.model_dump(include={"identity", "at", "via"}) for n, each in self.readings.items()},
            "failures": failures,
        }
        if diff:
            document |= {"changes": list(map(asdict, self.changes)), "outliers": list(map(asdict, self.outliers))}
        return document

    def keep(self, store: Store) -> None:
        self.readings = {node: self.readings[node] for node in in_natural_order(self.readings)}
        self.before = store.add(READINGS, list(self.readings.values()))


def _kept(live: LiveCluster, survey: Survey) -> Survey:
    try:
        survey.keep(facts.store(live))
    except BatchyardError as error:
        survey.failures[live.name] = BatchyardError(f"the results are not kept: {error}")
    ways = {reading.via for reading in survey.readings.values()}
    known = facts.current(live, (each for each in survey.before if each.via in ways))
    survey.fellows = [each for node, each in known.items() if node not in survey.readings]
    return survey


def probe(live: LiveCluster, nodes: Collection[str] | None = None, *, seconds: float = PROBE_SECONDS) -> Survey:
    """By SSH. Each probe has so many seconds."""
    bundle = Bundle(read_probes(live.blueprint.folder), seconds)
    live.require_made()
    return _kept(live, Survey(*facts.ask(live, live.members if nodes is None else nodes, bundle)))


def probe_by_jobs(
    live: LiveCluster,
    nodes: Collection[str] | None = None,
    *,
    user: str = "",
    options: Sequence[str] = (),
    seconds: float = PROBE_SECONDS,
    wait: float = WAIT_SECONDS,
) -> Survey:
    """On the workers among the nodes. With no user, as the account that proves them."""
    bundle, slots = Bundle(read_probes(live.blueprint.folder), seconds), live.blueprint.slots
    batch, head = live.scheduler(), live.link(live.head)
    if not (workers := [node for node in (live.members if nodes is None else nodes) if slots[node].is_worker]):
        raise InputError("only batch workers take jobs, and none is chosen")
    if not user:
        user, options = slots[live.head].settings["verify"].account or PROOF_USER, (*job_options(live), *options)
    require_user(head, user)
    jobs = ProbeJobs(batch, Account(head, user), user, options, live.progress)
    off = {node: BatchyardError(f"{node} is {live.state(node)}") for node in workers if live.state(node) != "running"}
    jobs.run([node for node in workers if node not in off], batch.workers(), bundle, wait)
    readings = {n: facts.reading_of(each, via="batch", **facts.about(live, n)) for n, each in jobs.answers.items()}
    return _kept(live, Survey(readings, off | jobs.failures))

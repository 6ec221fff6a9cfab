"""`bench cpu`, and predictions from its scores."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from batchyard.lifecycle import facts
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.survey.crew import Crew, Way, through
from batchyard.survey.interpreter import packed
from batchyard.survey.scores import SCORES, Score, predicted
from batchyard.survey.targets import chosen, ways_to

CPU_SECONDS = 3600


@dataclass
class Scores(Outcome):
    scores: list[Score] = field(default_factory=list)


def _busy(live: LiveCluster, nodes: Collection[str]) -> list[str]:
    workers = batch.workers() if (batch := live.batch()) else {}
    return [node for node in nodes if node in workers and workers[node].has_jobs]


def _scored(
    live: LiveCluster, ways: dict[str, Way], copies: dict[str, int], outcome: Outcome
) -> dict[str, dict[str, Any]]:
    """One copy for each core, but no more than `copies`."""
    with Crew(ways, live.progress) as crew:
        orders = {
            name: {"copies": min(own["cores"], copies.get(name, own["cores"]))} for name, own in crew.ready.items()
        }
        for name in orders:
            live.progress.step(name, "running DB12")
        answers = crew.order(orders, CPU_SECONDS)
    outcome.failures |= crew.failures
    for name, answer in answers.items():
        version = crew.ready[name]["python"]
        answer |= {
            "model": crew.ready[name]["model"],
            "python": f"{version.split()[0]} {packed().mark or version.partition(' ')[2]}",
        }
        live.progress.step(name, "scored", last=True)
    return answers


def bench_cpu(
    live: LiveCluster, nodes: Collection[str] | None = None, *, host: bool = False, busy: bool = False
) -> Scores:
    """With no nodes, on the workers. One that runs a job is left alone, unless `busy`."""
    nodes, outcome, machines = chosen(live, nodes), Scores(), live.observation.machines
    for node in () if busy else _busy(live, nodes):
        outcome.failures[node] = BatchyardError(f"{node} runs jobs, so it was left alone. Drain it, or add --busy.")
    ways = ways_to(live, [node for node in nodes if node not in outcome.failures], outcome)
    places = {node: (live.sites.site_of(node), machines[node].host) for node in ways}
    shells = {place: live.sites.at(place[0]).shell_on(place[1]) for place in places.values() if host}
    # A container would find its host's cores.
    declared = {node: machines[node].tags.cpus for node in ways if live.sites.of(node).site.has_containers}
    answers = _scored(live, ways, declared, outcome)
    for node in () if busy else _busy(live, answers):
        del answers[node]
        outcome.failures[node] = BatchyardError(f"{node} got a job meanwhile, so its score is void. Drain it first.")
    outcome.scores = [Score(**facts.about(live, n), host=places[n][1], **answer) for n, answer in answers.items()]
    # Each host by itself, as those of a lab are one machine, and under the load that its guests had put on it.
    cores = Counter(places[node] for node, answer in answers.items() for _ in answer["scores"])
    for (site, name), count in cores.items() if host else ():
        for answer in _scored(live, {name: through(shells[site, name])}, {name: count}, outcome).values():
            outcome.scores.append(Score(node=name, pool="", site=site, host=name, is_host=True, **answer))
    with outcome.catching(live.name):
        facts.store(live).add(SCORES, outcome.scores)
    return outcome


def predict(live: LiveCluster, seconds: float, on: str, nodes: Collection[str] | None = None) -> dict[str, float]:
    """From a job's time on one node, its time on the others. With no nodes, on all that have a score."""
    live.require_known(on)
    scores = facts.current(live, facts.store(live).read(SCORES))
    if lacking := [node for node in dict.fromkeys([on, *(nodes or ())]) if node not in scores]:
        raise InputError(f"there is no score of {listed(lacking)} yet; run: batchyard bench cpu {','.join(lacking)}")
    return {node: predicted(seconds, scores[on], scores[node]) for node in nodes or live.members if node in scores}

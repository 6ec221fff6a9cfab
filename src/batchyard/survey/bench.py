"""`bench cpu` and `bench storage`, and predictions from the scores."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from batchyard.lifecycle import facts
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.survey.account import require_user
from batchyard.survey.crew import Crew, Way, over, through
from batchyard.survey.interpreter import packed
from batchyard.survey.scores import SCALINGS, SCORES, Scaling, Score, Step, predicted

CPU_SECONDS = 3600
READ_SECONDS = 60
_SCHEMES = ("root", "roots", "xroot", "xroots", "http", "https")
_SHORT_SECONDS = 1


@dataclass
class Scores(Outcome):
    scores: list[Score] = field(default_factory=list)


@dataclass
class Reads(Outcome):
    scaling: Scaling | None = None


def _chosen(live: LiveCluster, nodes: Collection[str] | None) -> list[str]:
    live.require_made()
    if nodes is not None:
        return list(nodes)
    return [node for node in live.members if live.blueprint.slots[node].is_worker] or live.members


def _busy(live: LiveCluster, nodes: Collection[str]) -> list[str]:
    workers = batch.workers() if (batch := live.batch()) else {}
    return [node for node in nodes if node in workers and workers[node].has_jobs]


def _ways(live: LiveCluster, nodes: Collection[str], outcome: Outcome, user: str = "") -> dict[str, Way]:
    ways = {}
    for node in nodes:
        with outcome.catching(node):
            ways[node] = over(live.link(node), user)
    for node in list(ways)[:1] if user else ():
        require_user(live.link(node), user)
    return ways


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
    nodes, outcome, machines = _chosen(live, nodes), Scores(), live.observation.machines
    for node in () if busy else _busy(live, nodes):
        outcome.failures[node] = BatchyardError(f"{node} runs jobs, so it was left alone. Drain it, or add --busy.")
    ways = _ways(live, [node for node in nodes if node not in outcome.failures], outcome)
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


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url := url.strip())
        if url.startswith("/") or parts.scheme == "file":
            return url if url.startswith("/") else unquote(parts.path)
        if parts.scheme in _SCHEMES and parts.hostname and parts.port != 0:
            url = f"{parts.scheme}:{url.partition(':')[2]}"
            return quote(url, safe="%/:=&?~#+!$,;'@()*[]") if parts.scheme.startswith("http") else url
    except ValueError:
        pass
    raise InputError(f"{url!r} is neither a root://, http:// or https:// URL nor an absolute path on the nodes")


def _without_secrets(text: str) -> str:
    return re.sub(r"(\w://)(?:[^/\s]*@)?([^?\s]*)(?:\?\S*[^\s)])?", r"\1\2", text)


def _counts(most: int, steps: Sequence[int]) -> list[int]:
    if beyond := [count for count in steps if not 1 <= count <= most]:
        raise InputError(f"no step can have {beyond[0]} nodes, as {most} are chosen")
    return sorted(set(steps)) or [*(1 << power for power in range((most - 1).bit_length())), most]


def bench_storage(
    live: LiveCluster,
    urls: Sequence[str],
    nodes: Collection[str] | None = None,
    *,
    steps: Sequence[int] = (),
    seconds: float = READ_SECONDS,
    user: str = "",
) -> Reads:
    """Each node reads one of the files, for at most so many seconds. With no steps, their number doubles.

    It ends at the first step in which a read fails, since more readers would only hurt that server more.
    """
    urls, nodes, outcome, done = list(map(_checked, urls)), _chosen(live, nodes), Reads(), list[Step]()
    counts = _counts(len(nodes), steps)
    if len(urls) > counts[-1]:
        raise InputError(f"each node reads one file, so {len(urls)} URLs need a step of as many nodes")
    failed_at = None
    with Crew(_ways(live, nodes[: counts[-1]], outcome, user), live.progress) as crew:
        orders = {node: {"url": url, "seconds": seconds} for node, url in zip(crew.ready, cycle(urls))}
        # Each file once beforehand, so that the server's cache is as warm for the first step as for the last.
        lots = [min(len(urls), len(orders)), *dict.fromkeys(min(count, len(orders)) for count in counts)]
        for number, count in enumerate(lots if orders else ()):
            live.progress.step("storage", f"reading on {count} of {len(orders)} nodes" if number else "warming up")
            answers = crew.order(dict(list(orders.items())[:count]), seconds + 30).values()
            if len(answers) < count:
                failed_at = count if number else None
                break
            if not all(answer["bytes"] for answer in answers):
                raise InputError("an empty file measures nothing")
            done += [
                Step(nodes=count, bytes=sum(a["bytes"] for a in answers), seconds=max(a["seconds"] for a in answers))
            ] * bool(number)
    for node, error in crew.failures.items():
        reading = f" (reading {orders[node]['url']})" if node in orders else ""
        outcome.failures[node] = BatchyardError(_without_secrets(f"{error}{reading}"))
    if done:
        if min(step.seconds for step in done) < _SHORT_SECONDS:
            outcome.notes.append(
                "A transfer took less than a second, so opening it counts for much. Use a larger file."
            )
        outcome.scaling = Scaling(
            url=_without_secrets(urls[0]) + f" and {len(urls) - 1} more" * bool(urls[1:]),
            steps=done,
            failed_at=failed_at,
        )
        with outcome.catching(live.name):
            facts.store(live).add(SCALINGS, [outcome.scaling])
    return outcome

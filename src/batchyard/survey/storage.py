"""`bench storage`: how a server's throughput grows with its readers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle
from urllib.parse import quote, unquote, urlsplit

from batchyard.lifecycle import facts
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.errors import BatchyardError, InputError
from batchyard.survey.crew import Crew
from batchyard.survey.scores import SCALINGS, Scaling, Step
from batchyard.survey.targets import chosen, ways_to

READ_SECONDS = 60
_SCHEMES = ("root", "roots", "xroot", "xroots", "http", "https")
_SHORT_SECONDS = 1


@dataclass
class Reads(Outcome):
    scaling: Scaling | None = None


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
    urls, nodes, outcome, done = list(map(_checked, urls)), chosen(live, nodes), Reads(), list[Step]()
    counts = _counts(len(nodes), steps)
    if len(urls) > counts[-1]:
        raise InputError(f"each node reads one file, so {len(urls)} URLs need a step of as many nodes")
    failed_at = None
    with Crew(ways_to(live, nodes[: counts[-1]], outcome, user), live.progress) as crew:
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
            if number:
                sizes, times = zip(*((answer["bytes"], answer["seconds"]) for answer in answers), strict=True)
                done.append(Step(nodes=count, bytes=sum(sizes), seconds=max(times)))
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

"""How a run over a dataset looks while it goes, and when it has ended."""

from collections.abc import Iterator

from batchyard.campaigns.onsite.status import Status
from batchyard.model.errors import last_lines, listed, printable
from batchyard.model.schema import shown_duration
from batchyard.progress import Progress

_SHOWN_FAILURES = 5


def _detail(status: Status) -> str:
    counts = {"running": status.running, "queued": status.queued}
    parts = [f"jobs: {', '.join(f'{count:,} {word}' for word, count in counts.items() if count) or 'none'}"]
    parts += [f"{status.failed:,} failed"] * bool(status.failed)
    parts += [f"about {shown_duration(status.seconds_left)} left"] if status.seconds_left else []
    return "; ".join(parts)


class Follower:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._said = progress, set[str]()

    def __call__(self, status: Status) -> None:
        news = [f"note: {status.note}"] * bool(status.note)
        news += [f"note: a try has failed: {status.setback}"] * bool(status.setback and len(self._said) < 10)
        news += [f"note: {node} has failed several files in a row, and is avoided" for node in status.avoided]
        news += [f"note: {each['input']} has failed: {each['error']}" for each in status.failures[:_SHOWN_FAILURES]]
        for text in (text for text in news if text not in self._said):
            self._said.add(text)
            self._progress.say(printable(text))
        if status.state == "merging":
            self._progress.count("merges", status.merges_done, status.merges, _detail(status))
        else:
            self._progress.count("files", status.done, status.total, _detail(status))


def failure_lines(status: Status) -> Iterator[str]:
    """Files that failed alike share one log."""
    alike: dict[tuple[str, str], list[dict[str, str]]] = {}
    for failure in status.failures:
        alike.setdefault((failure["analysis"], failure["error"]), []).append(failure)
    for (analysis, error), (first, *others) in list(alike.items())[:_SHOWN_FAILURES]:
        where = f" on {first['node']}" * bool(first["node"]) + f" (try {first['tries']})" * (int(first["tries"]) > 1)
        yield printable(f"error: {first['input']}: {f'{analysis}: ' * bool(analysis)}{error}{where}")
        yield from (f"     {printable(row.expandtabs())}" for row in last_lines(first["log"], 10).splitlines())
        yield from [f"       Its log: {first['log_file']}"] * bool(first["log_file"])
        if others:
            yield printable(f"       The same for {listed((each['input'] for each in others), _SHOWN_FAILURES)}")
    if status.failed > _SHOWN_FAILURES:
        yield f"All {status.failed:,} failures are in {status.output}/.batchyard/record.jsonl"
    if status.error:
        yield f"error: {status.error}"


def summary_lines(status: Status, again: str) -> Iterator[str]:
    counts = f"{status.done:,} of {status.total:,} outputs are done"
    tried = f", after {status.retries:,} more tries" * bool(status.retries)
    if status.state == "done":
        yield f"done: {counts}{tried}" + (
            f", and merged into {listed(status.merged)}" if status.merged else f", in {status.output}"
        )
    elif status.is_over:
        lacks = (
            ", but not merged"
            if status.done == status.total
            else f", and {status.failed:,} failed" * bool(status.failed)
        )
        yield f"{status.state}: {counts}{lacks * bool(status.failed or status.merges)}"
        yield from (f"merged: {file}" for file in status.merged)
        yield from ["A partial set is not merged, unless you add --partial."] * status.unmerged
        if status.failed:
            yield f"To go on with a mended program or merge: {again} --resume [--merge ...] [--with ...] -- COMMAND"
        yield f"To do the rest with the same programs: {again} --resume"
    else:
        yield f"{'cancelled' if status.is_cancelled else status.state}: {counts}; {_detail(status)}"
        yield from [f"note: {status.note}"] * bool(status.note)
        yield from [printable(f"note: the last try that failed: {status.setback}")] * bool(status.setback)
        yield from [f"note: avoided, for failing several files in a row: {listed(status.avoided)}"] * bool(
            status.avoided
        )
        if status.is_cancelled:
            yield f"Running jobs finish the files that they have. To end them: {again} --cancel --now"
        else:
            yield f"To see how far it is: {again} --status"

"""The command that takes a dataset through a cluster."""

import getpass
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.cli.context import (
    Inventory,
    Json,
    Yes,
    asking,
    cluster,
    cooperate,
    given_before_command,
    named_inventory,
    write_json,
)
from batchyard.cli.display import progress_display, show
from batchyard.model.errors import InputError, last_lines, listed, printable

if TYPE_CHECKING:
    from batchyard.campaigns.entrance import Entrance
    from batchyard.campaigns.onsite.status import Status
    from batchyard.progress import Progress

_SHOWN_FAILURES = 5
Words = list[str] | None


@contextmanager
def _entrance(inventory: Path | None, login: str | None, user: str, system: str) -> Iterator["Entrance"]:
    from batchyard.batch.arrays import ARRAYS
    from batchyard.campaigns import entrance

    has_inventory = named_inventory(inventory) or Path("inventories").is_dir()
    if login and user:
        raise InputError("with --login, the jobs are those of that login; leave out --user")
    if login := login or (None if user or inventory else os.environ.get("BATCHYARD_LOGIN")):
        with progress_display() as progress, entrance.by_login(login, progress, system) as at:
            yield at
    elif has_inventory:
        with cluster(inventory) as live:
            yield entrance.as_member(live, user)
    elif user in ("", getpass.getuser()) and any(shutil.which(arrays.command) for arrays in ARRAYS.values()):
        with progress_display() as progress:
            yield entrance.here(progress, system)
    else:
        raise InputError("where is the cluster? Name your login with --login USER@HOST, or its inventory with -i")


def _detail(status: "Status") -> str:
    from batchyard.model.schema import shown_duration

    counts = {"running": status.running, "queued": status.queued}
    parts = [f"jobs: {', '.join(f'{count:,} {word}' for word, count in counts.items() if count) or 'none'}"]
    parts += [f"{status.failed:,} failed"] * bool(status.failed)
    parts += [f"about {shown_duration(status.seconds_left)} left"] if status.seconds_left else []
    return "; ".join(parts)


class _Follower:
    def __init__(self, progress: "Progress") -> None:
        self._progress, self._said = progress, set[str]()

    def __call__(self, status: "Status") -> None:
        news = [f"note: {status.note}"] * bool(status.note)
        news += [f"note: trying a file again, after {status.setback}"] * bool(status.setback and len(self._said) < 20)
        news += [f"note: {node} fails everything, and is avoided" for node in status.avoided]
        news += [f"note: {each['input']} has failed: {each['error']}" for each in status.failures[:_SHOWN_FAILURES]]
        for text in (text for text in news if text not in self._said):
            self._said.add(text)
            self._progress.say(printable(text))
        if status.state == "merging":
            self._progress.count("merges", status.merges_done, status.merges, _detail(status))
        else:
            self._progress.count("files", status.done, status.total, _detail(status))


def _failure_lines(status: "Status") -> Iterator[str]:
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


def _summary_lines(status: "Status", again: str) -> Iterator[str]:
    counts = f"{status.done:,} of {status.total:,} outputs are done"
    tried = f", after {status.retries:,} more tries" * bool(status.retries)
    if status.state == "done":
        yield f"done: {counts}{tried}" + (
            f", and merged into {listed(status.merged)}" if status.merged else f", in {status.output}"
        )
    elif status.is_over:
        yield f"{status.state}: {counts}" + f", and {status.failed:,} failed" * bool(status.failed)
        yield from (f"merged: {file}" for file in status.merged)
        yield from ["A partial set is not merged, unless you add --partial."] * status.unmerged
        yield f"To do the rest: {again} --resume"
    else:
        yield f"{'cancelled' if status.is_cancelled else status.state}: {counts}; {_detail(status)}"
        yield from [f"note: {status.note}"] * bool(status.note)
        yield from [printable(f"note: the last setback was {status.setback}")] * bool(status.setback)
        yield from [f"note: avoided, as they fail everything: {listed(status.avoided)}"] * bool(status.avoided)
        if status.is_cancelled:
            yield f"Running jobs finish the files that they have. To end them: {again} --cancel --now"
        else:
            yield f"To see how far it is: {again} --status"


def _train(analyses: list[str]) -> dict[str, list[str]]:
    from batchyard.campaigns.sandbox import words_of

    pairs = [text.partition("=")[::2] for text in analyses]
    if len(dict(pairs)) < len(pairs) or not all(command for _, command in pairs):
        raise InputError("each --analysis needs a name of its own, as in --analysis 'muons=./muons {input} {output}'")
    return {name.strip(): words_of(command, "--analysis") for name, command in pairs}


def run(
    command: Annotated[Words, typer.Argument(metavar="-- COMMAND...", help="With {input} and {output}.")] = None,
    files: Annotated[
        str | None, typer.Option(help="A local list or CSV catalogue, or a glob on the cluster.", metavar="LIST")
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A new folder that the nodes share.", metavar="DIR")
    ] = None,
    merge: Annotated[str | None, typer.Option(help="Such as hadd, or 'cat {inputs}'.", metavar="COMMAND")] = None,
    partial: Annotated[bool, typer.Option("--partial", help="Merge even if some files failed.")] = False,
    where: Annotated[str, typer.Option(help="Only these rows of the catalogue.", metavar="QUERY")] = "",
    column: Annotated[str, typer.Option(help="The catalogue's column of files.", metavar="NAME")] = "",
    extras: Annotated[Words, typer.Option("--with", help="Pack this file or folder too.", metavar="PATH")] = None,
    analysis: Annotated[Words, typer.Option(help="One of several on each input.", metavar="NAME=COMMAND")] = None,
    suffix: Annotated[str | None, typer.Option(help="Of the outputs, if not the inputs'.", metavar=".EXT")] = None,
    require: Annotated[str | None, typer.Option(help="Only on nodes that match.", metavar="QUERY")] = None,
    transfers: Annotated[int | None, typer.Option(help="At once for each server: 4.", metavar="N")] = None,
    copy: Annotated[bool, typer.Option("--copy", help="Fetch paths to the node too, as URLs are.")] = False,
    jobs: Annotated[int | None, typer.Option(help="The most in the queue: 1000.", metavar="N")] = None,
    job_size: Annotated[str | None, typer.Option(help="The input of one job.", metavar="SIZE")] = None,
    option: Annotated[Words, typer.Option(help="A word for the submit command.", metavar="WORD")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Do not wait for the result.")] = False,
    status: Annotated[bool, typer.Option("--status", help="Show how far the run in DIR is.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Do what it lacks, and wait for it.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop it. Its outputs stay.")] = False,
    now: Annotated[bool, typer.Option("--now", help="With --cancel, end running jobs too.")] = False,
    login: Annotated[str | None, typer.Option(help="Your own; else BATCHYARD_LOGIN.", metavar="[USER@]HOST")] = None,
    user: Annotated[str, typer.Option("--user", "-u", help="Whose jobs, for an administrator.", metavar="NAME")] = "",
    system: Annotated[str, typer.Option(help="The login's batch system, if it has several.", metavar="NAME")] = "",
    inventory: Inventory = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Run a program over many files as batch jobs, and merge the outputs."""
    if status + resume + cancel > 1 or (now and not cancel):
        raise InputError(
            "--now goes with --cancel" if now and not cancel else "choose one of --status, --resume and --cancel"
        )
    if (status or resume or cancel) and output is None and len(command or ()) == 1:
        output, command = (command or [""])[0], None
    cooperate()
    from batchyard.campaigns.run import Order, Run
    from batchyard.model.schema import parse_size
    from batchyard.tasks import exit_on_interrupt

    try:
        size = None if job_size is None else parse_size(job_size)
    except ValueError as error:
        raise InputError(f"--job-size: {error}") from None
    order = Order(
        files,
        command or (),
        _train(analysis or []),
        where=where,
        column=column,
        extras=extras or (),
        suffix=suffix,
        merge=merge,
        partial=partial,
        require=require,
        transfers=transfers,
        copy=copy or None,
        jobs=jobs,
        job_size=size,
        options=option or None,
    )
    named = {"-i": inventory or next(iter(given_before_command), None), "--login": login, "--user": user}
    again = ["batchyard", "run", *(str(word) for pair in named.items() if pair[1] for word in pair)]
    with _entrance(inventory, login, user, system) as entrance:
        campaign = Run(entrance, output)
        if status:
            found = campaign.status()
        elif cancel:
            if now and (found := campaign.status()).running:
                asking(yes)(f"This ends {found.running} running jobs of {found.output}. Finished outputs stay.")
            found = campaign.cancel(now=now)
        else:
            found = campaign.resume(order) if resume else campaign.start(order)
            later = shlex.join([*again, "--output", found.output])
            exit_on_interrupt(f"The run goes on. To stop it: {later} --cancel")
            # Even with --detach, it stays until the scheduler has taken the first jobs.
            found = campaign.wait(_Follower(entrance.progress), lambda seen: detach and seen.is_under_way)
    show(_failure_lines(found), sys.stderr)
    if json:
        write_json(vars(found))
    show(_summary_lines(found, shlex.join([*again, "--output", found.output])), sys.stderr if json else None)
    raise typer.Exit(
        not cancel and (found.state in ("failed", "stopped") or (found.state == "cancelled" and not status))
    )

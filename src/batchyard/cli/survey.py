"""The commands that tell what the nodes really are."""

import json as jsonlib
import sys
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.cli.context import (
    Inventory,
    Json,
    cluster,
    cooperate,
    find_inventory,
    given_before_command,
    named_inventory,
    seconds_of,
    write_json,
)
from batchyard.cli.display import progress_display, show, table
from batchyard.cli.start import matching
from batchyard.model.errors import BatchyardError, InputError, listed, printable

if TYPE_CHECKING:
    from batchyard.survey.compare import Difference
    from batchyard.survey.gather import Fleet
    from batchyard.survey.probe import Survey

Chosen = Annotated[str | None, typer.Argument(metavar="[QUERY]", help="Only the nodes that match.", show_default=False)]
_SUMMARY = {
    "OS": "os.name",
    "KERNEL": "kernel.release",
    "CPU": "cpu.model",
    "LEVEL": "cpu.level",
    "CORES": "cpu.cores",
    "GIB": "memory.gib",
    "VM": "virtualisation.vm",
    "CONTAINER": "virtualisation.container",
}


class Via(StrEnum):
    SSH = "ssh"
    BATCH = "batch"


def _grouped(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Each text once, after the nodes that have it."""
    groups: dict[str, list[str]] = {}
    for node, text in pairs:
        groups.setdefault(text, []).append(node)
    return (printable(f"{listed(nodes)}: {text}") for text, nodes in groups.items())


def _differences(title: str, none: str, found: list["Difference"]) -> list[str]:
    return [title, *(f"  {row}" for row in _grouped((each.node, each.text) for each in found))] if found else [none]


def _survey_lines(survey: "Survey", *, diff: bool) -> Iterator[str]:
    from batchyard.model.schema import shown_time
    from batchyard.survey.compare import as_text, flat

    if diff:
        own = {(each.identity, each.via) for each in survey.readings.values()}
        times = [each.at for each in survey.before if (each.identity, each.via) in own]
        since = f"since {shown_time(min(times))}" if times else "since the last probe"
        none = f"Nothing has changed {since}." if times else "This is their first probe, so no change can show."
        yield from _differences(f"Changed {since}:", none, survey.changes)
        yield from _differences("Unlike their pool:", "No node differs from its pool.", survey.outliers)
        return
    found = {node: flat(reading.results) for node, reading in survey.readings.items()}
    if len(found) == 1:
        (values,) = found.values()
        yield from table(["PROPERTY", "VALUE"], ([printable(k), printable(as_text(v))] for k, v in values.items()))
        return
    rows = (
        [node, *(printable(as_text(own.get(key, "-"))) for key in _SUMMARY.values())] for node, own in found.items()
    )
    yield from table(["NODE", *_SUMMARY], rows)
    yield "For all that a node said, name it alone, or add --json."


def probe(
    query: Chosen = None,
    inventory: Inventory = None,
    diff: Annotated[
        bool, typer.Option("--diff", help="Show what changed, and which nodes are unlike their pool.")
    ] = False,
    via: Annotated[Via | None, typer.Option(help="With batch, the probes run as ordinary jobs.")] = None,
    login: Annotated[
        str | None, typer.Option(help="Submit them there, at another's site.", metavar="[USER@]HOST")
    ] = None,
    system: Annotated[str, typer.Option(help="Its batch system, if it has several.", metavar="NAME")] = "",
    user: Annotated[str, typer.Option("--user", "-u", help="Whose jobs, in your own cluster.", metavar="NAME")] = "",
    option: Annotated[list[str] | None, typer.Option(help="A word for the submit command.", metavar="WORD")] = None,
    wait: Annotated[str, typer.Option(help="For the jobs to run.", metavar="TIME")] = "10m",
    timeout: Annotated[str, typer.Option(help="For each probe.", metavar="TIME")] = "20s",
    json: Json = False,
) -> None:
    """Ask the nodes what they are, and keep their answers."""
    seconds, patience, options = seconds_of(timeout, "--timeout"), seconds_of(wait, "--wait"), option or []
    if seconds < 0.1:
        raise InputError("--timeout: a probe needs at least 0.1 s")
    if login and (user or via == Via.SSH):
        raise InputError("with --login, the probes run as jobs of that login")
    if not login and (system or ((user or options) and via != Via.BATCH)):
        raise InputError("--system needs --login" if system else "--user and --option need --via batch")
    if login:
        cooperate()
        from batchyard.project.files import Project
        from batchyard.survey.account import logged_in
        from batchyard.survey.login import probe_site

        folder = Project(Path(named).absolute()).folder if (named := named_inventory(inventory)) else Path.cwd()
        with progress_display() as progress, logged_in(login, progress) as account:
            survey = probe_site(
                account, progress, folder, query, system=system, options=options, seconds=seconds, wait=patience
            )
    else:
        with cluster(inventory) as live:
            from batchyard.survey import probe

            nodes = None if query is None else matching(live, query)
            if via == Via.BATCH:
                survey = probe.probe_by_jobs(live, nodes, user=user, options=options, seconds=seconds, wait=patience)
            else:
                survey = probe.probe(live, nodes, seconds=seconds)
    if json:
        write_json(survey.to_json(diff=diff))
    elif survey.readings:
        show(_survey_lines(survey, diff=diff))
    failed = (
        (n, f"the probe {p} failed: {why}") for n, own in survey.readings.items() for p, why in own.failures.items()
    )
    show(
        [*(f"error: {row}" for row in _grouped(failed)), *(error.shown() for error in survey.failures.values())],
        sys.stderr,
    )
    raise typer.Exit(not survey.is_whole)


def _gathered(inventories: list[Path | None], logins: list[str]) -> "Fleet":
    cooperate()
    from batchyard.lifecycle.live import LiveCluster
    from batchyard.project.files import read_inventory
    from batchyard.survey.account import logged_in
    from batchyard.survey.gather import Fleet, add_cluster, add_login
    from batchyard.tasks import each

    fleet, files = Fleet(), dict.fromkeys(find_inventory(given).resolve() for given in inventories)

    def add(source: LiveCluster | str) -> None:
        try:
            if isinstance(source, str):
                with logged_in(source, progress) as account:
                    add_login(fleet, account)
            else:
                with source:
                    add_cluster(fleet, source)
        except BatchyardError as error:
            if len(sources) == 1 or isinstance(error, InputError):
                raise
            fleet.lacks(source if isinstance(source, str) else source.name, error)

    with progress_display() as progress:
        sources: list[LiveCluster | str] = [
            *(LiveCluster(read_inventory(file), progress) for file in files),
            *dict.fromkeys(logins),
        ]
        each(sources, add, 2)  # each may keep 400 connections
    fleet.rows.sort(key=lambda row: (row.site, row.cluster))
    return fleet


def _spelt(fleet: "Fleet", *, json: bool, csv: bool) -> str:
    if json:
        return jsonlib.dumps(fleet.to_json(), indent=2) + "\n"
    if csv:
        from batchyard.survey.sheet import as_csv

        return as_csv(fleet.rows)
    from batchyard.survey.page import page

    return page(fleet)


def report(
    more: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[INVENTORY...]", help="Several clusters in one report.", show_default=False),
    ] = None,
    inventory: Inventory = None,
    login: Annotated[
        list[str] | None, typer.Option(help="Add what probe --login found there.", metavar="[USER@]HOST")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Else report.html, or stdout for data.", metavar="FILE")
    ] = None,
    json: Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Write the table of nodes to stdout.")] = False,
) -> None:
    """Write one HTML page about the fleet, which works offline."""
    if json and csv:
        raise InputError("choose one of --json and --csv")
    if output and not (json or csv):
        json, csv = output.suffix.lower() == ".json", output.suffix.lower() == ".csv"
    if pages := [path for path in more or () if path.suffix != ".py"]:
        raise InputError(f"{pages[0]} is no inventory; to write the report there, put -o before it")
    file = output or (None if json or csv else Path("report.html"))
    if file and not output and file.exists() and b'"generator" content="batchyard"' not in file.read_bytes()[:400]:
        raise InputError(f"{file} is not a report of batchyard's, so it stays; name another file with -o")
    given: list[Path | None] = [*(more or ())]
    is_alone = not (given or login)
    fleet = _gathered([inventory, *given] if inventory or given_before_command or is_alone else given, login or [])
    text = _spelt(fleet, json=json, csv=csv)
    if file:
        try:
            file.write_text(text, encoding="utf-8", newline="")
        except OSError as error:
            raise InputError(f"cannot write {file}: {error.strerror}") from None
        print(f"wrote {file}", file=sys.stderr if json or csv else None)
    else:
        sys.stdout.write(text)
    show((f"note: {note}" for note in fleet.notes), sys.stderr)
    raise typer.Exit(not fleet.is_whole)

"""The commands that measure the nodes' cores and their storage."""

import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.cli.context import Inventory, Json, cluster, seconds_of, write_json
from batchyard.cli.display import show, table
from batchyard.cli.start import Limit, matching
from batchyard.cli.survey import Chosen
from batchyard.model.errors import InputError, printable

if TYPE_CHECKING:
    from batchyard.lifecycle.outcome import Outcome

app = typer.Typer(help="Measure cores and storage.", no_args_is_help=True, rich_markup_mode=None)


def _conclude(outcome: "Outcome", json: bool, **document: object) -> None:
    from batchyard.lifecycle.report import problem_lines

    if json:
        write_json(document | {key: outcome.to_json()[key] for key in ("failures", "notes")})
    show(problem_lines(outcome), sys.stderr)
    raise typer.Exit(outcome.exit_status)


@app.command()
def cpu(
    query: Chosen = None,
    inventory: Inventory = None,
    host: Annotated[bool, typer.Option("--host", help="Then score their hypervisors, for the overhead.")] = False,
    busy: Annotated[bool, typer.Option("--busy", help="Also where jobs run, which slows both.")] = False,
    json: Json = False,
) -> None:
    """Run DB12 on all cores of the workers, at the same moment."""
    with cluster(inventory) as live:
        from batchyard.survey.cpu import bench_cpu
        from batchyard.survey.scores import by_site_and_model, overheads

        outcome = bench_cpu(live, None if query is None else matching(live, query), host=host, busy=busy)
    groups, losses = by_site_and_model(outcome.scores), overheads(outcome.scores)
    if groups and not json:
        rows = (
            [each.site, printable(each.model), each.nodes, each.cores]
            + [f"{value:.1f}" for value in (each.per_core, each.least, each.most, each.by_the_clock, each.total)]
            for each in groups
        )
        show(table(["SITE", "MODEL", "NODES", "CORES", "DB12 A CORE", "LEAST", "MOST", "BY THE CLOCK", "TOTAL"], rows))
    if losses and not json:
        rows = ([each.host, f"{each.per_core:.1f}", f"{each.guests:.1f}", f"{each.overhead:.1%}"] for each in losses)
        show(["", *table(["HOST", "ITS CORES", "ITS GUESTS'", "OVERHEAD"], rows)])
    nodes = {
        each.node: each.model_dump(exclude={"node", "tag", "identity", "is_host"}) | {"per_core": each.per_core}
        for each in outcome.scores
        if not each.is_host
    }
    _conclude(outcome, json, nodes=nodes, groups=list(map(asdict, groups)), hosts=list(map(asdict, losses)))


def _clock(seconds: float) -> str:
    whole = round(seconds)
    return f"{seconds:.1f} s" if seconds < 60 else f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


@app.command()
def predict(
    node: Annotated[str, typer.Argument(metavar="NODE", help="Where the job ran.", show_default=False)],
    time: Annotated[str, typer.Argument(metavar="TIME", help="How long it took: 90m, or 1:30:00.", show_default=False)],
    query: Chosen = None,
    inventory: Inventory = None,
    json: Json = False,
) -> None:
    """From a job's time on one node, tell its time on the others."""
    if clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,6}):([0-5]\d):([0-5]\d)", time.strip()):
        seconds = float(
            sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
        )
    elif ":" in time:
        raise InputError(f"TIME: {time!r} is not a time such as 90m, 1:30:00 or 1-02:00:00")
    else:
        seconds = seconds_of(time, "TIME")
    with cluster(inventory) as live:
        from batchyard.survey import cpu as scoring

        times = scoring.predict(live, seconds, node, None if query is None else matching(live, query))
    if json:
        write_json({"seconds": times})
    else:
        show(table(["NODE", "TIME"], ([name, _clock(value)] for name, value in times.items())))


@app.command()
def storage(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="root://, http(s)://, or a path on the nodes.")],
    inventory: Inventory = None,
    limit: Limit = None,
    steps: Annotated[
        str, typer.Option(help="How many nodes read in each. Else 1, 2, 4 and so on.", metavar="N,N...")
    ] = "",
    seconds: Annotated[str, typer.Option("--time", help="A read ends after this.", metavar="TIME")] = "60s",
    user: Annotated[str, typer.Option("--user", "-u", help="Read as this user, and not as root.", metavar="NAME")] = "",
    json: Json = False,
) -> None:
    """Have more and more workers read at once, and show where that stops scaling."""
    words, most = steps.replace(",", " ").split(), seconds_of(seconds, "--time")
    if not all(word.isdecimal() and len(word) < 7 for word in words):
        raise InputError(f"--steps: {steps!r} is not a list of numbers, such as 1,5,20")
    if not most:
        raise InputError("--time must be more than 0")
    with cluster(inventory) as live:
        from batchyard.survey.storage import bench_storage

        nodes = None if limit is None else matching(live, limit)
        outcome = bench_storage(live, urls, nodes, steps=list(map(int, words)), seconds=most, user=user)
    if (scaling := outcome.scaling) and not json:
        rows = (
            [
                *(step.nodes, f"{step.bytes / 1e6:,.0f}", f"{step.seconds:.2f} s", f"{step.throughput / 1e6:,.1f}"),
                *(f"{step.throughput / step.nodes / 1e6:,.1f}", "#" * round(30 * step.throughput / scaling.best)),
            ]
            for step in scaling.steps
        )
        show([*table(["NODES", "MB", "LONGEST", "MB/S", "EACH", ""], rows), scaling.verdict])
    _conclude(outcome, json, **(scaling.to_json() if scaling else {"steps": []}))

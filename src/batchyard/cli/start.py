"""The commands that plan, build, check and remove a cluster."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.cli.context import Inventory, Json, Yes, asking, cluster, write_json
from batchyard.cli.display import show
from batchyard.model.errors import InputError

if TYPE_CHECKING:
    from batchyard.lifecycle.live import LiveCluster
    from batchyard.lifecycle.outcome import Outcome, Verdict

Limit = Annotated[str | None, typer.Option("--limit", help="Only the nodes that match.", metavar="QUERY")]


def matching(live: "LiveCluster", query: str) -> list[str]:
    from batchyard.lifecycle.status import search

    if not (nodes := search(live, query)):
        raise InputError(f"no node matches {query!r}")
    return nodes


def conclude(live: "LiveCluster", outcome: "Outcome", json: bool, command: str = "") -> None:
    from batchyard.lifecycle import report

    if json:
        write_json(outcome.to_json())
    show(report.change_lines(outcome), sys.stderr if json else None)
    show(report.summary_lines(live, outcome, command), sys.stderr if json or outcome.failures else None)
    raise typer.Exit(outcome.exit_status)


def conclude_checks(verdicts: Sequence["Verdict"], json: bool, **more: object) -> None:
    failed = sum(not verdict.ok for verdict in verdicts)
    if json:
        write_json({"checks": [asdict(verdict) for verdict in verdicts], **more})
    else:
        for verdict in sorted(verdicts, key=lambda verdict: not verdict.ok):
            detail = f": {verdict.detail}".replace("\n", "\n      ") if verdict.detail else ""
            show([f"{verdict.mark:4}  {verdict.name}{detail}"])
        tried = sum(verdict.mark != "skip" for verdict in verdicts)
        untried = f", and {len(verdicts) - tried} could not be tried" * (tried < len(verdicts))
        print(f"{failed} of {tried} checks failed." if failed else f"All {tried} checks passed{untried}.")
    raise typer.Exit(bool(failed))


def plan(inventory: Inventory = None, limit: Limit = None, json: Json = False) -> None:
    """Show what `up` would change, with file diffs."""
    with cluster(inventory) as live:
        from batchyard.lifecycle import plan, report

        outcome = plan.plan(live, matching(live, limit) if limit is not None else None, diffs=not json)
    if json:
        write_json(outcome.to_json())
    elif outcome.changed:
        show(report.change_lines(outcome))
        if outcome.exit_status != InputError.exit_status:
            print(f"To make these changes: {report.command_prefix(live)} up")
    elif not outcome.failures:
        print(f"Nothing differs on {report.counted(len(outcome.changes), 'node')}.")
    show(report.problem_lines(outcome), sys.stderr)
    raise typer.Exit(outcome.exit_status)


def up(
    inventory: Inventory = None,
    limit: Limit = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show how each file changed.")] = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Make the cluster what the inventory declares, and prove it."""
    with cluster(inventory) as live:
        from batchyard.lifecycle import up

        outcome = up.up(live, matching(live, limit) if limit is not None else None, confirm=asking(yes), diffs=diff)
    conclude(live, outcome, json)


def verify(inventory: Inventory = None, json: Json = False) -> None:
    """Check every node, and run a job on each idle worker."""
    with cluster(inventory) as live:
        from batchyard.lifecycle import verify

        verdicts = verify.verify(live)
    conclude_checks(verdicts, json)


def down(
    inventory: Inventory = None,
    now: Annotated[bool, typer.Option("--now", help="Interrupt running jobs.")] = False,
    delete_data: Annotated[
        str | None,
        typer.Option(help="Also delete /home and all other data. Type the cluster's name.", metavar="CLUSTER"),
    ] = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Destroy the cluster's machines. Its data stays."""
    with cluster(inventory) as live:
        from batchyard.lifecycle import down, report

        if delete_data not in (None, live.name):
            raise InputError(
                f'--delete-data names "{delete_data}", but this cluster is "{live.name}"; nothing was changed'
            )
        had_data = live.observation.record is not None
        nodes = down.down(live, confirm=asking(yes), now=now, delete_data=delete_data is not None)
    if json:
        write_json({"destroyed": nodes})
    data = "It has no data there." if not had_data else "Its data is deleted."
    data = "Its data is kept for the next up." if live.observation.record else data
    text = f'{report.counted(len(nodes), "machine")} destroyed at the site "{live.blueprint.cluster.site}"'
    print(f"{live.name} is down: {text}. {data}", file=sys.stderr if json else None)

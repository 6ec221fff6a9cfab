"""The commands for leases."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.cli.context import Inventory, Json, Yes, asking, cluster, seconds_of, write_json
from batchyard.cli.display import show, table
from batchyard.cli.start import conclude
from batchyard.model.errors import InputError, listed, printable

if TYPE_CHECKING:
    from batchyard.leases.book import Lease
    from batchyard.leases.explain import Explanation
    from batchyard.model.sites.policies import Gauge

app = typer.Typer(help="Run workers in the idle time of lent hypervisors.", no_args_is_help=True, rich_markup_mode=None)


def _as_json(lease: "Lease") -> dict[str, object]:
    fields = lease.model_dump(exclude={"seen", "used", "paused", "failures", "next_try"})
    return fields | {"ending": bool(lease.ending), "has_run": lease.has_run(time.time())}


def _show_notes(notes: Iterable[str]) -> None:
    show((f"note: {note}" for note in notes), sys.stderr)


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


@app.command()
def request(
    pool: Annotated[str, typer.Argument(metavar="POOL", show_default=False)],
    count: Annotated[int, typer.Argument(metavar="N", show_default=False)],
    inventory: Inventory = None,
    priority: Annotated[
        int, typer.Option(help="From 0 to 1000. Higher ones start first, and leave last.", metavar="N")
    ] = 0,
    duration: Annotated[str | None, typer.Option(help="End it when it has run this long.", metavar="TIME")] = None,
    interactive: Annotated[bool, typer.Option("--interactive", help="Never suspend it.")] = False,
    json: Json = False,
) -> None:
    """Queue a lease of N nodes, which start together."""
    with cluster(inventory) as live:
        from batchyard.leases import requests
        from batchyard.model.schema import shown_duration

        seconds = None if duration is None else seconds_of(duration, "--duration")
        lease = requests.request(live, pool, count, priority=priority, duration=seconds, interactive=interactive)
        notes = requests.leases(live)[1]
    if json:
        write_json({"lease": _as_json(lease), "notes": notes})
    else:
        lasts = f", to run for {shown_duration(seconds)}" if seconds else ""
        print(f"Lease {lease.id} is queued{lasts}. Follow it with: batchyard lease list")
    _show_notes(notes)


def _row(lease: "Lease") -> list[object]:
    from batchyard.model.schema import shown_duration

    ran = shown_duration(lease.has_run(time.time())) + (
        f" of {shown_duration(lease.duration)}" if lease.duration else ""
    )
    why = lease.why or lease.cause * (lease.state not in ("starting", "running"))
    state = lease.state + ", ending" * bool(lease.ending)
    kind = "interactive" if lease.interactive else "batch"
    return [
        lease.id,
        lease.pool,
        lease.count,
        lease.priority,
        kind,
        state,
        ran,
        listed(lease.nodes, 3) or None,
        _one_line(why),
    ]


@app.command("list")
def list_leases(inventory: Inventory = None, json: Json = False) -> None:
    """Show the leases in the queue's order, and why any waits."""
    with cluster(inventory) as live:
        from batchyard.leases.requests import leases

        found, notes = leases(live)
    if json:
        write_json({"leases": list(map(_as_json, found)), "notes": notes})
    elif found:
        show(table(["LEASE", "POOL", "N", "PRIORITY", "KIND", "STATE", "RAN", "NODES", "WHY"], map(_row, found)))
    else:
        print("There is no lease. Ask for one with: batchyard lease request POOL N")
    _show_notes(notes)


@app.command()
def cancel(
    leases: Annotated[list[str], typer.Argument(metavar="LEASE...", show_default=False)],
    inventory: Inventory = None,
    now: Annotated[bool, typer.Option("--now", help="Interrupt running jobs, and queue them again.")] = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """End leases. Each node goes when its jobs have ended."""
    with cluster(inventory) as live:
        from batchyard.leases import requests

        for word in (word for word in leases if not word.isdecimal()):
            raise InputError(f'"{word}" is not the number of a lease; see: batchyard lease list')
        outcome = requests.cancel(live, list(map(int, leases)), now=now, confirm=asking(yes))
    if json or outcome.changed or outcome.failures:
        conclude(live, outcome, json, "cancellation")
    print(f"Cancelled: lease {listed(dict.fromkeys(leases))}.")
    _show_notes(outcome.notes)


def _explained(found: "Explanation") -> Iterator[str]:
    from batchyard.model.sites.policies import GAUGES, shown

    limited = [gauge for gauge in GAUGES if any(gauge in host.limits for host in found.hosts)]

    def load(amounts: Mapping["Gauge", float]) -> str | None:
        return (
            ", ".join(shown(gauge, amounts[gauge]) if gauge in amounts else "-" for gauge in limited)
            if amounts
            else None
        )

    rows = (
        [host.name, host.state, *map(load, (host.owner, host.guests, host.limits)), listed(host.nodes, 3) or None]
        for host in found.hosts
    )
    yield from table(["HOST", "STATE", "OWNER", "GUESTS", "LIMIT", "NODES"], rows)
    yield ""
    yield from (f"{_one_line(host.why)}." for host in found.hosts if host.why)
    for intent in found.actions:
        nodes, lease = listed(intent.nodes, 4), f"lease {intent.lease}" if intent.lease else "no lease"
        what = (
            f"{nodes} ({lease}) to {intent.hosts[0]}"
            if intent.action == "migrate"
            else lease + f" ({nodes})" * bool(nodes)
        )
        takes = f", in about {intent.seconds:.0f} s" if intent.seconds else ""
        yield f"{intent.action:8}{what}{takes}: {_one_line(intent.why)}"
    if not found.actions:
        yield "There is nothing to do."


@app.command()
def explain(inventory: Inventory = None, json: Json = False) -> None:
    """Show the lent hosts' load, and what watch would do now."""
    with cluster(inventory) as live:
        from batchyard.leases.explain import explain

        found = explain(live)
    if json:
        write_json(asdict(found))
    else:
        show(_explained(found))

"""The commands that keep a cluster working: rebuild, move, drain, scale, upgrade and watch."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from batchyard.cli.context import (
    Harmless,
    Inventory,
    Json,
    Yes,
    asking,
    cluster,
    cooperate,
    find_inventory,
    seconds_of,
    write_json,
)
from batchyard.cli.start import conclude
from batchyard.model.errors import InputError

Nodes = Annotated[list[str], typer.Argument(metavar="NODE...", show_default=False)]
Host = Annotated[str, typer.Argument(metavar="HOST", show_default=False)]
Timeout = Annotated[
    str,
    typer.Option(
        "--timeout", "--drain-timeout", help="How long to wait for running jobs: 90s, 2h, 3d.", metavar="TIME"
    ),
]


def rebuild(
    nodes: Annotated[list[str] | None, typer.Argument(metavar="NODE...", show_default=False)] = None,
    fenced: Annotated[
        list[str] | None, typer.Option(help="You know that this host is off: make its nodes elsewhere.", metavar="HOST")
    ] = None,
    inventory: Inventory = None,
    now: Annotated[bool, typer.Option("--now", help="Interrupt running jobs, and queue them again.")] = False,
    keep_disk: Annotated[bool, typer.Option("--keep-disk", help="Keep a copy of the old system disk.")] = False,
    timeout: Timeout = "10m",
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Replace nodes' machines. Names, addresses and volumes stay."""
    with cluster(inventory) as live:
        from batchyard.lifecycle.moves import rebuild_fenced
        from batchyard.lifecycle.rebuild import rebuild

        seconds = seconds_of(timeout, "--timeout")
        if fenced and (nodes or keep_disk):
            raise InputError("--fenced rebuilds all nodes of that host, so it takes no node and no --keep-disk")
        if fenced:
            outcome = rebuild_fenced(live, fenced, confirm=asking(yes))
        else:
            outcome = rebuild(live, nodes or (), confirm=asking(yes), now=now, keep_disk=keep_disk, timeout=seconds)
    conclude(live, outcome, json, "rebuild")


def migrate(
    node: Annotated[str, typer.Argument(metavar="NODE", show_default=False)],
    host: Host,
    inventory: Inventory = None,
    yes: Harmless = False,
    json: Json = False,
) -> None:
    """Move a node to another hypervisor while its jobs run."""
    with cluster(inventory) as live:
        from batchyard.lifecycle import moves

        outcome = moves.migrate(live, node, host)
    conclude(live, outcome, json, "migration")


def evacuate(
    host: Host,
    inventory: Inventory = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let it take new nodes again.")] = False,
    yes: Harmless = False,
    json: Json = False,
) -> None:
    """Move all nodes off a hypervisor, and give it no new ones."""
    with cluster(inventory) as live:
        from batchyard.lifecycle import moves

        outcome = moves.readmit(live, host) if undo else moves.evacuate(live, host)
    if undo and not json:
        print(f"{host} takes new nodes.")
    else:
        conclude(live, outcome, json, "evacuation")


def drain(
    nodes: Nodes,
    inventory: Inventory = None,
    reason: Annotated[str, typer.Option(help="What status and the scheduler show.", metavar="TEXT")] = "",
    wait: Annotated[str, typer.Option(help="Wait this long for running jobs to end.", metavar="TIME")] = "0s",
    json: Json = False,
) -> None:
    """Start no more jobs on workers, until resume."""
    with cluster(inventory) as live:
        from batchyard.lifecycle import hold

        outcome = hold.drain(live, nodes, reason, wait=seconds_of(wait, "--wait"))
    conclude(live, outcome, json, "drain")


def resume(nodes: Nodes, inventory: Inventory = None, json: Json = False) -> None:
    """Let drained workers take jobs again."""
    with cluster(inventory) as live:
        from batchyard.lifecycle import hold

        outcome = hold.resume(live, nodes)
    conclude(live, outcome, json, "resume")


def scale(
    pool: Annotated[str, typer.Argument(metavar="POOL", show_default=False)],
    size: Annotated[int, typer.Argument(metavar="N", show_default=False)],
    inventory: Inventory = None,
    timeout: Timeout = "10m",
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Give an elastic pool N nodes. Idle ones go first."""
    with cluster(inventory) as live:
        from batchyard.lifecycle.scale import scale

        outcome = scale(live, pool, size, confirm=asking(yes), timeout=seconds_of(timeout, "--timeout"))
    conclude(live, outcome, json, "scale")


def upgrade(
    pools: Annotated[list[str] | None, typer.Argument(metavar="[POOL...]", help="With none, all.")] = None,
    inventory: Inventory = None,
    max_unavailable: Annotated[
        str, typer.Option(help="Workers of a pool that may be away at once: 4, or 25%.", metavar="N")
    ] = "1",
    refresh: Annotated[bool, typer.Option("--refresh", help="Bake anew, with today's packages and kernel.")] = False,
    rollback: Annotated[bool, typer.Option("--rollback", help="Return to the previous image.")] = False,
    timeout: Timeout = "10m",
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Roll a new image or size through pools, a canary first."""
    with cluster(inventory) as live:
        from batchyard.lifecycle.upgrade import upgrade

        outcome = upgrade(
            live,
            pools or (),
            confirm=asking(yes),
            max_unavailable=max_unavailable,
            refresh=refresh,
            rollback=rollback,
            timeout=seconds_of(timeout, "--timeout"),
        )
    conclude(live, outcome, json, "upgrade")


def watch(
    inventory: Inventory = None,
    once: Annotated[bool, typer.Option("--once", help="Run one cycle. The next goes on from it.")] = False,
    interval: Annotated[str, typer.Option(help="The pause between cycles.", metavar="TIME")] = "15s",
    metrics: Annotated[str | None, typer.Option(help="Serve Prometheus metrics.", metavar="[HOST:]PORT")] = None,
    metrics_file: Annotated[Path | None, typer.Option(help="Write them after each cycle.", metavar="FILE")] = None,
    yes: Harmless = False,
    json: Annotated[bool, typer.Option("--json", help="With --once, write one JSON document to stdout.")] = False,
) -> None:
    """Start, stop, renew and rebuild workers, as jobs and faults come."""
    cooperate()
    from batchyard.lifecycle.live import LiveCluster
    from batchyard.project.files import read_inventory
    from batchyard.tasks import polls
    from batchyard.watch.loop import Watch

    if json and not once:
        raise InputError("--json needs --once. The log on stderr is JSON in any case.")
    # Longer than a waiting person takes to find the lock free.
    pause, file = max(seconds_of(interval, "--interval"), 0.5), find_inventory(inventory).absolute()
    LiveCluster(read_inventory(file)).close()
    watcher = Watch(file, metrics_file)
    if metrics:
        watcher.metrics.serve(metrics)
    for _ in polls(0 if once else float("inf"), pause):
        cycle = watcher.cycle(last=once)
    if json:
        write_json({key: value for key, value in asdict(cycle).items() if key != "exit_status"})
    sys.exit(cycle.exit_status)

"""The `batchyard` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from batchyard.cli import bench, context, data, host, image, keep, layout, lease, look, run, site, start, survey

app = typer.Typer(
    help="Batch clusters on demand, from declarative recipes.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "init": host.init,
    "doctor": host.doctor,
    "plan": start.plan,
    "up": start.up,
    "verify": start.verify,
    "down": start.down,
    "status": look.status,
    "search": look.search,
    "ssh": look.ssh,
    "exec": look.execute,
    "ssh-config": look.ssh_config,
    "console": look.console,
    "open": look.open_page,
    "rebuild": keep.rebuild,
    "drain": keep.drain,
    "resume": keep.resume,
    "scale": keep.scale,
    "upgrade": keep.upgrade,
    "watch": keep.watch,
    "migrate": keep.migrate,
    "evacuate": keep.evacuate,
    "backup": data.backup,
    "restore": data.restore,
    "probe": survey.probe,
    "report": survey.report,
    "run": run.run,
    "layout": layout.layout,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)
app.add_typer(lease.app, name="lease")
app.add_typer(bench.app, name="bench")
app.add_typer(site.app, name="site")
app.add_typer(image.app, name="image")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"batchyard {version('batchyard')}")
        raise typer.Exit


@app.callback()
def _before_the_command(
    inventory: context.Inventory = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    context.given_before_command[:] = [inventory] if inventory else []


def main() -> None:
    from batchyard.model.errors import BatchyardError

    try:
        app()
    except BatchyardError as error:
        print(error.shown(), file=sys.stderr)
        sys.exit(error.exit_status)

"""The commands that onboard a site."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard.cli.context import Harmless, Inventory, Json, cooperate, find_inventory, named_inventory, write_json
from batchyard.cli.display import show, table
from batchyard.cli.start import conclude_checks
from batchyard.model.errors import InputError

if TYPE_CHECKING:
    from batchyard.project.files import Project

app = typer.Typer(help="Describe, prepare and test a site.", no_args_is_help=True, rich_markup_mode=None)
SiteName = Annotated[str, typer.Argument(metavar="SITE", show_default=False)]


def _inventory(given: Path | None) -> Path | None:
    """A site needs none."""
    return (
        find_inventory(given) if named_inventory(given) or len([*Path("inventories").glob("[!._]*.py")]) == 1 else None
    )


def _project(given: Path | None) -> "Project":
    cooperate()
    from batchyard.project.files import Project

    if not (inventory := _inventory(given)) and not Path("inventories").is_dir():
        raise InputError("there is no project here. Go to its folder, or make one with: batchyard init DIR")
    return Project((inventory or Path("inventories/none.py")).absolute())


@app.command()
def init(
    provider: Annotated[
        str, typer.Argument(metavar="PROVIDER", help="libvirt, static, ec2, openstack, opennebula, lab or containers.")
    ],
    name: Annotated[str, typer.Argument(metavar="NAME", show_default=False)],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE...]", help="Keys of the file. A URI alone is a hypervisor."),
    ] = None,
    uri: Annotated[list[str] | None, typer.Option("--uri", help="The same as uri=URI.", metavar="URI")] = None,
    inventory: Inventory = None,
) -> None:
    """Write a site file, with what the site says of itself."""
    project = _project(inventory)
    from batchyard.model.schema import shown_path
    from batchyard.onboarding.describe import init_site

    file, fault = init_site(project, provider, name, [*(settings or ()), *(f"uri={each}" for each in uri or ())])
    show([f"wrote {shown_path(file)}:", *(f"  {row}" for row in file.read_text().splitlines())])
    show([f"Complete it first: {fault}"] if fault else [])
    print(f"Next: batchyard site check {name}")


@app.command()
def check(site: SiteName, inventory: Inventory = None, json: Json = False) -> None:
    """Test a site: ask it, then boot one machine, look inside, and delete it."""
    project = _project(inventory)
    from batchyard.cli.display import progress_display
    from batchyard.lifecycle.live import LiveCluster
    from batchyard.onboarding.check import check_site
    from batchyard.project.files import read_inventory
    from batchyard.tasks import unwinding_on_interrupt

    project.site(site)
    with progress_display() as progress, ExitStack() as stack:
        live = None
        if file := _inventory(inventory):
            cluster = read_inventory(file)
            if site in (cluster.site, *(pool.site for pool in cluster.pools)) and (
                project.admin_keys() or project.site(site).embedded
            ):
                live = stack.enter_context(LiveCluster(cluster, progress))
        verdicts, flows = unwinding_on_interrupt(
            lambda: check_site(project, site, progress, live), "Interrupted; deleting what was made."
        )
    if flows and not json:
        rows = table(["FROM", "TO", "PORTS", "FOR"], map(list, flows))
        show(["The site's firewall must allow these, and all between the nodes:", *(f"  {row}" for row in rows), ""])
    conclude_checks(verdicts, json, flows=[flow._asdict() for flow in flows])


@app.command()
def prepare(
    site: SiteName,
    dry: Annotated[bool, typer.Option("--dry", help="Only show what would change.")] = False,
    yes: Harmless = False,
    inventory: Inventory = None,
    json: Json = False,
) -> None:
    """Make hypervisors of a site's hosts."""
    project = _project(inventory)
    from batchyard.cli.display import progress_display
    from batchyard.lifecycle import report
    from batchyard.onboarding.prepare import prepare_site

    with progress_display() as progress:
        outcome = prepare_site(project, site, progress, dry=dry)
    if json:
        write_json(outcome.to_json())
    show(report.change_lines(outcome), sys.stderr if json else None)
    show(report.problem_lines(outcome), sys.stderr)
    if not (outcome.failures or (dry and outcome.changed)):
        done = "is prepared" if outcome.changed else "was prepared already"
        print(f"{site} {done}. Next: batchyard site check {site}", file=sys.stderr if json else None)
    raise typer.Exit(outcome.exit_status)

"""The commands for the image cache."""

import time
from dataclasses import asdict
from typing import Annotated

import typer

from batchyard.cli.context import Inventory, Json, Yes, asking, cluster, cooperate, write_json
from batchyard.cli.display import show, table

app = typer.Typer(help="List, build and prune baked images.", no_args_is_help=True, rich_markup_mode=None)


@app.command("list")
def list_images(inventory: Inventory = None, json: Json = False) -> None:
    """Show the cached images."""
    cooperate()
    from batchyard.images import cache
    from batchyard.model.schema import shown_size

    entries = cache.entries()
    if json:
        write_json({"images": [asdict(entry) for entry in entries]})
        return
    rows = (
        [
            entry.key,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.created)),
            shown_size(entry.size),
            entry.description,
        ]
        for entry in entries
    )
    show(table(["IMAGE", "BAKED", "SIZE", "CONTENT"], rows))


@app.command()
def build(inventory: Inventory = None, json: Json = False) -> None:
    """Bake the images that the inventory needs, and make no machine."""
    with cluster(inventory) as live:
        from batchyard.lifecycle import images

        pools = {label: settled.current.key for label, settled in images.settle(live, live.members).items()}
    if json:
        write_json({"images": [{"pool": pool, "key": key} for pool, key in pools.items()]})
    else:
        show(table(["POOL", "IMAGE"], pools.items()))


@app.command()
def prune(
    inventory: Inventory = None,
    everything: Annotated[bool, typer.Option("--all", help="Also those that the inventory would use next.")] = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Delete the images that neither this inventory nor its machines use."""
    with cluster(inventory) as live:
        from batchyard.lifecycle.prune import prune

        deleted = prune(live, asking(yes), everything=everything)
    if json:
        write_json({"deleted": deleted})
    else:
        print(f"Deleted {', '.join(deleted)}." if deleted else "No image is unused.")

"""Deletes images that are no longer needed, from the cache and from the site."""

from batchyard.images import cache
from batchyard.lifecycle.images import order_of
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.up import Confirm


def prune(live: LiveCluster, confirm: Confirm, *, everything: bool = False) -> list[str]:
    """A machine never depends on the cache, and the site keeps its copy of every image that one of them uses."""
    keep = {machine.tags.image for machine in live.observation.machines.values()}
    if (record := live.observation.record) and not everything:
        keep |= record.image_keys
    for node in live.members:
        if not everything or node in live.observation.machines:
            keep.update(order_of(live, node).keys)
    cached = {entry.key: entry.description for entry in cache.entries() if entry.key not in keep}
    unused = {provider: provider.unused_images() - keep for provider in live.sites.answering}
    at_site = set[str]().union(*unused.values())
    doomed = dict.fromkeys(sorted(at_site), "the site's copy") | cached
    if doomed:
        confirm("\n".join(["This deletes the images:", *(f"  {key}  {text}" for key, text in doomed.items())]))
        cache.delete(cached)
        for provider, keys in unused.items():
            provider.delete_images(keys)
    return list(doomed)

"""Which image each pool's new machines get. The record holds that, so all operators and `watch` agree."""

import time
from collections.abc import Collection, Mapping
from typing import Any

from batchyard.images.bakery import Bakery, files_of
from batchyard.images.order import Order, check_vendor_image
from batchyard.lifecycle import snapshots
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import BatchyardError, InputError
from batchyard.model.site import SiteImage, VendorImage
from batchyard.model.sites.cloud import CloudImage
from batchyard.providers.cloud.provider import Cloud
from batchyard.providers.protocol import Image, Provider
from batchyard.providers.stored import Baked, PoolImages
from batchyard.tasks import each


def bakes(live: LiveCluster, node: str) -> bool:
    profile = live.blueprint.slots[node]
    return profile.site.bake and isinstance(profile.vendor_image, CloudImage | None)


def builds_here(live: LiveCluster, node: str) -> bool:
    """Whether the node's builds are made in a container on the controller, and not on the node."""
    return bakes(live, node) and not live.blueprint.slots[node].vendor_image


def check_origin(provider: Provider[Any], origin: SiteImage) -> str:
    """Refuse an image that cannot boot, or say what it is."""
    if isinstance(origin, VendorImage):
        check_vendor_image(origin)
        return f"{origin.path.name} has its checksum"
    if isinstance(origin, CloudImage) and isinstance(provider, Cloud):
        return provider.require_image(origin.id)
    return origin.os


def label_of(live: LiveCluster, node: str) -> str:
    """Nodes of one label share an image. That is their pool, but the head has one of its own."""
    profile = live.blueprint.slots[node]
    return node if profile.is_head and profile.pool.count[1] > 1 else profile.pool.name


def sample_of(live: LiveCluster, label: str) -> str:
    """A slot of the label's pool."""
    return label if label == live.head else f"{label}-1"


def by_label(live: LiveCluster, nodes: Collection[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for node in nodes:
        groups.setdefault(label_of(live, node), []).append(node)
    return groups


def recorded(live: LiveCluster, node: str) -> PoolImages | None:
    return record.images.get(label_of(live, node)) if (record := live.observation.record) else None


def order_of(live: LiveCluster, node: str, edition: str | None = None) -> Order:
    profile, known = live.blueprint.slots[node], recorded(live, node)
    install = live.declared(node).install_phase() if bakes(live, node) else None
    edition = (known.current.edition if known else "") if edition is None else edition
    return Order(profile.system, profile.vendor_image, install, label_of(live, node), edition)


def wanted_key(live: LiveCluster, node: str) -> str:
    key, known = order_of(live, node).keys[-1], recorded(live, node)
    return known.current.key if known and known.rejected == key else key


def is_at_hand(live: LiveCluster, label: str, baked: Baked) -> bool:
    image, provider = files_of(baked), live.sites.of(sample_of(live, label))
    if image.origin:
        return provider.holds(image)
    files = [image.disk, image.kernel, image.initrd] if image.disk else image.layers
    return all(file.exists() for file in files if file) or provider.holds(image)


def needs_baking(live: LiveCluster, node: str) -> bool:
    known = recorded(live, node)
    return not (
        known and known.current.key == wanted_key(live, node) and is_at_hand(live, label_of(live, node), known.current)
    )


def settle(live: LiveCluster, nodes: Collection[str], edition: str | None = None) -> dict[str, PoolImages]:
    """What the record should say of these nodes' images, once those that are lacking have been baked here."""
    bakery, groups, now = Bakery(live.lab, live.progress), by_label(live, nodes), time.time()

    def one(group: list[str]) -> PoolImages:
        first, *others = group
        order, known = order_of(live, first, edition), recorded(live, first)
        for node in others:
            if order_of(live, node, edition).keys != order.keys:
                raise InputError(
                    f"{first} and {node} differ in their install phase, which must not use a name or address"
                )
        provider, pool = live.sites.of(first), live.blueprint.slots[first].pool
        size = pool.disk if provider.needs_disk else None

        def make() -> Baked:
            if isinstance(provider, Cloud):
                return snapshots.image(provider, order, pool, live.topology.admin_keys, bakery)
            return bakery.image(order, size)

        if known and known.rejected == order.keys[-1]:
            if not is_at_hand(live, order.label, known.current):
                raise BatchyardError(
                    f"{order.label} was rolled back to the image {known.current.key}, which is gone.\n"
                    "Bake a new one with: batchyard upgrade --refresh"
                )
            return known
        if known and known.current.key == order.keys[-1]:
            if known.current.disk == order.disk_name(size) and is_at_hand(live, order.label, known.current):
                return known
            return known.model_copy(update={"current": make()})
        previous = (known.previous if known.on_trial else known.current) if known else None
        return PoolImages(current=make(), previous=previous, since=now)

    return dict(zip(groups, each(groups.values(), one), strict=True))


def have_ready(live: LiveCluster, nodes: Collection[str]) -> None:
    """Bake and record before machines are destroyed, so that a bake that fails costs none."""
    live.amend(images=live.record.images | settle(live, nodes))


def are_alike(one: Baked, other: Baked) -> bool:
    """Whether the same inventory can run on either."""
    return (one.system, bool(one.layers)) == (other.system, bool(other.layers))


def to_boot(live: LiveCluster, settled: Mapping[str, PoolImages], *, upgrading: bool = False) -> dict[str, Image]:
    """By label. An image on trial is for the upgrade's canary alone."""

    def choose(label: str, images: PoolImages) -> Baked:
        proven = images.previous if images.on_trial and not upgrading else None
        return (
            proven
            if proven and are_alike(proven, images.current) and is_at_hand(live, label, proven)
            else images.current
        )

    return {label: files_of(choose(label, images)) for label, images in settled.items()}


def outdated(live: LiveCluster, nodes: Collection[str]) -> dict[str, str]:
    """The machines that differ from what a new one would be, and how."""
    found = {}
    for group in by_label(live, [node for node in nodes if node in live.observation.machines]).values():
        key, profile = wanted_key(live, group[0]), live.blueprint.slots[group[0]]
        for node in group:
            tags = live.observation.machines[node].tags
            differences = {
                "image": tags.image != key,
                "size": not profile.site.borrows
                and (tags.cpus, tags.memory) != (profile.pool.cpus, profile.pool.memory),
                "number of GPUs": tags.gpus != profile.pool.gpus,
                "network": tags.wiring != profile.site.wiring,
                "volumes": not profile.volumes.keys() <= set(tags.volumes),
            }
            if any(differences.values()):
                found[node] = " and ".join(what for what, differs in differences.items() if differs)
    return found

"""The images that an upgrade goes to: newly baked ones with their changes of version, or the previous ones."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from batchyard.images import versions
from batchyard.images.bakery import files_of
from batchyard.images.versions import VersionChange
from batchyard.lifecycle import images
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.providers.stored import PoolImages
from batchyard.tasks import blocking

_SAME_DAY = 86400


@dataclass
class Upgraded(Outcome):
    versions: dict[str, list[VersionChange]] = field(default_factory=dict)  # by pool

    def to_json(self) -> dict[str, object]:
        rows = [{"pool": pool, **change._asdict()} for pool, changes in self.versions.items() for change in changes]
        return super().to_json() | {"versions": rows}


def baked(live: LiveCluster, samples: list[str], refresh: bool, outcome: Upgraded) -> dict[str, PoolImages]:
    edition = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()) if refresh else None
    if refresh and _is_amid_a_refresh(live, samples):
        outcome.notes.append("A refresh of today was unfinished, so this one went on with its images.")
        edition = None
    if vendors := [
        images.label_of(live, node) for node in samples if refresh and live.blueprint.slots[node].vendor_image
    ]:
        outcome.notes.append(
            f"A vendor's image is not baked. For {listed(vendors)}, name a newer one in the site file."
        )
    for node in samples:
        live.declared(node)
    if lacking := live.supplies.lacking:
        raise InputError("\n".join(lacking))
    targets = images.settle(live, samples, edition)
    for node in samples:
        label, known = images.label_of(live, node), images.recorded(live, node)
        if known and targets[label].current.key != known.current.key:
            targets[label] = targets[label].model_copy(update={"on_trial": True})
            outcome.versions |= _version_changes(live, label, targets[label])
    return targets


def _is_amid_a_refresh(live: LiveCluster, samples: list[str]) -> bool:
    """Past its canary. One that failed there wants a new bake."""
    known = [found for node in samples if (found := images.recorded(live, node)) and found.current.edition]
    recent = [found for found in known if found.previous and time.time() - found.current.at < _SAME_DAY]
    old = {found.previous.key for found in recent if found.previous and found.previous.edition != found.current.edition}
    in_use = {machine.tags.image for machine in live.observation.machines.values()}
    return bool(old & in_use) and any(not found.on_trial and found.current.key in in_use for found in recent)


def _version_changes(live: LiveCluster, label: str, target: PoolImages) -> dict[str, list[VersionChange]]:
    """Against a node that runs the old image or, with none, against that image."""
    if not (target.current.layers and target.previous and target.previous.layers):
        return {}
    new, old = blocking(versions.in_layers, files_of(target.current).layers), None
    machines, slots = live.observation.machines, live.blueprint.slots
    own = [node for node in live.running if node in slots and images.label_of(live, node) == label]
    for node in [node for node in own if machines[node].tags.image == target.previous.key][:3]:
        with suppress(BatchyardError):
            old = old or versions.on_node(live.link(node))
    if not old and all(layer.exists() for layer in files_of(target.previous).layers):
        old = blocking(versions.in_layers, files_of(target.previous).layers)
    if old and not images.bakes(live, images.sample_of(live, label)):  # the others are installed after the boot
        old = {name: version for name, version in old.items() if name in new}
    return {label: versions.differences(old, new)} if old else {}


def rolled_back(live: LiveCluster, samples: list[str], named: Collection[str]) -> dict[str, PoolImages]:
    """With no pool named, those whose image changed last. Rolling back twice finishes the first time."""
    known = {node: found for node in samples if (found := images.recorded(live, node))}
    last = max((found.since for found in known.values() if found.previous or found.rolled_back), default=None)
    targets = {}
    for node, found in known.items():
        label = images.label_of(live, node)
        if not (named or found.since == last):
            continue
        if previous := found.previous:
            if not images.are_alike(previous, found.current):
                raise InputError(
                    f"{label} ran {previous.system} before. Name that image in the inventory, and run upgrade"
                )
            if not images.is_at_hand(live, label, previous):
                raise BatchyardError(
                    f"the previous image of {label}, {previous.key}, is neither at the site nor in the cache"
                )
            declared = images.order_of(live, node, previous.edition).keys[-1]
            rejected = "" if declared == previous.key else declared
            targets[label] = PoolImages(current=previous, rejected=rejected, rolled_back=True, since=found.since)
        elif found.rolled_back:
            targets[label] = found
    if not targets:
        raise InputError(f"{listed(named) or live.name} has had no other image, so there is nothing to roll back to")
    return targets

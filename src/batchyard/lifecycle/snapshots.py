"""Bakes a cloud's image: boots the vendor's, converges the install phase as on any naked node, and keeps the disk."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from batchyard.converge.target import Target
from batchyard.images.bakery import Bakery
from batchyard.images.order import SCRIPTS, Order
from batchyard.lifecycle.scratch import clear, log_in, scratch_cluster, scratch_machine
from batchyard.model.cluster import Pool
from batchyard.model.errors import BatchyardError
from batchyard.model.sites.cloud import CloudImage
from batchyard.providers.choose import provider_for
from batchyard.providers.cloud.provider import Cloud
from batchyard.providers.protocol import Image, Shape
from batchyard.providers.stored import Baked
from batchyard.tasks import Semaphore, polls

_BUILDER = "builder-0"
_FORGET = "cloud-init clean --logs\nrm -f /etc/batchyard/volumes\n"
_one_at_a_time = Semaphore()  # each builder takes a public address, and quotas of those are small


def _cluster(cloud: Cloud[Any]) -> str:
    return f"{cloud.cluster}-bake"


def image(cloud: Cloud[Any], order: Order, pool: Pool, keys: Sequence[str], bakery: Bakery) -> Baked:
    assert isinstance(order.vendor, CloudImage)
    base = Baked(key=order.keys[-1], system=order.system.name, origin=order.vendor.id)
    if len(order.keys) == 1:
        return base
    with _one_at_a_time:
        origin = cloud.captured().get(base.key) or _bake(cloud, order, pool, keys, bakery, base)
    return base.model_copy(update={"origin": origin, "at": time.time()})


def _bake(cloud: Cloud[Any], order: Order, pool: Pool, keys: Sequence[str], bakery: Bakery, base: Baked) -> str:
    assert order.install
    progress, subject = cloud.means.progress, f"image for {order.label}"
    shape = Shape(_BUILDER, "", pool.cpus, pool.memory, pool.disk)
    progress.step(subject, "booting a machine to bake it on; this happens once")
    with (
        scratch_cluster(cloud.site, _cluster(cloud), replace(cloud.means, head=_BUILDER)) as builder,
        scratch_machine(builder, shape, Image(order.keys[0], system=base.system, origin=base.origin), keys) as machine,
    ):
        assert isinstance(builder, Cloud)
        target = Target(log_in(builder, machine, own_system=True), order.system, own_sources=True)
        progress.step(subject, "installing")
        bakery.install(target, order.install, target)
        target.link.script(f"{_FORGET}{(SCRIPTS / 'seal.sh').read_text()}\nsync", "be sealed")
        target.link.close()
        builder.shut_down(_BUILDER)
        if not any(builder.state(_BUILDER) == "stopped" for _ in polls(cloud.site.boot_timeout, 2)):
            raise BatchyardError(f"the machine that baked the {subject} did not shut down")
        progress.step(subject, "taking its snapshot")
        origin = builder.capture(_BUILDER, base.key, cloud.cluster)
    progress.step(subject, "done", last=True)
    return origin


def clear_builders(providers: Iterable[object]) -> None:
    """One that a killed run has left would cost money for ever."""
    for cloud in providers:
        if isinstance(cloud, Cloud):
            clear(builder := provider_for(cloud.site, _cluster(cloud), cloud.means))
            builder.close()

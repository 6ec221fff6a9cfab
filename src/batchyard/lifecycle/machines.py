"""Bakes images, and makes, starts and removes the machines that a decision names."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from batchyard.images.bakery import Bakery
from batchyard.lifecycle.decide import Decision, order_of
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.errors import BatchyardError, InputError
from batchyard.providers.protocol import Image
from batchyard.tasks import Semaphore, Task, each, polls

POWER_OFF_SECONDS = 90
_STARTING_AT_ONCE = 8


def bake(live: LiveCluster, nodes: Collection[str]) -> dict[str, Image]:
    """Each node's image. Nodes of one pool share one."""
    bakery = Bakery(live.lab, live.progress)
    orders = {node: order_of(live, node) for node in nodes}
    first: dict[object, str] = {}
    for node, order in orders.items():
        if orders[other := first.setdefault(live.blueprint.slots[node], node)].keys != order.keys:
            raise InputError(f"{other} and {node} differ in their install phase, which must not use a name or address")

    def image(node: str) -> Image:
        return bakery.image(orders[node], live.blueprint.slots[node].pool.disk if live.provider.needs_disk else None)

    images = dict(zip(first, each(first.values(), image), strict=True))
    return {node: images[live.blueprint.slots[node]] for node in nodes}


def power_on(live: LiveCluster, decision: Decision, images: dict[str, Image]) -> dict[str, Task[None]]:
    """Begin to make or start each machine, the head first."""
    record = live.wanted_record()
    if not (decision.create or decision.start or record != live.observation.record):
        return {}
    live.provider.open(live.progress)
    machines = dict(live.observation.machines)
    live.look(
        replace(live.observation, record=live.provider.claim(record, list(decision.create.values())), machines=machines)
    )
    turns = Semaphore(_STARTING_AT_ONCE)

    def begin(node: str) -> Task[None]:
        def work() -> None:
            with turns:
                live.progress.step(node, "booting")
                if shape := decision.create.get(node):
                    machines[node] = live.provider.create(shape, images[node], live.topology.admin_keys)
                else:
                    live.provider.start(node)
                    machines[node] = replace(machines[node], state="running")

        return Task(work)

    return {node: begin(node) for node in decision.nodes if node in decision.create or node in decision.start}


def remove(live: LiveCluster, nodes: Collection[str]) -> None:
    """Destroy machines. One with volumes is shut down first, so that all it wrote is on them."""

    def shut_down(node: str) -> None:
        machine = live.observation.machines.get(node)
        if not (machine and machine.tags.volumes and machine.state == "running"):
            return
        live.progress.step(node, "shutting down")
        try:
            link, seconds = live.link(node), POWER_OFF_SECONDS
            link.script("sync; systemctl --no-block start poweroff.target", "shut down")
        except BatchyardError:
            seconds = 15
            with suppress(BatchyardError):
                live.provider.shut_down(node)
        if not any(live.provider.state(node) != "running" for _ in polls(seconds, 0.1)):
            live.progress.say(f"{node} did not shut down in {seconds} s, so its power is cut.")

    each(nodes, shut_down)
    live.provider.destroy(nodes)
    for node in nodes:
        live.progress.step(node, "destroyed", last=True)

"""A machine for one piece of work, which is deleted afterwards, whatever happens."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from batchyard.lifecycle.addresses import addresses_at, subnet_at
from batchyard.lifecycle.lock import Lock
from batchyard.model.errors import BatchyardError, InputError
from batchyard.model.site import Site
from batchyard.providers.boot import await_boot
from batchyard.providers.choose import provider_for
from batchyard.providers.protocol import Image, Machine, Means, Provider, Shape
from batchyard.providers.stored import Record
from batchyard.ssh.link import Link
from batchyard.tasks import Task


def clear(provider: Provider[Any]) -> None:
    """All of a scratch cluster."""
    if (seen := provider.observe()).record:
        provider.open(provider.means.progress)
        provider.destroy([*seen.machines, *seen.unknown])
        provider.release(delete_data=True)


@contextmanager
def scratch_cluster(site: Site, name: str, means: Means) -> Iterator[Provider[Any]]:
    """Its name is always the same, so what a killed run has left goes first."""
    provider = provider_for(site, name, means)
    lock = Lock(provider.locks, name, means.progress)
    try:
        lock.take("try a machine")
        clear(provider)
        try:
            yield provider
        finally:
            clear(provider)
    finally:
        lock.release()
        provider.close()


def placed(provider: Provider[Any], shape: Shape) -> tuple[Record, Shape]:
    """The record with an address for the machine, once the site is known to have room for it."""
    seen = provider.observe()
    subnet = subnet_at(provider, seen, seen.record.subnet if seen.record else None)
    for other, taken in seen.other_subnets.items():
        if taken.overlaps(subnet):
            raise InputError(f"the cluster {other} has the subnet {taken}; run this with that cluster's inventory")
    record = seen.record or Record(
        cluster=provider.cluster, cluster_id=str(uuid.uuid4()), head=shape.node, subnet=subnet
    )
    others = [address for node, address in record.addresses.items() if node != shape.node]
    given = addresses_at(
        provider, replace(seen, taken=seen.taken.union(others)), subnet, [shape.node], record.addresses
    )
    provider.check([shape := replace(shape, address=given[shape.node])], [])
    return record.model_copy(update={"addresses": record.addresses | given}), shape


@contextmanager
def scratch_machine(provider: Provider[Any], shape: Shape, image: Image, keys: Sequence[str]) -> Iterator[Machine]:
    """In the provider's cluster, which is made if there is none. The caller holds its lock."""
    record, shape = placed(provider, shape)
    node, progress = shape.node, provider.means.progress

    def make() -> Machine:
        provider.open(progress)
        address = provider.claim(record, [shape]).addresses[node]
        return provider.create(replace(shape, address=address), image, keys)

    making = Task(make)  # an interruption must not cut a request short, or the machine might come after its deletion
    try:
        yield making.result()
    finally:
        making.wait()
        progress.step(node, "deleting")
        provider.destroy([node])
        with suppress(BatchyardError):
            if (left := provider.observe().record) and left.head != node:
                addresses = {name: address for name, address in left.addresses.items() if name != node}
                provider.claim(left.model_copy(update={"addresses": addresses}), [])
        progress.step(node, "deleted", last=True)


def log_in(provider: Provider[Any], machine: Machine, *, own_system: bool) -> Link:
    def link(host_key: str) -> Link:
        return Link(machine.tags.node, machine.tags.address, host_key, provider.gateway, provider.means.login.signer)

    first = link(machine.tags.host_key)
    try:
        return link(await_boot(first, provider, machine.tags, own_system=own_system, is_new=True).host_key)
    finally:
        first.close()

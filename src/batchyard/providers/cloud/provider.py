"""A provider on a cloud's calls. What is ours has the cluster's id as a label, from the request that made it."""

import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from ipaddress import IPv4Network
from typing import TypeVar

from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.model.schema import GIB, shown_size
from batchyard.model.view import TUNNEL_PORT
from batchyard.providers.cloud.calls import C, Calls
from batchyard.providers.cloud.door import ThroughHead
from batchyard.providers.cloud.things import (
    IMAGE,
    NODE,
    OWNER,
    PREFIX,
    VOLUME,
    Flavour,
    Instance,
    Launch,
    LostReplyError,
    Port,
    QuotaError,
    Rule,
    Volume,
    choose_flavour,
    labels_of,
    tags_of,
)
from batchyard.providers.notes import NoteLock, Notes
from batchyard.providers.protocol import Image, Machine, MachineState, Means, Observation, Shape
from batchyard.providers.seed import Seed
from batchyard.providers.stored import Record, Tags
from batchyard.ssh.first_contact import PROVISIONAL_FILES
from batchyard.ssh.gateway import Bastion
from batchyard.ssh.keys import KeyPair, is_lasting
from batchyard.tasks import Semaphore, Task, each, polls

LAG_SECONDS = 30  # for which a list may lack what has been made
_AT_ONCE = 8
_CLUSTER = f"{PREFIX}cluster"
T = TypeVar("T")


def surely(make: Callable[[], T], find: Callable[[], T | None]) -> T:
    """After a lost reply, look for the thing before asking for it again."""
    try:
        return make()
    except LostReplyError:
        return next((found for _ in polls(LAG_SECONDS, 1) if (found := find())), None) or make()


def _is_unfinished(machine: Machine) -> bool:
    return machine.state == "running" and bool(machine.tags.volumes) and not is_lasting(machine.tags.host_key)


class Cloud(Calls[C]):
    def __init__(self, cluster: str, site: C, means: Means, notes: Notes) -> None:
        super().__init__(cluster, site, means)
        self.notes, self.locks = notes, NoteLock(notes)
        if site.gateway:
            self.gateway = Bastion(site.gateway)
        elif site.is_public:
            self.gateway = ThroughHead(self._head, means.login)
        self._record: Record | None = None
        self._instances: dict[str, Instance] = {}
        self._ports: dict[str, Port] = {}
        self._fresh: dict[str, tuple[Instance, float]] = {}  # as this process has just left them
        self._reserved: dict[str, float] = {}  # and when it made each port
        self._gone: set[str] = set()
        self._writing = Semaphore()

    def _head(self) -> tuple[Tags, str]:
        head = self._record.head if self._record else ""
        if head not in self._instances or not (public := head in self._ports and self._ports[head].public):
            raise OSError(f"the way there is through {head or 'the head'}, which has no public address now")
        return tags_of(self._instances[head]), public

    @property
    def _owner(self) -> str:
        assert self._record
        return self._record.cluster_id

    def _labels(self, node: str) -> dict[str, str]:
        return {OWNER: self._owner, _CLUSTER: self.cluster, NODE: node}

    @cached_property
    def _subnet(self) -> IPv4Network:
        return self.subnet()

    @cached_property
    def _flavours(self) -> Sequence[Flavour] | None:
        return self.flavours()

    def _flavour(self, shape: Shape) -> Flavour:
        if self._flavours is None:
            return Flavour("", "", shape.cpus, shape.memory)
        return choose_flavour(shape, self._flavours, self.site.flavours, self.site.source.at("flavours"))

    def examinations(self) -> Mapping[str, Callable[[], str]]:
        def quota() -> str:
            room = self.room()
            counts = {"machines": room.instances, "cores": room.cpus, "public addresses": room.public_addresses}
            sizes = {"of memory": room.memory, "of volumes": room.storage}
            left = [f"{count} {what}" for what, count in counts.items() if count is not None]
            left += [f"{shown_size(size)} {what}" for what, size in sizes.items() if size is not None]
            return f"left: {', '.join(left)}" if left else "the cloud shows no limit"

        return {
            "credentials": self.identity,
            "quota": quota,
            "network": lambda: f"{self.site.network} is {self._subnet}",
        }

    def require_image(self, image: str) -> str:
        if not (name := self.image_name(image)):
            raise InputError(f'{self.site.source.at("images")}: the cloud has no image "{image}" that can boot')
        return name

    def _list(self) -> dict[str, Instance]:
        """With what this process has done, which the cloud may not show yet."""
        found = {each.labels[NODE]: each for each in self.instances(self._owner) if each.id not in self._gone}
        for node, (known, since) in list(self._fresh.items()):
            shown = found.get(node)
            if (shown and known.labels.items() <= shown.labels.items()) or time.monotonic() - since > LAG_SECONDS:
                del self._fresh[node]
            else:
                found[node] = replace(shown, labels=known.labels) if shown else known
        self._instances = found
        return found

    def _remember(self, instance: Instance) -> None:
        node = instance.labels[NODE]
        self._instances[node], self._fresh[node] = instance, (instance, time.monotonic())

    def observe(self) -> Observation:
        if not (record := self.notes.record()):
            return Observation()
        self._record, asking = record, Task(lambda: self.ports(record.cluster_id))
        instances = self._list()
        since = time.monotonic() - LAG_SECONDS
        fresh = {node: port for node, port in self._ports.items() if self._reserved.get(node, since) > since}
        self._ports = fresh | {port.node: port for port in asking.result() if port.id not in self._gone}
        machines, unknown = {}, {}
        for node, instance in instances.items():
            if instance.state == "changing":
                unknown[node] = f"the cloud shows its instance {instance.id} as neither running nor off"
            else:
                machines[node] = Machine(tags_of(instance), instance.state, instance.host)
        for port in asking.result():
            if port.instance and port.instance not in self._gone and port.node not in instances:
                unknown[port.node] = f"its address is held by {port.instance}, which the cloud does not list yet"
        return Observation(record, machines, unknown=unknown, untidy=any(map(_is_unfinished, machines.values())))

    def free_subnet(self, taken: Collection[IPv4Network]) -> IPv4Network:
        return self._subnet

    def check(self, create: Sequence[Shape], start: Collection[str]) -> None:
        if self._record and self._instances and self._record.subnet != self._subnet:
            raise InputError(
                f"{self.site.source.at('network')}: {self.cluster} runs on {self._record.subnet}; "
                "to change that, first run: batchyard down"
            )
        flavours = [self._flavour(shape) for shape in create if shape.node not in self._instances]
        for shape in create:
            self._flavour(shape)
        if not flavours:
            return
        room, made = self.room(), self._record.sizes if self._record else {}
        storage = sum(size for s in create for name, size in s.volumes.items() if f"{s.node}.{name}" not in made)
        public = self.site.is_public and not any(port.public for port in self._ports.values())
        needs: list[tuple[str, int, int | None, Callable[[int], str]]] = [
            ("machines", len(flavours), room.instances, str),
            ("cores", sum(flavour.cpus for flavour in flavours), room.cpus, str),
            ("memory", sum(flavour.memory for flavour in flavours), room.memory, shown_size),
            ("volumes", storage, room.storage, shown_size),
            ("public addresses", int(public), room.public_addresses, str),
        ]
        for what, needed, left, shown in needs:
            if needed and left is not None and needed > left:
                raise QuotaError(
                    f'the quota of {what} at "{self.site.name}" has {shown(max(left, 0))} left, and '
                    f"{listed((shape.node for shape in create), 4)} would need {shown(needed)}; "
                    "free some or ask for more"
                )

    def _rules(self, record: Record) -> list[Rule]:
        rules = [Rule("tcp", 22, source) for source in self.site.ssh_from or [record.subnet]]
        rules += [Rule("all", None, subnet) for subnet in record.neighbours]
        # WireGuard answers nobody who lacks a key.
        return rules + [Rule("udp", TUNNEL_PORT, IPv4Network("0.0.0.0/0"))] * bool(record.away)

    def _store(self, record: Record, used: Sequence[str] = ()) -> Record:
        """The caller's copy of the record may not know yet which volumes are in use."""
        with self._writing:
            known = self._record.used if self._record else ()
            self._record = self.notes.store(record.model_copy(update={"used": (*known, *used)}))
            return self._record

    def claim(self, record: Record, create: Sequence[Shape]) -> Record:
        volumes = [f"{shape.node}.{name}" for shape in create for name in shape.volumes]
        record = self._store(record.owning(["network"] * bool(create), volumes))
        if not record.disks:
            return record
        self.secure(record.cluster_id, self._rules(record))
        unneeded = [port for node, port in self._ports.items() if node not in {*record.addresses, *self._instances}]
        each(unneeded, self._drop_port, _AT_ONCE)
        each([shape.node for shape in create], self._reserve, _AT_ONCE)
        given = {shape.node: self._ports[shape.node].address for shape in create}
        endpoint = self._ports[record.head].public if record.head in self._ports else None
        if not given.items() <= record.addresses.items() or endpoint != record.endpoint:
            # A node with no port yet has only a guess, which may be what another has now been given.
            used = {port.address for port in self._ports.values()}
            kept = {node: at for node, at in record.addresses.items() if node in self._ports or at not in used}
            record = self._store(record.model_copy(update={"addresses": kept | given, "endpoint": endpoint}))
        return record

    def _drop_port(self, port: Port) -> None:
        self.delete_port(port)
        self._gone.add(port.id)
        self._ports.pop(port.node, None)

    def _reserve(self, node: str) -> None:
        assert self._record
        if not (port := self._ports.get(node)):
            port = self._ports[node] = surely(
                lambda: self.add_port(self._owner, node, self._labels(node)),
                lambda: next((port for port in self.ports(self._owner) if port.node == node), None),
            )
            self._reserved[node] = time.monotonic()
        if node == self._record.head and self.site.is_public and not port.public:
            self._ports[node] = replace(port, public=self.publish(self._owner, port, self._labels(node)))

    def _volumes_of(self, node: str) -> dict[str, Volume]:
        return {volume.name: volume for volume in reversed(self.volumes(self._owner)) if volume.node == node}

    def _volume(self, node: str, name: str, size: int) -> Volume:
        labels = self._labels(node) | {VOLUME: name}
        return surely(
            lambda: self.add_volume(f"{self.cluster}-{node}.{name}", -(-size // GIB) * GIB, labels),
            lambda: self._volumes_of(node).get(name),
        )

    def holds(self, image: Image) -> bool:
        return bool(image.origin and self.image_name(image.origin))

    def grow(self, shape: Shape) -> None:
        for name, volume in self._volumes_of(shape.node).items():
            if volume.size < shape.volumes.get(name, 0):
                self.resize_volume(volume, -(-shape.volumes[name] // GIB) * GIB)
        if (instance := self._instances.get(shape.node)) and (tags := tags_of(instance)).disk < shape.disk:
            self.resize_disk(instance, shape.disk)
            self.retag(tags.model_copy(update={"disk": shape.disk}))

    def create(self, shape: Shape, image: Image, admin_keys: Sequence[str]) -> Machine:
        assert self._record
        node, port = shape.node, self._ports[shape.node]
        standing = self._volumes_of(node) if shape.volumes else {}
        volumes = [standing.get(name) or self._volume(node, name, size) for name, size in shape.volumes.items()]
        seed = Seed(
            self._record, replace(shape, address=port.address), admin_keys, host_key=KeyPair.generate(provisional=True)
        )
        listing = "".join(f"{volume.name} {' '.join(volume.devices)}\n" for volume in volumes)
        # An encrypted volume does not read as zeros when it is blank, so the machine is told which are new.
        blank = {
            f"/etc/batchyard/blank/{name}": "" for name in shape.volumes if f"{node}.{name}" not in self._record.used
        }
        launch = Launch(
            f"{self.cluster}-{node}",
            labels_of(tags := seed.tags(image)),
            str(uuid.uuid4()),
            image.origin,
            self._flavour(shape),
            shape.disk,
            port,
            volumes,
            seed.user_data(PROVISIONAL_FILES | {"/etc/batchyard/volumes": listing} | blank),
        )
        self._remember(instance := surely(lambda: self.launch(launch), lambda: self._list().get(node)))
        try:
            self.complete(instance, volumes)
        except BatchyardError:
            with suppress(BatchyardError):
                self.destroy([node])
            raise
        return Machine(tags, "running", instance.host)

    def retag(self, tags: Tags) -> None:
        assert self._record
        instance, labels = self._instances[tags.node], labels_of(tags)
        if new := [key for name in tags.volumes if (key := f"{tags.node}.{name}") not in self._record.used]:
            self._store(self._record, new)
        self.relabel(instance, labels)
        self._remember(replace(instance, labels=labels))

    def tidy(self) -> None:
        """Attach what a run that was killed in `create` did not."""
        for node, machine in self.observe().machines.items():
            if _is_unfinished(machine):
                volumes = [volume for name, volume in self._volumes_of(node).items() if name in machine.tags.volumes]
                self.complete(self._instances[node], volumes)

    def start(self, node: str) -> None:
        self.power(self._instances[node], on=True)

    def state(self, node: str) -> MachineState:
        if not (instance := self._list().get(node)):
            return "absent"
        return "running" if instance.state == "changing" else instance.state

    def shut_down(self, node: str) -> None:
        if (instance := self._instances.get(node)) and instance.state == "running":
            self.power(instance, on=False)

    def destroy(self, nodes: Collection[str]) -> None:
        if self._record and (doomed := [instance for node, instance in self._list().items() if node in nodes]):
            self.terminate(doomed)
            for instance in doomed:
                self._gone.add(instance.id)
                self._fresh.pop(instance.labels[NODE], None)
                self._instances.pop(instance.labels[NODE], None)

    def console(self, node: str) -> str:
        return self.console_of(self._instances[node]) if node in self._instances else ""

    def release(self, *, delete_data: bool) -> None:
        if not (record := self.observe().record):
            return
        self.unpublish(self._owner)
        each(
            {port.id: port for port in (*self._ports.values(), *self.ports(self._owner))}.values(),
            self._drop_port,
            _AT_ONCE,
        )
        self.unsecure(self._owner)
        if delete_data:
            each(self.volumes(self._owner), self.delete_volume, _AT_ONCE)
        if delete_data or not record.volumes:
            self.notes.delete("record", record.cluster_id)
            self._record = None
        else:
            self._store(record.without(record.disks))

    def capture(self, node: str, key: str, cluster: str) -> str:
        """The stopped machine's disk as an image of that cluster's, under the key."""
        labels = {IMAGE: key, _CLUSTER: cluster}
        return surely(
            lambda: self.snapshot(self._instances[node], f"batchyard-{cluster}-{key}", labels),
            lambda: next((found for found, has in self.snapshots().items() if labels.items() <= has.items()), None),
        )

    def captured(self) -> dict[str, str]:
        """The ids of this cluster's images, by key."""
        own = {found: labels for found, labels in self.snapshots().items() if labels.get(_CLUSTER) == self.cluster}
        return {labels[IMAGE]: found for found, labels in own.items()}

    def unused_images(self) -> set[str]:
        seen = self.observe()
        kept = seen.record.image_keys if seen.record and seen.machines else set()
        return set(self.captured()).difference(kept, (machine.tags.image for machine in seen.machines.values()))

    def delete_images(self, keys: Collection[str]) -> None:
        each([found for key, found in self.captured().items() if key in keys], self.delete_snapshot, _AT_ONCE)

    def close(self) -> None:
        self.gateway.close()

"""A declared cluster beside what its site really holds."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self

from batchyard import folders
from batchyard.batch.choose import ADAPTERS
from batchyard.batch.monitor import Monitor
from batchyard.batch.protocol import Batch
from batchyard.converge.derive import Identity
from batchyard.converge.target import Target
from batchyard.lifecycle import revision
from batchyard.lifecycle.events import Journal
from batchyard.lifecycle.lock import Lock
from batchyard.model import layout
from batchyard.model.blueprint import Profile
from batchyard.model.cluster import Cluster
from batchyard.model.errors import BatchyardError, InputError, unknown
from batchyard.model.system import SYSTEMS
from batchyard.model.view import Node, Peer, Topology
from batchyard.model.wanted import Wanted
from batchyard.progress import Progress
from batchyard.project.render import Renderer
from batchyard.project.resolve import resolve
from batchyard.providers.choose import provider_for
from batchyard.providers.lab.client import Lab
from batchyard.providers.protocol import MachineState, Observation, SiteUnreachableError
from batchyard.providers.stored import Record, Revision
from batchyard.ssh.keys import KeyPair, Login, ensure_key_file, public_line
from batchyard.ssh.link import Link
from batchyard.tasks import deadline, file_lock

_LOOK_SECONDS = 120


class LiveCluster:
    """Making one reads the project and refuses bad input. It looks at the site only when asked, and creates nothing."""

    def __init__(self, cluster: Cluster, progress: Progress | None = None) -> None:
        self.name = cluster.name
        self.progress = progress or Progress()
        self.blueprint = resolve(cluster)
        self.head = self.blueprint.head
        self.lab = Lab()
        site = self.blueprint.site
        if (system := self.blueprint.batch_system) and system not in ADAPTERS:
            raise InputError(unknown("batch system", system, ADAPTERS))
        self.provider = provider_for(site, cluster.name, self.lab)
        named_key = self.blueprint.site_source.file.parent / site.ssh_key.expanduser() if site.ssh_key else None
        self.login = Login(self.lab.folder / "key") if site.embedded else Login(named_key, self.blueprint.admin_keys)
        self.lock = Lock(self.provider.locks, cluster.name, self.progress)
        self.monitor = Monitor(self.scheduler)
        self.revision: Revision | None = None  # of this folder, once it is known not to be behind
        self._digest = revision.digest_of(self.blueprint)
        self._as_made: dict[tuple[Profile, str], Profile] = {}
        self._links: dict[tuple[str, str], Link] = {}
        self._observation: Observation | None = None
        self._topology: Topology | None = None
        self._rendered: Topology | None = None
        self._as_gone: Collection[str] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        self.provider.close()
        self.lab.close()

    def look(self, observation: Observation | None = None) -> None:
        """Observe the site again."""
        with deadline(_LOOK_SECONDS, SiteUnreachableError(f"the site gave no answer in {_LOOK_SECONDS} s")):
            self._observation, self._topology = observation or self.provider.observe(), None

    @property
    def observation(self) -> Observation:
        if self._observation is None:
            self.look()
        assert self._observation
        return self._observation

    def state(self, node: str) -> MachineState:
        return machine.state if (machine := self.observation.machines.get(node)) else "absent"

    @property
    def members(self) -> list[str]:
        known = set(self.observation.machines)
        if record := self.observation.record:
            known = known.union(record.members).difference(record.leaving)
        return layout.members(self.blueprint.cluster.pools, known)

    @property
    def running(self) -> list[str]:
        return [node for node, machine in self.observation.machines.items() if machine.state == "running"]

    @property
    def record(self) -> Record:
        return self.require_made()

    def require_made(self) -> Record:
        if not (record := self.observation.record):
            raise BatchyardError(f"{self.name} does not exist yet; make it with: batchyard up")
        return record

    def amend(self, **fields: object) -> None:
        """Change the stored record."""
        if (record := self.record.model_copy(update=fields)) != self.record:
            self.provider.open(self.progress)
            self.lock.renew()
            self.look(replace(self.observation, record=self.provider.claim(record, [])))

    def forget_drains(self, nodes: Collection[str]) -> None:
        self.amend(drained={node: reason for node, reason in self.record.drained.items() if node not in nodes})

    @contextmanager
    def supposing(self, **fields: object) -> Iterator[None]:
        """Decide as if the record had been amended."""
        stored = self.observation
        self.look(replace(stored, record=self.record.model_copy(update=fields)))
        try:
            yield
        finally:
            self.look(stored)

    @property
    def journal(self) -> Journal:
        return Journal(self.own_file(f"{self.record.cluster_id}.events"), self.blueprint.cluster.site)

    def send_events(self) -> None:
        if self.observation.record and self.state(self.head) == "running" and self.journal.has_news:
            self.journal.send(self.link(self.head))

    @property
    def surplus(self) -> list[str]:
        """Machines that the inventory no longer declares, or that their elastic pool has given up."""
        return layout.in_natural_order(self.observation.machines.keys() - set(self.members))

    def wanted_record(self) -> Record:
        """The cluster's record once every member has an address."""
        seen, site = self.observation, self.blueprint.site
        record = seen.record or Record(
            cluster=self.name,
            cluster_id=str(uuid.uuid4()),
            head=self.head,
            subnet=site.subnet or self.provider.free_subnet(seen.other_subnets.values()),
        )
        if site.subnet and site.subnet != record.subnet and not seen.machines:
            record = record.model_copy(update={"subnet": site.subnet, "addresses": {}})
        nodes = list(dict.fromkeys([self.head, *self.members, *self.surplus]))
        if len(nodes) > layout.capacity(record.subnet):
            raise InputError(
                f"the subnet {record.subnet} is too small for {len(nodes)} nodes, counting those to remove"
            )
        held = {node: record.addresses[node] for node in nodes if node in record.addresses}
        return record.model_copy(
            update={
                "addresses": layout.assign_addresses(nodes, record.subnet, held),
                "members": tuple(self.members),
                "leaving": tuple(node for node in self.surplus if node in record.leaving),
                "drained": {node: reason for node, reason in record.drained.items() if node in held},
            }
        )

    @property
    def topology(self) -> Topology:
        if self._topology is None:
            record, site = self.wanted_record(), self.blueprint.site
            nodes = {name: self._node(name, record.addresses[name]) for name in self.members}
            router = str(layout.router(record.subnet)) if site.routed else None
            containers, system = site.provider == "containers", self.blueprint.batch_system
            leaving = tuple(Peer(name, record.addresses[name]) for name in self.surplus if name not in self._as_gone)
            profiles = {profile.pool.name: profile for profile in self.blueprint.slots.values()}
            elastic = tuple(profile for profile in profiles.values() if profile.pool.is_elastic)
            self._topology = Topology(
                self.name,
                nodes,
                nodes[self.head],
                record.subnet,
                router,
                containers,
                self._keys(),
                system,
                leaving,
                len(self.blueprint.slots) + len(leaving),
                elastic,
            )
            if self._topology != self._rendered:
                self._rendered, self.renderer = self._topology, Renderer(self.blueprint.folder, self._topology)
                self._wanted: dict[str, Wanted] = {}
        return self._topology

    @contextmanager
    def as_if_gone(self, surplus: Collection[str]) -> Iterator[None]:
        """Lets a plan show the servers' lists as they will be once these machines are destroyed."""
        self._as_gone, self._topology = surplus, None
        try:
            yield
        finally:
            self._as_gone, self._topology = (), None

    def _node(self, name: str, address: str) -> Node:
        profile, machine = self.blueprint.slots[name], self.observation.machines.get(name)
        if machine and (system := machine.tags.system) and system != profile.system.name:  # until it is upgraded
            profile = self._as_made.setdefault((profile, system), replace(profile, system=SYSTEMS[system]))
        size = machine.tags if machine else profile.pool
        return Node(name, address, profile, size.cpus, size.memory)

    def _keys(self) -> tuple[str, ...]:
        if not self.blueprint.site.embedded:
            return self.blueprint.admin_keys
        # Until `up` has made the lab's key, any other will do for a plan.
        made = self.login.file and self.login.file.exists()
        return (
            f"{public_line(self.login.signer()) if made else KeyPair.generate().public} lab",
            *self.blueprint.admin_keys,
        )

    def wanted(self, node: str) -> Wanted:
        member = self.topology.nodes[node]
        if node not in self._wanted:
            self._wanted[node] = self.renderer.wanted(member)
        return self._wanted[node]

    def declared(self, node: str) -> Wanted:
        """What the node would be on a new machine."""
        member, profile = self.topology.nodes[node], self.blueprint.slots[node]
        anew = replace(member, profile=profile, cpus=profile.pool.cpus, memory=profile.pool.memory)
        return self.wanted(node) if anew == member else self.renderer.wanted(anew)

    def require_known(self, node: str) -> None:
        if node not in self.blueprint.slots and node not in self.observation.machines:
            raise InputError(unknown("node", node, self.members))

    def link(self, node: str) -> Link:
        """The node's connection. It is made at its first use."""
        self.require_known(node)
        if (state := self.state(node)) != "running":
            raise BatchyardError(f"{node} is {state}; bring it up with: batchyard up")
        tags = self.observation.machines[node].tags
        if (node, tags.host_key) not in self._links:
            link = Link(node, tags.address, tags.host_key, self.provider.gateway, self.login.signer)
            self._links[node, tags.host_key] = link
        return self._links[node, tags.host_key]

    def target(self, node: str) -> Target:
        profile = self.topology.nodes[node].profile
        groups = (profile.pool.name, *profile.roles)
        return Target(self.link(node), profile.system, own_sources=bool(profile.vendor_image), groups=groups)

    def identity(self, node: str) -> Identity:
        tags = self.observation.machines[node].tags
        return Identity((node, tags.address), tags.host_key)

    def batch(self) -> Batch | None:
        """None for a cluster with no batch system."""
        system = self.blueprint.batch_system
        return ADAPTERS[system](self.link(self.head)) if system else None

    def scheduler(self) -> Batch:
        if not (batch := self.batch()):
            raise InputError(f"{self.name} has no batch system")
        return batch

    def own_file(self, kind: str) -> Path:
        return folders.home() / "clusters" / f"{self.name}@{self.blueprint.cluster.site}.{kind}"

    @contextmanager
    def claiming(self) -> Iterator[bool]:
        """New clusters take turns to get a subnet, and look afresh: another may have taken the one that was free."""
        if self.observation.record:
            yield False
            return
        with file_lock(folders.home() / "clusters" / "subnets.lock"):
            self.look()
            yield True

    @contextmanager
    def locked(self, doing: str) -> Iterator[None]:
        """Keep other writers out, and look at the site afresh."""
        folders.private(self.own_file("").parent)
        if self.blueprint.site.embedded:
            ensure_key_file(folders.private(self.lab.folder) / "key")
        self.lock.take(doing)
        try:
            self.look()
            yield
            self.send_events()
        finally:
            self.lock.release()

    @contextmanager
    def changing(self, doing: str) -> Iterator[None]:
        """The same, for work that follows the inventory."""
        with self.locked(doing):
            self.refuse_if_behind()
            yield

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Let other writers have their turns during a long wait."""
        holder = self.lock.holder
        assert holder
        self.lock.release()
        yield
        self.lock.take(holder.doing)
        self.look()
        self.refuse_if_behind()

    def refuse_if_behind(self) -> None:
        here, record = revision.read_revision(self.blueprint), self.observation.record
        if here.digest != self._digest:
            raise BatchyardError(
                "the project's files have changed since this run read them, so it stopped. Run it again."
            )
        revision.refuse_if_behind(self.blueprint.folder, record.revision if record else None, here)
        self.revision = here

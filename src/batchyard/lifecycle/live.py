"""A declared cluster beside what its site really holds."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Self

from batchyard import folders
from batchyard.batch.choose import ADAPTERS
from batchyard.batch.protocol import Batch
from batchyard.converge.derive import Identity
from batchyard.converge.target import Target
from batchyard.model import layout
from batchyard.model.cluster import Cluster
from batchyard.model.errors import BatchyardError, InputError, unknown
from batchyard.model.view import Node, Peer, Topology
from batchyard.model.wanted import Wanted
from batchyard.progress import Progress
from batchyard.project.render import Renderer
from batchyard.project.resolve import resolve
from batchyard.providers.choose import provider_for
from batchyard.providers.lab.client import Lab
from batchyard.providers.protocol import MachineState, Observation
from batchyard.providers.stored import Record
from batchyard.ssh.keys import KeyPair, Login, ensure_key_file, public_line
from batchyard.ssh.link import Link
from batchyard.tasks import file_lock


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
        return layout.members(self.blueprint.cluster.pools, self.observation.machines)

    @property
    def surplus(self) -> list[str]:
        """Machines that the inventory no longer declares."""
        return layout.in_natural_order(node for node in self.observation.machines if node not in self.blueprint.slots)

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
        return record.model_copy(update={"addresses": layout.assign_addresses(nodes, record.subnet, held)})

    @property
    def topology(self) -> Topology:
        if self._topology is None:
            record, site = self.wanted_record(), self.blueprint.site
            nodes = {name: self._node(name, record.addresses[name]) for name in self.members}
            router = str(layout.router(record.subnet)) if site.routed else None
            containers, system = site.provider == "containers", self.blueprint.batch_system
            leaving = tuple(Peer(name, record.addresses[name]) for name in self.surplus if name not in self._as_gone)
            self._topology = Topology(
                self.name, nodes, nodes[self.head], record.subnet, router, containers, self._keys(), system, leaving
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
        profile = self.blueprint.slots[node]
        groups = (profile.pool.name, *profile.roles)
        return Target(self.link(node), profile.system, own_sources=bool(profile.vendor_image), groups=groups)

    def identity(self, node: str) -> Identity:
        tags = self.observation.machines[node].tags
        return Identity((node, tags.address), tags.host_key)

    def batch(self) -> Batch | None:
        """None for a cluster with no batch system."""
        system = self.blueprint.batch_system
        return ADAPTERS[system](self.link(self.head)) if system else None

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
    def changing(self) -> Iterator[None]:
        """Keep other runs on this controller out, and look at the site afresh."""
        folders.private(self.own_file("lock").parent)
        waiting = f"Another batchyard on this machine is changing {self.name}; waiting for it."
        with file_lock(self.own_file("lock"), lambda: self.progress.say(waiting)):
            if self.blueprint.site.embedded:
                ensure_key_file(folders.private(self.lab.folder) / "key")
            self.look()
            yield

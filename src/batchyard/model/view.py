"""What a recipe may know: its node, and the declared cluster around it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Network
from typing import Any, NamedTuple

from batchyard.model.blueprint import Profile
from batchyard.model.checks import PortRule
from batchyard.model.cluster import DATA_VOLUME, STATE_VOLUME, Pool
from batchyard.model.errors import InputError, listed
from batchyard.model.naming import HostNames
from batchyard.model.site import Site
from batchyard.model.wanted import Need

DATA = f"/srv/{DATA_VOLUME}"
STATE = f"/srv/{STATE_VOLUME}"
TUNNEL_PORT = 51820
# Containers cannot mount NFS. Each finds the head's folder of homes here instead.
CONTAINER_HOMES = "/var/lib/batchyard/shared/home"


@dataclass(frozen=True)
class Node:
    name: str
    address: str
    profile: Profile
    cpus: int  # of the machine that exists, else as declared
    memory: int
    gpus: int = 0

    @property
    def pool(self) -> str:
        return self.profile.pool.name

    @property
    def roles(self) -> tuple[str, ...]:
        return self.profile.roles

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.profile.settings


class Peer(NamedTuple):
    name: str
    address: str


@dataclass(frozen=True)
class Topology:
    """A cluster's members and network at one moment."""

    name: str
    nodes: Mapping[str, Node]
    head: Node
    subnets: Mapping[str, IPv4Network]  # by site, the head's first
    resolver: str | None
    admin_keys: tuple[str, ...]
    batch_system: str | None
    leaving: tuple[Peer, ...]  # no longer declared, but not yet destroyed: their jobs still need the servers
    most_nodes: int = 0  # that it may have at once
    profiles: tuple[Profile, ...] = ()  # of every pool, even one with no node
    endpoint: str | None = None  # where other sites reach the head
    tunnelled: frozenset[str] = frozenset()  # the sites with no route to the head's
    sites: Mapping[str, Site] = field(default_factory=dict)
    names: HostNames = field(default_factory=lambda: HostNames({}))
    features: tuple[str, ...] = ()  # that probes give to workers

    @cached_property
    def starts_drained(self) -> bool:
        """Whether a new worker must not get a job before it has been looked at."""
        return bool(self.head.profile.joins or any(each.requires or each.pool.leased for each in self.profiles))

    @cached_property
    def _found(self) -> dict[tuple[str | None, str | None], list[Node]]:
        return {}

    def having(self, role: str | None, recipe: str | None) -> list[Node]:
        """Each node's recipes may ask, so the members are gone through once."""
        if (role, recipe) not in self._found:
            self._found[role, recipe] = [
                node
                for node in self.nodes.values()
                if (role is None or role in node.roles) and (recipe is None or recipe in node.profile.recipes)
            ]
        return self._found[role, recipe]


class ClusterView:
    """Finds peers, and notes which of them this node's services must wait for."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.name = topology.name
        self.subnets = topology.subnets
        self.resolver = topology.resolver
        self.endpoint = topology.endpoint
        self.tunnelled = topology.tunnelled
        self.admin_keys = topology.admin_keys
        self.head = topology.head
        self.most_nodes = topology.most_nodes
        self.batch_system = topology.batch_system
        self.sites = topology.sites
        self.names = topology.names
        self.features = topology.features
        self.profiles = topology.profiles
        self.joins = topology.head.profile.joins
        self.starts_drained = topology.starts_drained
        self.needed: set[Need] = set()

    def wait_for(self, peer: Node, recipe: str | None = None) -> None:
        """Start this recipe's services only once the peer is configured, or only that recipe of it."""
        self.needed.add(Need(peer.name, recipe))

    def all(self, *, role: str | None = None, recipe: str | None = None) -> list[Node]:
        return list(self._topology.having(role, recipe))

    def pools(self, *, recipe: str) -> list[Pool]:
        return [profile.pool for profile in self.profiles if recipe in profile.recipes]

    def elastic_pools(self, *, recipe: str) -> list[Pool]:
        return [pool for pool in self.pools(recipe=recipe) if pool.is_elastic]

    def admitted(self, *, recipe: str | None = None) -> list[Peer]:
        """For a server's list of members: those of `all`, and the machines that are still to be removed."""
        peers = [*(Peer(node.name, node.address) for node in self.all(recipe=recipe)), *self._topology.leaving]
        return sorted(peers, key=lambda peer: (len(peer.name), peer.name))  # so that none moves as it leaves or returns

    def one(self, *, role: str | None = None, recipe: str | None = None) -> Node:
        """The only such node. This recipe's services wait for it."""
        found = self.all(role=role, recipe=recipe)
        if len(found) != 1:
            wanted = f'role "{role}"' if role else f'recipe "{recipe}"'
            have = f"{listed(node.name for node in found)} have it" if found else "no node has it"
            raise InputError(f"needs one node with the {wanted}, but {have}")
        self.wait_for(found[0], recipe)
        return found[0]


class NodeView:
    """A recipe that reads neither `name` nor `address` runs once for its whole pool."""

    def __init__(self, node: Node, topology: Topology) -> None:
        self._node = node
        self.cluster = ClusterView(topology)
        self.pool = node.pool
        self.roles = node.roles
        self.recipes = tuple(node.profile.recipes)
        self.settings = node.settings
        self.os = node.profile.system
        self.cpus = node.cpus
        self.memory = node.memory
        self.gpus = node.gpus
        self.disk = node.profile.pool.disk
        self.volumes = node.profile.volumes
        self.is_head = node.profile.is_head
        self.site = node.profile.site
        self.is_container = self.site.has_containers
        self.has_own_system = node.profile.vendor_image is not None  # not one that batchyard made
        self.is_worker = node.profile.is_worker
        self.ports: tuple[PortRule, ...] = ()  # for a recipe that gathers them
        self.personal = False

    @property
    def is_entrance(self) -> bool:
        """Whether users log in here: on the login nodes or, with none, on the head of a scheduler of our own."""
        cluster = self.cluster
        return "login" in self.recipes or (self.is_head and not (cluster.joins or cluster.pools(recipe="login")))

    def require_same(self, server: Node, section: str, keys: Iterable[str]) -> None:
        """Refuse settings that differ from those of the server, which decides them."""
        for key in sorted(keys):
            if getattr(self.settings[section], key) != getattr(server.settings.get(section), key, None):
                raise InputError(
                    f"{section}.{key} is one setting for the whole cluster, so "
                    f"it cannot differ from that of {server.name}"
                )

    def volume(self, name: str) -> str:
        """Where the pool's volume of that name is mounted. Its lack is an error."""
        if name not in self.volumes:
            raise InputError(f'its data must outlive the machine, so give the pool volumes={{"{name}": "100G"}}')
        return f"/srv/{name}"

    @property
    def name(self) -> str:
        self.personal = True
        return self._node.name

    @property
    def address(self) -> str:
        self.personal = True
        return self._node.address

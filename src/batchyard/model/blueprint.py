"""A cluster with its site, roles and attributes looked up and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from batchyard.model.cluster import Cluster, Pool
from batchyard.model.query import Query
from batchyard.model.recipe import Recipe
from batchyard.model.site import Site, SiteImage
from batchyard.model.system import System


@dataclass(frozen=True, eq=False)
class Profile:
    """All that a pool's nodes have in common. The head has a profile of its own."""

    pool: Pool
    roles: tuple[str, ...]
    recipes: Mapping[str, Recipe]
    deploys: tuple[str, ...]
    settings: Mapping[str, Any]
    system: System
    vendor_image: SiteImage | None
    site: Site
    volumes: Mapping[str, int]
    requires: Mapping[Query, str]  # each with the role that names it
    is_head: bool = False

    @property
    def is_worker(self) -> bool:
        return any(recipe.batch_worker for recipe in self.recipes.values())

    @property
    def cannot_sleep(self) -> str:
        """Why its machines are never saved to disk."""
        if "lustre.client" in self.recipes:
            return "it mounts Lustre, which evicts a client that sleeps"
        return "it has its host's GPU" if self.pool.gpus else ""

    @property
    def features(self) -> frozenset[str]:
        """Those that its workers have by declaration."""
        own = [self.settings[recipe.section] for recipe in self.recipes.values() if recipe.batch_worker]
        named = (name for each in own for key in ("properties", "features") for name in getattr(each, key, ()))
        return frozenset([self.pool.name, *named])

    @property
    def joins(self) -> Any:
        """Its settings for a batch server outside the cluster, if it works for one."""
        sections = [recipe.section for recipe in self.recipes.values() if recipe.batch_worker]
        return getattr(self.settings[sections[0]], "join", None) if sections else None


@dataclass(frozen=True)
class Blueprint:
    cluster: Cluster
    folder: Path
    site: Site  # the head's
    sites: Mapping[str, Site]
    slots: Mapping[str, Profile]
    head: str
    batch_system: str | None
    admin_keys: tuple[str, ...]
    stencils: Mapping[str, str]  # of each pool's host names
    features: Mapping[str, Query]

    @property
    def joins(self) -> bool:
        """Whether the batch server is somebody else's."""
        return bool(self.slots[self.head].joins)

    @cached_property
    def needs_probes(self) -> bool:
        """Whether what a worker may run depends on them."""
        return bool(self.features or any(profile.requires for profile in self.profiles))

    @cached_property
    def leased(self) -> frozenset[str]:
        """The slots that only a lease fills."""
        return frozenset(node for node, profile in self.slots.items() if profile.pool.leased)

    @cached_property
    def profiles(self) -> tuple[Profile, ...]:
        return tuple({profile.pool.name: profile for profile in self.slots.values()}.values())

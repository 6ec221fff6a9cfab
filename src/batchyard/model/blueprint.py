"""A cluster with its site, roles and attributes looked up and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchyard.model.cluster import Cluster, Pool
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
    is_head: bool = False

    @property
    def is_worker(self) -> bool:
        return any(recipe.batch_worker for recipe in self.recipes.values())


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

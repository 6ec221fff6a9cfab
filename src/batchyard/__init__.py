"""Batch clusters on demand. These are the names that inventories and recipes use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchyard.model.checks import Listening, Port, Reaches, Succeeds
    from batchyard.model.cluster import Cluster, Pool
    from batchyard.model.errors import BatchyardError, InputError
    from batchyard.model.recipe import Attributes, recipe
    from batchyard.model.resources import (
        Build,
        Command,
        Directory,
        File,
        Group,
        Link,
        Package,
        Resource,
        Service,
        Template,
        User,
    )
    from batchyard.model.role import Role
    from batchyard.model.secret import Secret, SecretSource, Supplied
    from batchyard.model.site import Site
    from batchyard.model.view import NodeView

__all__ = [
    "Attributes",
    "BatchyardError",
    "Build",
    "Cluster",
    "Command",
    "Directory",
    "File",
    "Group",
    "InputError",
    "Link",
    "Listening",
    "NodeView",
    "Package",
    "Pool",
    "Port",
    "Reaches",
    "Resource",
    "Role",
    "Secret",
    "SecretSource",
    "Service",
    "Site",
    "Succeeds",
    "Supplied",
    "Template",
    "User",
    "recipe",
]


def __getattr__(name: str) -> Any:
    # Every pyinfra start imports this package for its connector, so the names load on first use.
    if name in __all__:
        for part in ("errors", "secret", "resources", "checks", "cluster", "recipe", "role", "site", "view"):
            if found := getattr(import_module(f"batchyard.model.{part}"), name, None):
                return found
    raise AttributeError(f"module 'batchyard' has no attribute {name!r}")

"""A node's list of what batchyard owns there. It serves only to find what is no longer declared."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from batchyard.model.errors import BatchyardError
from batchyard.model.resources import Build, Command, Directory, File, Package, Resource, Service

FORMAT = 1
UNDO = "undo "

# From a resource's key to "secret", "disruptive", UNDO with its shell, or "": what is needed once its recipe is gone.
Manifest = Mapping[str, str]


def manifest_of(resources: Iterable[Resource]) -> dict[str, str]:
    """Packages, builds and directories are never removed, so they are not listed."""

    def note(resource: Resource) -> str:
        if isinstance(resource, File) and resource.is_secret:
            return "secret"
        if isinstance(resource, Command) and resource.undo:
            return UNDO + resource.undo
        return "disruptive" if isinstance(resource, Service) and resource.disruptive else ""

    kept = Package | Build | Directory
    return {resource.key: note(resource) for resource in resources if not isinstance(resource, kept)}


def write_manifest(manifest: Manifest) -> bytes:
    return json.dumps({"format": FORMAT, "owned": manifest}).encode()


def read_manifest(text: str, node: str) -> Manifest:
    try:
        stored: dict[str, Any] = json.loads(text) if text.strip() else {"format": FORMAT, "owned": {}}
        if stored["format"] != FORMAT:
            raise BatchyardError(f"{node} was configured by a newer batchyard (manifest format {stored['format']})")
        return dict(stored["owned"])
    except (ValueError, KeyError, TypeError):
        raise BatchyardError(f"{node}: /var/lib/batchyard/manifest is damaged; delete it and run up again") from None

"""The provider for a site. Each is imported only when used, since its SDK may not be installed."""

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from batchyard.model.errors import BatchyardError
from batchyard.model.site import Site
from batchyard.providers.protocol import Means, Provider


def driver_of(schema: type[Site]) -> type[Provider[Any]]:
    if schema.needs and not find_spec(schema.needs[0]):
        raise BatchyardError(f"this site needs {schema.needs[1]}")
    driver: type[Provider[Any]] = resolve_name(schema.driver)
    return driver


def provider_for(site: Site, cluster: str, means: Means) -> Provider[Any]:
    return driver_of(type(site))(cluster, site, means)

"""The providers of lent hosts. libvirt is imported only by a cluster that has such a site."""

from typing import TYPE_CHECKING, Any, cast

from batchyard.lifecycle.live import LiveCluster

if TYPE_CHECKING:
    from batchyard.providers.libvirt.fleet import Fleet


def fleet_at(live: LiveCluster, site: str) -> "Fleet[Any]":
    """Of a site that has policies."""
    return cast("Fleet[Any]", live.sites.at(site))

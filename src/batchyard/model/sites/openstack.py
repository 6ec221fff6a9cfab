"""An OpenStack site."""

from batchyard.model.schema import Line
from batchyard.model.sites.cloud import CloudSite


class OpenStackSite(CloudSite):
    driver = "batchyard.providers.openstack.platform:OpenStack"
    needs = ("openstack", "openstacksdk; install it with: batchyard doctor --fix --for openstack")

    cloud: Line | None = None
    region: Line | None = None
    external_network: Line | None = None
    zone: Line | None = None
    volume_zone: Line | None = None
    volume_type: Line | None = None
    boot_from_volume: bool = False

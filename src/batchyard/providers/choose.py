"""The provider for a site. Each is imported only when used, since its SDK may not be installed."""

from importlib.util import find_spec

from batchyard.model.errors import BatchyardError
from batchyard.model.site import Site
from batchyard.providers.lab.client import Lab
from batchyard.providers.protocol import Provider


def provider_for(site: Site, cluster: str, lab: Lab) -> Provider:
    if site.provider == "containers":
        from batchyard.providers.containers import Containers

        return Containers(cluster, lab)
    if not find_spec("libvirt"):
        raise BatchyardError("this site needs libvirt-python; install it with: batchyard doctor --fix")
    if site.provider == "lab":
        from batchyard.providers.lab.machines import LabMachines

        return LabMachines(cluster, site, lab)
    from batchyard.providers.libvirt.provider import Libvirt

    return Libvirt.at(cluster, site)

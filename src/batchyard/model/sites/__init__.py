"""The keys of each provider's site files."""

from importlib import import_module

from batchyard.model.errors import InputError, unknown
from batchyard.model.site import Site

ENTRY_POINTS = "batchyard.providers"
_SHIPPED = {
    "lab": ("hypervisors", "LabSite"),
    "containers": ("hypervisors", "ContainerSite"),
    "libvirt": ("hypervisors", "LibvirtSite"),
    "static": ("static", "StaticSite"),
    "ec2": ("ec2", "Ec2Site"),
    "openstack": ("openstack", "OpenStackSite"),
    "opennebula": ("opennebula", "OpenNebulaSite"),
}


def schema_of(provider: str) -> type[Site]:
    """A shipped provider's, or that which an installed package registers under this name."""
    if provider in _SHIPPED:
        module, name = _SHIPPED[provider]
        found = getattr(import_module(f"{__name__}.{module}"), name)
    else:
        from importlib.metadata import entry_points

        others = entry_points(group=ENTRY_POINTS)
        if provider not in others.names:
            raise InputError(unknown("provider", provider, [*_SHIPPED, *others.names]))
        try:
            found = others[provider].load()
        except Exception as error:
            raise InputError(f'the provider "{provider}" ({others[provider].value}) does not load: {error}') from None
    if not (isinstance(found, type) and issubclass(found, Site)):
        raise InputError(f'the entry point of the provider "{provider}" must name a subclass of batchyard.Site')
    return found

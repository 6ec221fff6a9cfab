"""What one role wants of a host that is no member of a cluster."""

from collections.abc import Mapping
from typing import Any

from batchyard.model.blueprint import Profile
from batchyard.model.cluster import Pool
from batchyard.model.site import Site, SiteImage
from batchyard.model.system import System
from batchyard.model.view import Node, Topology
from batchyard.model.wanted import Wanted
from batchyard.project.files import Project
from batchyard.project.render import Renderer
from batchyard.project.resolve import look_up_roles


def wanted_alone(
    project: Project, site: Site, role: str, name: str, system: System, defaults: Mapping[str, Any]
) -> Wanted:
    """The site's attributes win over the defaults."""
    pool = Pool(name=role)
    layers = [(defaults, site.source), (site.attributes, site.source)]
    roles, recipes, _, settings = look_up_roles(project, [role], site.source.at(), layers)
    profile = Profile(pool, roles, recipes, (), settings, system, SiteImage(os=system.name), site, {})
    node = Node(name, name, profile, pool.cpus, pool.memory)
    return Renderer(project.folder, Topology(site.name, {name: node}, node, {}, None, (), None, ())).wanted(node)

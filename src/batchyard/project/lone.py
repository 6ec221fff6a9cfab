"""What one role wants of a host that is no member of a cluster."""

from collections.abc import Sequence

from batchyard.model.attributes import Layer
from batchyard.model.blueprint import Profile
from batchyard.model.checks import ANYBODY
from batchyard.model.cluster import Pool
from batchyard.model.errors import InputError
from batchyard.model.site import Site, SiteImage
from batchyard.model.system import System
from batchyard.model.view import Node, Topology
from batchyard.model.wanted import Wanted
from batchyard.project.files import Project
from batchyard.project.render import Renderer
from batchyard.project.resolve import look_up_roles
from batchyard.project.supplies import Supplies


def wanted_alone(
    project: Project,
    site: Site,
    role: str,
    name: str,
    system: System,
    layers: Sequence[Layer],
    *,
    own_system: bool = True,
) -> Wanted:
    pool, supplies = Pool(name="alone"), Supplies(project.folder)
    roles, recipes, _, settings = look_up_roles(project, [role], site.source.at(), layers)
    profile = Profile(
        pool, roles, recipes, (), settings, system, SiteImage(os=system.name) if own_system else None, site, {}, {}
    )
    node = Node(name, name, profile, pool.cpus, pool.memory)
    resolver = site.resolver(site.subnet or ANYBODY[0])  # a cloud's does not depend on its subnet
    topology = Topology(site.name, {name: node}, node, {}, resolver, (), None, ())
    wanted = Renderer(project.folder, topology, supplies).wanted(node)
    if supplies.lacking:
        raise InputError("\n".join(supplies.lacking))
    return wanted

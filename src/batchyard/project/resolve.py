"""Looks up a cluster's site, roles and attributes, and refuses what cannot work."""

from collections.abc import Mapping
from dataclasses import replace

from batchyard.model import attributes, layout
from batchyard.model.blueprint import Blueprint, Profile
from batchyard.model.cluster import DATA_VOLUME, STATE_VOLUME, Cluster, Pool
from batchyard.model.errors import InputError, listed, unknown
from batchyard.model.role import expand
from batchyard.model.schema import GIB, MIB, Source, shown_size
from batchyard.model.site import Site, VendorImage
from batchyard.model.system import SYSTEMS, System
from batchyard.project.files import Project

HEAD_VOLUMES = {DATA_VOLUME: 20 * GIB, STATE_VOLUME: 10 * GIB}
LEAST_MEMORY = 256 * MIB
LEAST_DISK = 2 * GIB


def resolve(cluster: Cluster) -> Blueprint:
    project = Project(cluster.source.file)
    site, site_source = project.site(cluster.site, cluster.source)
    profiles = [_profile(pool, cluster, project, site, site_source) for pool in cluster.pools]
    slots = {name: profile for profile in profiles for name in profile.pool.slots}
    head, batch_system = _head(slots)
    slots[head] = replace(slots[head], is_head=True, volumes=HEAD_VOLUMES | dict(slots[head].volumes))

    if site.subnet and (room := layout.capacity(site.subnet)) < len(slots):
        raise InputError(
            f"{site_source.at('subnet')}: the subnet {site.subnet} is too small: "
            f"it has room for {room} nodes, and {cluster.name} may have {len(slots)}"
        )
    keys = project.admin_keys()
    if not keys and not site.embedded:
        raise InputError(
            "keys/ holds no administrator's key, so nobody could log in to the nodes.\n"
            "Put an SSH public key there as keys/NAME.pub. The last one cannot be removed."
        )
    return Blueprint(cluster, project.folder, site, site_source, slots, head, batch_system, keys)


def _profile(pool: Pool, cluster: Cluster, project: Project, site: Site, site_source: Source) -> Profile:
    where = pool.source.at()
    if pool.site not in (None, cluster.site):
        raise InputError(f'{where}: pool {pool.name} names the site "{pool.site}", but a cluster runs on one site')
    for key, size, least in (("memory", pool.memory, LEAST_MEMORY), ("disk", pool.disk, LEAST_DISK)):
        if size < least:
            raise InputError(f"{where}: {key}: a node needs at least {shown_size(least)}, not {shown_size(size)}")

    roles = expand(["base", *pool.roles], where, project.role)
    recipes = {}
    for role, source in roles.values():
        for index, name in enumerate(role.recipes):
            if name not in project.recipes:
                raise InputError(f"{source.at('recipes', index)}: {unknown('recipe', name, project.recipes)}")
            recipes[name] = project.recipes[name]
    if any(recipe.late for recipe in recipes.values()):
        recipes = dict(sorted(recipes.items(), key=lambda item: (bool(item[1].batch_worker), item[1].late)))
    layers = [
        *((role.attributes, source) for role, source in roles.values()),
        (site.attributes, site_source),
        (cluster.attributes, cluster.source),
        (pool.attributes, pool.source),
    ]
    settings = attributes.resolve(layers, project.schemas, (recipe.section for recipe in recipes.values()))
    deploys = tuple(dict.fromkeys(deploy for role, _ in roles.values() for deploy in role.deploys))

    image, named_at = next(
        (name, place)
        for name, place in (
            (pool.image, where),
            (cluster.image, cluster.source.at()),
            (site.image, site_source.at("image")),
        )
        if name is not None
    )
    return Profile(
        pool, tuple(roles), recipes, deploys, settings, *_image(image, named_at, site, site_source), pool.volumes
    )


def _image(name: str, where: str, site: Site, site_source: Source) -> tuple[System, VendorImage | None]:
    if vendor := site.images.get(name):
        return SYSTEMS[vendor.os], vendor.model_copy(
            update={"path": site_source.file.parent / vendor.path.expanduser()}
        )
    if name not in SYSTEMS:
        raise InputError(f"{where}: {unknown('image', name, [*SYSTEMS, *site.images])}")
    if not SYSTEMS[name].bakes:
        raise InputError(
            f'{where}: batchyard cannot make {name} itself. Name a vendor\'s qcow2 under "images" in the site file, '
            f'with "os: {name}", and use that name.'
        )
    return SYSTEMS[name], None


def _head(slots: Mapping[str, Profile]) -> tuple[str, str | None]:
    """The batch server and its batch system or, in a cluster with none, the first node."""
    servers = [
        (node, recipe.batch_server)
        for node, profile in slots.items()
        for recipe in profile.recipes.values()
        if recipe.batch_server
    ]
    if len(servers) > 1:
        raise InputError(
            f"{slots[servers[1][0]].pool.source.at()}: a cluster has one batch server, "
            f"but this one has {len(servers)}: {listed(f'{node} ({system})' for node, system in servers)}"
        )
    head, system = servers[0] if servers else (next(node for node in slots if slots[node].pool.count[0]), None)
    if not slots[head].pool.count[0]:
        raise InputError(f"{slots[head].pool.source.at()}: the batch server must always exist, so its count is 1")
    for profile in dict.fromkeys(slots.values()):
        for recipe in profile.recipes.values():
            if recipe.batch_worker not in (None, system):
                server = "manager" if recipe.batch_worker == "htcondor" else "server"
                raise InputError(
                    f"{profile.pool.source.at()}: pool {profile.pool.name} has {recipe.batch_worker} workers, "
                    f'but no server: give one node the role "{recipe.batch_worker}_{server}"'
                )
    return head, system

"""Mounts each of a node's volumes at /srv/<name>, formats one that is blank, and fills a disk that has grown."""

from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, File, Service, Template
from batchyard.model.view import DATA, NodeView

SCRIPT = "/usr/local/sbin/batchyard-volumes"
_GROW = "/usr/local/sbin/batchyard-grow"


def needs_volume(unit: str, path: str = DATA) -> Template:
    """Keeps a service from starting, and so from writing to the system disk, while its volume is not mounted."""
    return Template(
        f"/etc/systemd/system/{unit}.service.d/batchyard.conf",
        "volumes/needs-volume.conf.j2",
        path=path,
        phase="install",
    )


@recipe("volumes")
def volumes(node: NodeView, settings: Attributes) -> Yields:
    # In the install phase, since the head needs its ledger before anything can be configured.
    yield Template(SCRIPT, "volumes/mount.sh.j2", mode=0o755, phase="install")
    unit = Template("/etc/systemd/system/batchyard-volumes.service", "volumes/volumes.service.j2", phase="install")
    yield unit
    yield Service("batchyard-volumes", restart_on=[unit], phase="install")
    yield Command("mount the volumes", run=SCRIPT, unless=f"set -- check; . {SCRIPT}", phase="install")
    yield Template(_GROW, "volumes/grow.sh.j2", mode=0o755, phase="install")
    if node.os.family == "el" and node.volumes:  # a new file system has no label, so no confined daemon gets into it
        tops = " ".join(f"/srv/{name}" for name in node.volumes)
        yield Command(
            "label the volumes", run=f"restorecon -F {tops}", unless=f"! selinuxenabled || matchpathcon -qV {tops}"
        )
    if not (node.is_container or node.site.borrows):
        disks = {"/": node.disk} | {f"/srv/{name}": size for name, size in node.volumes.items()}
        yield (sizes := File("/etc/batchyard/disk-sizes", "".join(f"{at} {size}\n" for at, size in disks.items())))
        yield Command("fill the disks", run=f"exec {_GROW}", on_change=[sizes])

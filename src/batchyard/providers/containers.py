"""Nodes as systemd-nspawn containers in the lab. A cluster's record, tags and volumes are files in the lab's folder."""

import hashlib
from collections.abc import Collection, Sequence
from ipaddress import IPv4Network
from pathlib import Path

from batchyard.folders import store
from batchyard.model import layout
from batchyard.model.cluster import DATA_VOLUME
from batchyard.model.errors import InputError
from batchyard.model.sites.hypervisors import ContainerSite
from batchyard.model.view import CONTAINER_HOMES
from batchyard.progress import Progress
from batchyard.providers.lab.client import CONTAINER_MASKS, free_lab_subnet
from batchyard.providers.lab.locks import LockFile
from batchyard.providers.protocol import Image, Machine, MachineState, Means, Observation, Provider, Shape, foreign
from batchyard.providers.seed import Seed
from batchyard.providers.stored import Record, Tags
from batchyard.tasks import each

_INOTIFY_EACH = 4
_INOTIFY_LIMIT = Path("/proc/sys/fs/inotify/max_user_instances")


class Containers(Provider[ContainerSite]):
    """A cluster whose name starts with an underscore bakes an image, and the lab keeps it only while it is held."""

    def __init__(self, cluster: str, site: ContainerSite, means: Means) -> None:
        super().__init__(cluster, site, means)
        self._lab = lab = means.lab
        self._folder = lab.folder / "containers" / cluster
        self._bridge = ("bake" if cluster.startswith("_") else "by") + hashlib.sha256(cluster.encode()).hexdigest()[:10]
        self.gateway = lab
        self.locks = LockFile(lab.folder / "locks" / f"{cluster}@containers")

    def _inside(self, *parts: str) -> str:
        """A path as the supervisor's scripts take it: relative to the lab's folder."""
        return "/".join(("containers", self.cluster, *parts))

    def _record(self, folder: Path | None = None) -> Record | None:
        file = (folder or self._folder) / "record.json"
        return Record.read(file.read_text(), str(file)) if file.exists() else None

    def _tags(self, node: str) -> Tags | None:
        file = self._folder / "machines" / node / "tags.json"
        return Tags.read(file.read_text(), str(file)) if file.exists() else None

    def observe(self) -> Observation:
        record, running = self._record(), self._lab.running()
        machines = {}
        for folder in self._folder.glob("machines/*"):
            if record and (tags := self._tags(folder.name)) and tags.cluster_id == record.cluster_id:
                state: MachineState = "running" if self._inside("machines", folder.name) in running else "stopped"
                machines[folder.name] = Machine(tags, state, "lab")
        others = [self._record(folder) for folder in self._folder.parent.glob("*") if folder != self._folder]
        return Observation(record, machines, {other.cluster: other.subnet for other in others if other})

    def free_subnet(self, taken: Collection[IPv4Network]) -> IPv4Network:
        return free_lab_subnet("10.128.0.0/10", taken)

    def _names(self, shape: Shape) -> tuple[str, list[str]]:
        return f"machines/{shape.node}", [f"volumes/{shape.node}.{volume}" for volume in shape.volumes]

    def check(self, create: Sequence[Shape], start: Collection[str]) -> None:
        record = self._record()
        owned = {*record.disks, *record.volumes} if record else set()
        for shape in create:
            disk, volumes = self._names(shape)
            for name in (disk, *volumes):
                if name not in owned and (self._folder / name).exists():
                    raise foreign("container" if name == disk else "volume", Path(name).name, f"in {self._folder}")
        # Past this limit, systemd in a new container hangs without a word.
        needed = (len(self._lab.running()) + len(create) + len(start)) * _INOTIFY_EACH + 32
        if (create or start) and needed > (limit := int(_INOTIFY_LIMIT.read_text())):
            raise InputError(
                f"these containers need about {needed} inotify instances, and this host allows {limit}.\n"
                f"Raise that with: sudo sysctl fs.inotify.max_user_instances={max(2 * needed, 1024)}"
            )

    def open(self, progress: Progress) -> None:
        self._lab.start(progress, "containers")

    def claim(self, record: Record, create: Sequence[Shape]) -> Record:
        names = [self._names(shape) for shape in create]
        record = record.owning([disk for disk, _ in names], [volume for _, volumes in names for volume in volumes])
        for part in ("machines", "volumes"):
            (self._folder / part).mkdir(parents=True, exist_ok=True)
        store(self._folder / "record.json", record.model_dump_json())
        self._claimed = record
        self._lab.run("bridge", self._bridge, f"{layout.router(record.subnet)}/{record.subnet.prefixlen}")
        return record

    def holds(self, image: Image) -> bool:
        return all(map(self._lab.has_unpacked, image.layers))

    def grow(self, shape: Shape) -> None:
        if tags := self._tags(shape.node):  # a container's disks have no limit
            grown = tags.model_copy(update={"disk": shape.disk})
            store(self._folder / "machines" / shape.node / "tags.json", grown.model_dump_json())

    def create(self, shape: Shape, image: Image, admin_keys: Sequence[str], begun: Path | None = None) -> Machine:
        """The layer `begun` is copied to be its own changes."""
        folder = self._folder / "machines" / shape.node
        if folder.exists():
            self._remove(f"machines/{shape.node}")
        seed = Seed(self._claimed, shape, admin_keys, site=self.site)
        folder.mkdir(mode=0o700)
        if begun:
            self._lab.run("begin", self._inside("machines", shape.node), begun)
        (folder / "seed.tar").write_bytes(seed.archive())
        (folder / "layers").write_text(self._lab.unpack(image.layers) + "\n")
        store(folder / "tags.json", (tags := seed.tags(image)).model_dump_json())
        self.start(shape.node)
        return Machine(tags, "running", "lab")

    def start(self, node: str) -> None:
        tags, record = self._tags(node), self._claimed
        assert tags
        binds = [f"{self._inside('volumes', f'{node}.{volume}')}:/srv/{volume}" for volume in tags.volumes]
        if (data := f"volumes/{record.head}.{DATA_VOLUME}") in record.volumes:
            binds.append(f"{self._inside(data, 'home')}:{CONTAINER_HOMES}")
        machine = self._inside("machines", node)
        self._lab.spawn(machine, f"{machine}/console.log", "container", machine, self._bridge, CONTAINER_MASKS, *binds)

    def state(self, node: str) -> MachineState:
        if self._inside("machines", node) in self._lab.running():
            return "running"
        return "stopped" if self._tags(node) else "absent"

    def shut_down(self, node: str) -> None:
        self._lab.terminate(self._inside("machines", node))

    def keep_disk(self, node: str, label: str) -> str:
        record, name = self._record(), f"volumes/{node}.kept-{label}"
        if not (record and (self._folder / "machines" / node / "upper").exists()):
            return ""
        store(self._folder / "record.json", record.owning([], [name]).model_dump_json())
        self._lab.run("kill", self._inside("machines", node))
        self._lab.run("keep", self._inside("machines", node), self._inside(name))
        return str(self._folder / name)

    def _remove(self, name: str) -> None:
        self._lab.run("remove", self._inside(name))

    def destroy(self, nodes: Collection[str]) -> None:
        if record := self._record():
            self._drop(record, {f"machines/{node}" for node in nodes}.intersection(record.disks))

    def _drop(self, record: Record, names: Collection[str]) -> None:
        each(names, self._remove, at_once=16)
        self._claimed = record.without(names)
        store(self._folder / "record.json", self._claimed.model_dump_json())

    def console(self, node: str) -> str:
        file = self._folder / "machines" / node / "console.log"
        return file.read_text(errors="replace") if file.exists() else ""

    def release(self, *, delete_data: bool) -> None:
        if record := self._record():
            self._drop(record, [*record.disks, *(record.volumes if delete_data else ())])
            self._lab.run("unbridge", self._bridge)
            if not self._claimed.volumes:
                (self._folder / "record.json").unlink()
                for folder in (self._folder / "machines", self._folder / "volumes", self._folder):
                    if folder.exists() and not any(folder.iterdir()):
                        folder.rmdir()

    def export(self, node: str, archive: Path, paths: Sequence[str]) -> None:
        """Stop the container, and pack all that it changed under these paths as a layer."""
        self._lab.run("export", self._inside("machines", node), archive, archive.parent.name, *paths)

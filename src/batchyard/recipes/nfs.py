"""File systems of a site's own NFS servers. They are mounted and watched; nothing in them is ever written."""

import shlex
from typing import Annotated, Self

from pydantic import Field, model_validator

from batchyard.model.checks import Reaches, Succeeds
from batchyard.model.errors import InputError
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Link, Package
from batchyard.model.schema import matching
from batchyard.model.view import NodeView
from batchyard.recipes.mounts import Guarded, MountPoint, Option, guarded

SOURCE = r"[A-Za-z0-9][A-Za-z0-9.-]*:(/|(/[\w.@+=-]+)+/?)"
# batchyard makes folders and changes owners under these.
_OURS = ("home", "srv", "etc", "opt/builds", "opt/batchyard", "var", "usr", "run", "root")
_UNNEEDED = ("rpcbind.service", "rpcbind.socket", "rpc-statd.service", "rpc-statd-notify.service", "nfs-idmapd.service")
_TRY = """folder=$(mktemp -d)
timeout 60 mount -t {kind} -o ro,soft,retry=0,timeo=50,retrans=1,{options} {source} "$folder" || exit
stat -f "$folder" >/dev/null; status=$?; umount "$folder"; exit $status"""


class Export(Guarded):
    options: tuple[Option, ...] = Field(default=(), description="Mount options, after `hard,nosuid,nodev`.")

    @property
    def kind(self) -> str:
        return "nfs" if {"vers=3", "nfsvers=3"}.intersection(self.options) else "nfs4"

    @model_validator(mode="after")
    def _needs_no_daemon(self) -> Self:
        if self.kind == "nfs" and "nolock" not in self.options:
            raise ValueError('nodes run no lock daemon for NFS 3; use NFS 4, or add the option "nolock"')
        if any(option.startswith("sec=krb5") for option in self.options):
            raise ValueError("jobs have no Kerberos tickets, so they could not use a mount with sec=krb5")
        return self


class Mount(Export):
    source: Annotated[str, matching(SOURCE, "an export, such as files.example.org:/data")] = Field(
        description="`SERVER:/PATH`."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, data: object) -> object:
        return {"source": data} if isinstance(data, str) else data


class Settings(Attributes):
    mounts: dict[MountPoint, Mount] = Field(default_factory=dict, description="By mount point. A source alone will do.")

    @model_validator(mode="after")
    def _apart(self) -> Self:
        for where in self.mounts:
            for taken in (*(f"/{name}" for name in _OURS), *(other for other in self.mounts if other != where)):
                if f"{where}/".startswith(f"{taken}/") or taken.startswith(f"{where}/"):
                    advice = "for the homes, set home.source" if where == "/home" else "choose another mount point"
                    clash = "is the node's own" if where == taken else f"and {taken} would lie in one another"
                    raise ValueError(f"{where} {clash}; {advice}")
        return self


def client(*, serves: bool = False) -> Yields:
    yield Package(debian="nfs-kernel-server" if serves else "nfs-common", el="nfs-utils")
    for unit in _UNNEEDED:  # NFS 4 with numeric ids needs none
        yield Link(f"/etc/systemd/system/{unit}", "/dev/null", phase="install")


def _flows(where: str, source: str, export: Export) -> Yields:
    server = source.partition(":")[0]
    yield Reaches(server, 2049, f"NFS, for {where}")
    if export.kind == "nfs":
        yield Reaches(server, 111, f"NFS 3, for {where}; also the port of its mountd")


def mounted(node: NodeView, where: str, source: str, export: Export) -> Yields:
    if node.is_container:
        raise InputError(f'containers cannot mount NFS, as for {where}; use VMs, as the site "lab" has')
    yield from (*client(), *_flows(where, source, export))
    options, check = ("hard", "nosuid", "nodev", *export.options), 'stat -f "$1" >/dev/null'
    yield from guarded(where, export, check, source=source, kind=export.kind, options=options, covers=where == "/home")


def tried(node: NodeView, where: str, source: str, export: Export) -> Yields:
    """For `site check`: mounted for a moment, and only to read."""
    if not node.is_container:
        options = ",".join(option for option in ("nosuid", *export.options) if option not in ("rw", "hard"))
        yield from (*client(), *_flows(where, source, export))
        yield Succeeds(f"mounting {where}", _TRY.format(kind=export.kind, options=options, source=shlex.quote(source)))


@recipe("nfs", Settings)
def nfs(node: NodeView, settings: Settings) -> Yields:
    for where, mount in settings.mounts.items():
        yield from mounted(node, where, mount.source, mount)


@recipe("nfs.probe", Settings)
def probe(node: NodeView, settings: Settings) -> Yields:
    for where, mount in settings.mounts.items():
        yield from tried(node, where, mount.source, mount)

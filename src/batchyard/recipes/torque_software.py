"""Where Torque's programs come from: the distribution, a site's repository, or a site's archive."""

from typing import Self

from pydantic import Field, model_validator

from batchyard.model.errors import InputError
from batchyard.model.recipe import Attributes, Yields
from batchyard.model.resources import Build, Command, File, Link, Package, Template
from batchyard.model.schema import Sha256, Url
from batchyard.model.secret import Supplied
from batchyard.model.view import NodeView
from batchyard.recipes.builds import PackageName
from batchyard.recipes.sources import repository

PREFIX = "/opt/batchyard/torque"
_UNPACK, _ARCHIVE = "/usr/local/libexec/unpack-torque", "/var/tmp/torque.tar.gz"
_PROGRAMS = {
    "bin": "pbsdsh pbsnodes qalter qdel qdisable qenable qhold qmgr qmove qrerun qrls qrun qselect qsig qstart qstat "
    "qstop qsub qterm tracejob",
    "sbin": "momctl pbs_mom pbs_sched pbs_server trqauthd",
}


class Software(Attributes):
    archive: str | None = Field(
        default=None, description="A tar.gz of an install prefix, by its path from the project's folder."
    )
    sha256: Sha256 | None = Field(default=None, description="The archive's checksum.")
    libraries: tuple[PackageName, ...] | None = Field(
        default=None, description="Packages that the archive's programs need. With none, libxml2, readline and Tcl."
    )
    repository: Url | None = Field(default=None, description="A repository with `torque-server` and its kin.")
    key: Url | None = Field(default=None, description="Its signing key. With none, the repository must use https.")
    suite: str = Field(default="./", pattern=r"^[\w./-]+( [\w-]+)*$", description="For apt: its suite and components.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.archive) != bool(self.sha256):
            raise ValueError('"archive" and "sha256" go together')
        if "://" in (self.archive or ""):
            raise ValueError('"archive" is a file on this machine, not a URL; download it first')
        if self.archive and self.repository:
            raise ValueError('give "archive" or "repository", not both')
        return self


def software(node: NodeView, settings: Software, *parts: str) -> Yields:
    """`parts` are the ends of the packages' names. An archive has them all."""
    if settings.archive and settings.sha256:
        yield from _from_archive(node, settings, Supplied(settings.archive, settings.sha256))
        return
    if settings.repository:
        yield from repository(node, "torque", settings.repository, settings.key, settings.suite)
    elif node.os.family != "el":
        raise InputError(
            f"{node.os.name} has no Torque packages, and no other source is given.\n"
            'Set torque.archive with torque.sha256, or torque.repository; see "Torque" in docs/batch.md.'
        )
    yield Package(debian="torque-common", el="torque")
    yield from (Package(f"torque-{part}") for part in parts)


def _from_archive(node: NodeView, settings: Software, archive: Supplied) -> Yields:
    usual = node.os.pick(
        debian12=("libxml2", "libreadline8", "libtcl8.6"),
        debian13=("libxml2", "libreadline8t64", "libtcl8.6"),
        ubuntu22=("libxml2", "libreadline8", "libtcl8.6"),
        ubuntu24=("libxml2", "libreadline8t64", "libtcl8.6"),
        el=("libxml2", "readline", "tcl"),
    )
    libraries = [Package(name) for name in (usual if settings.libraries is None else settings.libraries)]
    using = [*libraries, File(_ARCHIVE, archive), Template(_UNPACK, "torque/unpack.sh.j2", mode=0o755)]
    build = Build(PREFIX, run=f"{_UNPACK} {_ARCHIVE}", makes="sbin/pbs_server", using=using)
    search = File("/etc/ld.so.conf.d/batchyard-torque.conf", f"{PREFIX}/lib\n{PREFIX}/lib64\n")
    yield from (*libraries, build, search)
    yield Command("register Torque's library", run="ldconfig", on_change=[build, search])
    for folder, names in _PROGRAMS.items():
        yield from (Link(f"/usr/local/{folder}/{name}", f"{PREFIX}/{folder}/{name}") for name in names.split())

"""A network file system under guard: mounted, watched by a check that cannot hang, and required by the node's jobs."""

from typing import Annotated

from pydantic import Field

from batchyard.model.checks import Succeeds
from batchyard.model.recipe import Attributes, Yields
from batchyard.model.resources import Command, Resource, Service, Template
from batchyard.model.schema import matching

GUARD = "/usr/local/sbin/batchyard-mount"

MountPoint = Annotated[str, matching(r"(/\w[\w.-]*)+", "an absolute path of letters, digits, - _ and .")]
Option = Annotated[str, matching(r"[\w.=:@/-]+", "one mount option")]


class Guarded(Attributes):
    required: bool = Field(default=True, description="Whether a worker that lacks it takes no jobs.")
    patience: int = Field(default=30, ge=1, description="Seconds without an answer after which it counts as missing.")


def guarded(
    where: str,
    guard: Guarded,
    check: str,
    *,
    source: str = "",
    kind: str = "",
    options: tuple[str, ...] = (),
    release: str = "",
    covers: bool = False,
    restart_on: tuple[Resource, ...] = (),
) -> Yields:
    """`check` and `release` are shell: one must succeed while all is well, the other runs after the unmount.

    With no `source`, something else mounts it, and it is only watched. With `covers`, the folder may hold files, and
    is left as it is.
    """
    name = where[1:].replace("/", "-")
    values = {"where": where, "source": source, "kind": kind, "options": ",".join(options), "release": release}
    values |= {"covers": "yes"} if covers else {}
    mount = Template(f"/etc/batchyard/mounts/{name}.mount", "mounts/values.j2", values=values)
    # Apart, since the guard takes these up without a new mount.
    values = {"check": check, "required": "yes" if guard.required else "", "patience": str(guard.patience)}
    yield from (mount, Template(f"/etc/batchyard/mounts/{name}.watch", "mounts/values.j2", values=values))
    yield Template(GUARD, "mounts/guard.sh.j2", mode=0o755, phase="install")
    yield Template("/etc/systemd/system/batchyard-mount@.service", "mounts/guard.service.j2", phase="install")
    yield Service(f"batchyard-mount@{name}", restart_on=[mount, *restart_on], disruptive=bool(source))
    if guard.required:
        yield Command(
            f"wait for {where}",
            run=f"{GUARD} await {name}",
            unless=f"{GUARD} state {name}",
            on_change=[mount, *restart_on],
        )
    yield Succeeds(f"{where} answers", f"{GUARD} state {name} >&2")

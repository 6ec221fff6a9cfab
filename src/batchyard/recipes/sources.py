"""Where packages come from, beyond the distribution itself."""

import shlex

from pydantic import Field

from batchyard.model.errors import InputError
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, Package, Resource, Template
from batchyard.model.view import NodeView


class Settings(Attributes):
    epel: bool = Field(default=True, description="On Enterprise Linux, enable EPEL and CRB. Off, the image has them.")


@recipe("sources", Settings)
def sources(node: NodeView, settings: Settings) -> Yields:
    if node.os.family == "el" and settings.epel:
        yield Package("epel-release", phase="sources")
        yield Package("dnf-plugins-core", phase="sources")
        yield Command(
            "enable the repository CRB",
            run="dnf config-manager --set-enabled crb",
            unless=r"sed -sn '/^\[crb\]/,/^$/p' /etc/yum.repos.d/*.repo | grep -qx 'enabled *= *1'",
            phase="sources",
        )


def repository(node: NodeView, name: str, url: str, key: str | None, suite: str = "./") -> list[Resource]:
    """`key` is the URL of the signing key. `suite` is apt's, with its components; the default is a flat repository."""
    if not key and not url.startswith("https:"):
        raise InputError(f"anybody on the way could change the packages from {url}; give its key, or use https")
    if node.os.family == "el":
        path = f"/etc/yum.repos.d/batchyard-{name}.repo"
        return [Template(path, "sources/dnf.repo.j2", name=name, url=url, key=key, phase="sources")]
    ring = f"/etc/apt/keyrings/batchyard-{name}.{'gpg' if key.endswith('.gpg') else 'asc'}" if key else None
    path = f"/etc/apt/sources.list.d/batchyard-{name}.list"
    listing = Template(path, "sources/apt.list.j2", url=url, suite=suite, key=key, ring=ring, phase="sources")
    if not (key and ring):
        return [listing]
    fetch = shlex.join(
        ["/usr/lib/apt/apt-helper", "-o", "APT::Sandbox::User=root", "download-file", key, f"{ring}.new"]
    )
    run = f"rm -f {ring}.new; {fetch}; mv {ring}.new {ring}"
    return [
        listing,
        Command(
            f"fetch the key of {name}",
            run=run,
            unless=f"test -s {ring}",
            on_change=[listing],
            online=True,
            phase="sources",
        ),
    ]

"""A site's proxy for logins and jobs, and its certificate authorities."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field

from batchyard.model.checks import Reaches
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Command, File
from batchyard.model.schema import Url, matching
from batchyard.model.secret import Supplied
from batchyard.model.view import NodeView
from batchyard.recipes.builds import environment

SITE_AUTHORITIES = {
    "debian": "/usr/local/share/ca-certificates/batchyard.crt",
    "el": "/etc/pki/ca-trust/source/anchors/batchyard.crt",
}


def _no_login(url: object) -> object:
    if "@" in str(url):
        raise ValueError("every user could read a password here, so the proxy must admit the nodes by their addresses")
    return url


class Settings(Attributes):
    proxy: Annotated[Url, BeforeValidator(_no_login)] | None = Field(
        default=None, description="For HTTP and HTTPS, in logins and jobs."
    )
    no_proxy: tuple[Annotated[str, matching(r"[\w.:/*-]+", "a host, a domain or a network")], ...] = Field(
        default=(), description="What is reached directly, besides the cluster's subnets and domain."
    )
    authorities: tuple[str, ...] = Field(
        default=(), description="Files with certificates that nodes trust, by their paths from the project's folder."
    )


def reaching(url: str, purpose: str) -> Reaches:
    parts = urlsplit(url)
    usual = {"http": 80, "https": 443, "ldap": 389, "ldaps": 636}[parts.scheme]
    return Reaches(parts.hostname or "", parts.port or usual, purpose)


@recipe("network", Settings)
def network(node: NodeView, settings: Settings) -> Yields:
    if settings.authorities:
        content = "".join(str(Supplied(path, certificates=True)) for path in settings.authorities)
        bundle = File(node.os.pick(**SITE_AUTHORITIES), content, phase="sources")
        update = node.os.pick(debian="update-ca-certificates --fresh", el="update-ca-trust")
        yield bundle
        yield Command("trust the site's authorities", run=update, undo=update, on_change=[bundle], phase="sources")
    if settings.proxy:
        cluster, domain = node.cluster, node.settings["names"].domain
        own = ["localhost", "127.0.0.1", *cluster.subnets.values(), *([f".{domain}"] if domain else [])]
        direct = ",".join(
            map(str, dict.fromkeys([*own, *cluster.names.aliases(cluster.head.name), *settings.no_proxy]))
        )
        yield environment(10, "network", proxy=settings.proxy, direct=direct)
        yield reaching(settings.proxy, "the proxy")

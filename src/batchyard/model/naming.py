"""Host names. batchyard calls a node `<pool>-<n>`; its system, DNS and the scheduler may follow a site's pattern."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

USUAL = "{pool}-{number}"
JOINING = "{cluster}-{pool}-{number}"  # among other people's nodes


def mark_of(cluster: str) -> str:
    """The feature by which a cluster knows its own nodes at an outside server."""
    return f"batchyard_{cluster}"


def checked_pattern(pattern: str) -> str:
    if not re.fullmatch(
        r"([a-z]|\{cluster\}|\{pool\})([a-z0-9-]|\{cluster\}|\{pool\})*\{number(:0[1-9]d?)?\}", pattern
    ):
        raise ValueError(
            f"{pattern!r:.60} is not a pattern such as wn{{number:03}}: "
            "lower-case letters, digits, hyphens, {cluster} and {pool}, and at its end {number}"
        )
    return pattern


def stencil(pattern: str, cluster: str, pool: str, domain: str | None) -> str:
    """The pool's full names, with a # for each digit that the number has at least: `wn###.example.org`."""
    return re.sub(r"\{number(?::0(\d)d?)?\}", lambda found: "#" * int(found[1] or 1), pattern).format(
        cluster=cluster, pool=pool
    ) + (f".{domain}" if domain else "")


@dataclass(frozen=True)
class HostNames:
    stencils: Mapping[str, str]  # by pool

    def _stencil(self, pool: str) -> str:
        return self.stencils.get(pool, f"{pool}-#")

    @property
    def are_usual(self) -> bool:
        return all(text.partition(".")[0] == f"{pool}-#" for pool, text in self.stencils.items())

    @property
    def are_bare(self) -> bool:
        return not any("." in text for text in self.stencils.values())

    def full(self, node: str) -> str:
        pool, _, number = node.rpartition("-")
        width = (text := self._stencil(pool)).count("#")
        return text.replace("#" * width, number.zfill(width))

    def host(self, node: str) -> str:
        return self.full(node).partition(".")[0]

    def span(self, pool: str, last: int) -> str:
        """All the pool's hosts, as `wn[001-200]`."""
        width = (text := self._stencil(pool)).count("#")
        return f"{text.partition('#')[0]}[{1:0{width}}-{last:0{width}}]"

    def aliases(self, node: str) -> tuple[str, ...]:
        """All that lead to it, the canonical one first."""
        host, dot, domain = self.full(node).partition(".")
        return tuple(dict.fromkeys([host + dot + domain, host, node, node + dot + domain]))

    def node(self, host: str) -> str | None:
        """From a short or a full name. None if it fits no pool."""
        host = host.partition(".")[0]
        for pool, text in self.stencils.items():
            number = host.removeprefix(text.partition("#")[0])
            if number.isascii() and number.isdigit() and self.host(node := f"{pool}-{int(number)}") == host:
                return node
        return None


# The reason of the drain with which a worker joins an outside server. Its first words mark a drain as batchyard's.
UNTRIED = "batchyard: to prove it"

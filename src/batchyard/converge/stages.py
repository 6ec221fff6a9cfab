"""The two stages of converging a node. A bake is the first alone."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from batchyard.converge.change import Script
from batchyard.converge.compare import Change, compare
from batchyard.converge.ledger import Ledger
from batchyard.converge.manifest import manifest_of
from batchyard.converge.probe import Seen, probe
from batchyard.converge.target import Target
from batchyard.model.errors import BatchyardError, listed
from batchyard.model.resources import PHASES, Phase
from batchyard.model.wanted import Need, Wanted

# Told of changes just before they are made, with what they were decided on.
Announce = Callable[[Sequence[Change], Seen], None]


class Peers(Protocol):
    """The other nodes of a run."""

    def are_ready(self, needs: Collection[Need]) -> bool: ...

    def wait_for(self, needs: Collection[Need]) -> None: ...

    def finished(self, recipe: str) -> None:
        """This node has got that far."""


def install(target: Target, wanted: Wanted, seen: Seen, announce: Announce) -> Seen:
    """Packages and the rest of the install phase. Gives the node's state afterwards."""
    link, ledger = target.link, Ledger()
    changes = compare(wanted, seen, ledger, ["install"])
    if packages := [change.name for change in changes if change.kind == "package"]:
        from batchyard.converge.operations import install_packages  # pyinfra is slow to import

        first = [change for change in changes if change.kind == "package" or change.name.startswith("/etc/apt/")]
        announce(first, seen)
        script = Script(wanted, seen, ledger)
        script.claim(manifest_of(wanted.resources[change.resource] for change in first))
        script.write(first)
        script.send(link)
        install_packages(target, packages)
        seen = probe(link, wanted)
        if missing := [name for name in packages if name not in seen.packages]:
            raise BatchyardError(f"{link.name} still lacks {listed(missing)}; name a real package, not a virtual one")
        changes = compare(wanted, seen, ledger, ["install"])
    if changes:
        announce(changes, seen)
        configure(target, wanted, seen, ledger, changes, ["install"])
        seen = probe(link, wanted)
    return seen


def configure(
    target: Target,
    wanted: Wanted,
    seen: Seen,
    ledger: Ledger,
    changes: Sequence[Change],
    phases: Collection[Phase] = PHASES,
    peers: Peers | None = None,
    *,
    complete: bool = False,
) -> None:
    """Make the changes in one script, which is cut only where a recipe's server is not ready yet.

    `complete` says that no removal was left out, so the manifest can drop what is no longer declared.
    """
    owned = manifest_of(resource for resource in wanted.resources.values() if resource.phase in phases)
    finished = peers.finished if peers else lambda _: None
    script = Script(wanted, seen, ledger)
    script.claim(owned)
    script.write(changes)
    script.enable(changes)
    active = {wanted.recipe_of.get(c.resource) for c in changes if c.kind in ("service", "command")}
    needs: set[Need] = set()
    for recipe, own_needs in wanted.needs.items() if changes else ():
        needs |= own_needs
        if peers and recipe in active and not peers.are_ready(needs):
            script.send(target.link, finished, last=False)
            peers.wait_for(needs)
        script.activate(changes, recipe)
    if complete:
        script.settle(owned)
    script.send(target.link, finished)

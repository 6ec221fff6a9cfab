"""The two stages of converging a node. A bake is the first alone."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Protocol

from batchyard.converge.builds import Supply, deliver
from batchyard.converge.change import Script
from batchyard.converge.compare import Change, compare, stale_sources
from batchyard.converge.ledger import Ledger
from batchyard.converge.manifest import manifest_of
from batchyard.converge.probe import Seen, probe
from batchyard.converge.target import Target
from batchyard.model.errors import BatchyardError, listed
from batchyard.model.resources import BAKED, PHASES, Build, Command, Phase
from batchyard.model.wanted import Need, Wanted

# Told of changes just before they are made, with what they were decided on.
Announce = Callable[[Sequence[Change], Seen], None]


class Peers(Protocol):
    """The other nodes of a run."""

    def are_ready(self, needs: Collection[Need]) -> bool: ...

    def wait_for(self, needs: Collection[Need]) -> None: ...

    def finished(self, recipe: str) -> None:
        """This node has got that far."""


def install(target: Target, wanted: Wanted, seen: Seen, announce: Announce, supply: Supply) -> Seen:
    """The phases that can be baked. In each, packages come first and builds last. Gives the node's state afterwards."""
    link, ledger = target.link, Ledger()
    for phase in BAKED:
        changes = compare(wanted, seen, ledger, [phase])
        if packages := [change for change in changes if change.kind == "package"]:
            seen = _install_packages(target, wanted, seen, announce, packages)
            changes = compare(wanted, seen, ledger, [phase])
        if rest := [change for change in changes if change.kind != "build"]:
            announce(rest, seen)
            configure(target, wanted, seen, ledger, rest, [phase])
        for change in changes:
            if isinstance(build := wanted.resources[change.resource], Build):
                announce([change], seen)
                deliver(link, build, supply)
        if changes:
            seen = probe(link, wanted)
    return seen


def _install_packages(target: Target, wanted: Wanted, seen: Seen, announce: Announce, new: Sequence[Change]) -> Seen:
    from batchyard.converge.operations import install_packages  # pyinfra is slow to import

    stale = stale_sources(wanted, seen) if wanted.is_whole else []
    announce([*stale, *new], seen)
    script = Script(wanted, seen, Ledger())
    script.write([*stale, *new])
    script.disown(stale)
    script.send(target.link)
    names = [change.name for change in new]
    install_packages(target, names, list(wanted.resources.values()))
    seen = probe(target.link, wanted)
    if missing := [name for name in names if name not in seen.packages]:
        raise BatchyardError(
            f"{target.link.name} still lacks {listed(missing)}; name a real package, not a virtual one"
        )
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
    with ExitStack() as stack:
        if any(isinstance(found := wanted.resources.get(c.resource), Command) and found.online for c in changes):
            from batchyard.converge.network import lent_network

            stack.enter_context(lent_network(target, wanted.resources.values()))
        for recipe, own_needs in wanted.needs.items() if changes else ():
            needs |= own_needs
            if peers and recipe in active and not peers.are_ready(needs):
                script.send(target.link, finished, last=False)
                peers.wait_for(needs)
            script.activate(changes, recipe)
        if complete:
            script.settle(owned)
        script.send(target.link, finished)

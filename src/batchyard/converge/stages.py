"""The two stages of converging a node. A bake is the first alone."""

from collections.abc import Callable, Collection, Sequence

from batchyard.converge.change import Script
from batchyard.converge.compare import Change, compare
from batchyard.converge.ledger import Ledger
from batchyard.converge.manifest import manifest_of
from batchyard.converge.probe import Seen, probe
from batchyard.converge.target import Target
from batchyard.model.errors import BatchyardError, listed
from batchyard.model.resources import PHASES, Phase
from batchyard.model.wanted import Wanted

# Told of changes just before they are made, with what they were decided on.
Announce = Callable[[Sequence[Change], Seen], None]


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
    wait_for_servers: Callable[[], None] | None = None,
) -> None:
    """Make the changes. Files are written while the servers that the node needs are still being configured."""
    owned = manifest_of(resource for resource in wanted.resources.values() if resource.phase in phases)
    script = Script(wanted, seen, ledger)
    script.claim(owned)
    script.write(changes)
    script.enable(changes)
    if wait_for_servers and any(change.kind in ("service", "command") for change in changes):
        script.send(target.link)
        wait_for_servers()
    script.activate(changes)
    if len(phases) == len(PHASES):
        script.settle(owned)
    script.send(target.link)

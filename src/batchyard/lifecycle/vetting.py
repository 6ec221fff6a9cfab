"""Refuses accounts that clash with a site's directory, before any node or the ledger has them."""

from collections.abc import Iterator

from batchyard.converge import stages
from batchyard.converge.compare import compare, stamp
from batchyard.converge.ledger import Ledger
from batchyard.converge.probe import Seen, probe
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.checks import Vetting
from batchyard.model.errors import BatchyardError, InputError, last_lines
from batchyard.model.resources import Command, File, Group, User
from batchyard.model.wanted import Wanted


def _rows(wanted: Wanted, ledger: Ledger) -> Iterator[str]:
    """The head has all the cluster's people."""
    for user in wanted.of(User):
        yield f"user {user.name} {ledger.uids[user.name]}"
        if not user.group:
            yield f"group {user.name} {user.gid or ledger.uids[user.name]}"
    yield from (f"group {group.name} {group.gid}" for group in wanted.of(Group))
    yield from (f"former {name} {uid}" for name, uid in ledger.uids.items())


def _is_due(wanted: Wanted, recipe: str, seen: Seen, ledger: Ledger) -> bool:
    """For a new account, or until the recipe's commands have run with its present settings."""
    commands = [each.key for each in wanted.of(Command) if wanted.recipe_of[each.key] == recipe and each.on_change]
    return (
        any(user.name not in seen.users for user in wanted.of(User))
        or any(group.name not in seen.groups for group in wanted.of(Group))
        or any(stamp(wanted, key, ledger) not in seen.stamps for key in commands)
    )


def vet(live: LiveCluster, seen: Seen, ledger: Ledger, announce: stages.Announce) -> Seen:
    """`ledger` has the uids to come. The head first gets what it needs to ask. Gives its state afterwards."""
    wanted, target = live.wanted(live.head), live.target(live.head)
    for recipe, check in wanted.checks:
        if not (isinstance(check, Vetting) and _is_due(wanted, recipe, seen, ledger)):
            continue
        own = {file.key for file in wanted.of(File) if wanted.recipe_of[file.key] == recipe}
        own |= {key for key, other in wanted.recipe_of.items() if other in check.needs}
        means = wanted.only(lambda each, own=own: each.key in own)  # type: ignore[misc]
        if changes := compare(means, seen, ledger, ["configure", "join"]):
            announce(changes, seen)
            stages.configure(target, means, seen, ledger, changes, ["configure", "join"])
            seen = probe(target.link, wanted)
        reply = target.link.run(check.command, "".join(f"{row}\n" for row in _rows(wanted, ledger)).encode())
        if reply.status:
            raise BatchyardError(f"{live.head} made no account, as {reply.err.decode(errors='replace').strip()}")
        if reply.text.strip():
            raise InputError(
                f"{live.blueprint.cluster.source.at()}: one person could get another's files, so no account was made:\n"
                f"{last_lines(reply.text)}\nRemove such a user or group, or give it a name and a number that are free."
            )
    return seen

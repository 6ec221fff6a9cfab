"""Decides, with no I/O, how a node differs from what is wanted."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from batchyard.converge.ledger import Ledger
from batchyard.converge.manifest import UNDO
from batchyard.converge.probe import Seen, SeenEntry, SeenService
from batchyard.model.errors import BatchyardError
from batchyard.model.resources import (
    PHASES,
    Build,
    Command,
    Directory,
    Entry,
    File,
    Group,
    Link,
    Owned,
    Package,
    Phase,
    Service,
    User,
)
from batchyard.model.secret import reveal
from batchyard.model.wanted import Wanted

# Users' data lives under these. A file there that is no longer declared is left alone.
KEPT = ("/home/", "/srv/")
RUNNING = ("active", "reloading")
NOT_ENABLED = ("", "disabled", "masked", "masked-runtime", "enabled-runtime", "linked")


@dataclass(frozen=True)
class Change:
    resource: str  # a resource's key
    action: str
    reason: str = ""
    disruptive: bool = False
    diff: str = field(default="", compare=False)

    @property
    def kind(self) -> str:
        return self.resource.partition(" ")[0]

    @property
    def name(self) -> str:
        return self.resource.partition(" ")[2]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def stamp_prefix(key: str) -> str:
    return _digest(key)


def stamp(wanted: Wanted, key: str, ledger: Ledger) -> str:
    """The name of the file that says: this service was started, or this command run, with exactly these resources."""
    states = []
    for other in (wanted.resources[watched] for watched in wanted.watches[key]):
        states.append(sha256(other, ledger) if isinstance(other, File) else other.fingerprint)
    if isinstance(command := wanted.resources[key], Command):
        states.append(command.run)
    return f"{stamp_prefix(key)}.{_digest(' '.join(states))}"


def content(file: File, ledger: Ledger) -> bytes:
    return reveal(file.data, ledger.value_of) if file.secrets else file.data


def sha256(file: File, ledger: Ledger) -> str:
    return hashlib.sha256(content(file, ledger)).hexdigest() if file.secrets else file.sha256


def compare(wanted: Wanted, seen: Seen, ledger: Ledger, phases: Collection[Phase] = PHASES) -> list[Change]:
    """The changes, removals first. Only a comparison of all phases removes anything."""
    chosen = [resource for resource in wanted.resources.values() if resource.phase in phases]
    holders = [{row[0]: name for name, row in table.items()} for table in (seen.users, seen.groups)]
    found: dict[str, tuple[str, str] | None] = {}
    for resource in chosen:
        match resource:
            case File():
                found[resource.key] = _file(resource, seen, ledger)
            case Directory():
                found[resource.key] = _directory(resource, seen.entries.get(resource.name))
            case Link():
                found[resource.key] = _link(resource, seen.entries.get(resource.name))
            case Build():
                found[resource.key] = _build(resource, seen)
            case Package():
                found[resource.key] = None if resource.name in seen.packages else ("install", "")
            case User():
                found[resource.key] = _user(resource, ledger.uids[resource.name], seen, *holders)
            case Group():
                found[resource.key] = _group(resource.name, resource.gid, resource.members, seen, holders[1])

    def outdated(key: str) -> str:
        if changed := [other for other in wanted.watches.get(key, ()) if found.get(other)]:
            return f"for {changed[0]}"
        return "its settings are new" if key in wanted.watches and stamp(wanted, key, ledger) not in seen.stamps else ""

    for resource in chosen:
        match resource:
            case Service():
                found[resource.key] = _service(seen.services.get(resource.name, SeenService()), outdated(resource.key))
            case Command() if (reason := outdated(resource.key)) or resource.name in seen.unmet:
                found[resource.key] = "run", reason

    changes = list(_removals(wanted, seen)) if len(phases) == len(PHASES) else []
    for resource in chosen:
        if difference := found.get(resource.key):
            disruptive = isinstance(resource, Service) and resource.disruptive and difference[0] == "restart"
            changes.append(Change(resource.key, *difference, disruptive))
    return changes


def harmless(changes: Collection[Change], wanted: Wanted) -> list[Change]:
    """The changes that a node with running jobs can take while the others wait for its drain."""
    waiting = {change.resource for change in changes if change.disruptive or change.action == "stop"}
    waiting |= {watched for key in waiting for watched in wanted.watches.get(key, ())}
    if any(change.action == "stop" for change in changes):  # a service that still runs keeps its files
        revoking = ("user ", "group ", "file /etc/ssh/")
        waiting |= {
            c.resource for c in changes if c.action in ("remove", "undo") and not c.resource.startswith(revoking)
        }
    return [change for change in changes if change.resource not in waiting]


def stale_sources(wanted: Wanted, seen: Seen) -> list[Change]:
    """Repositories that are no longer declared. One that is dead would stop every install, so they go first."""
    return [change for change in _removals(wanted, seen) if change.name.startswith(("/etc/apt/", "/etc/yum.repos.d/"))]


def _removals(wanted: Wanted, seen: Seen) -> Iterator[Change]:
    gone = [key for key in reversed(list(seen.manifest)) if key not in wanted.resources]
    paths = {entry.name for entry in wanted.of(Entry)} if gone else set()  # a file may give way to a link
    for key in gone:
        kind, _, name = key.partition(" ")
        if seen.manifest[key].startswith(UNDO):
            yield Change(key, "undo", "no longer declared")
        elif kind != "command" and not name.startswith(KEPT) and name not in paths:
            disruptive = seen.manifest[key] == "disruptive"
            yield Change(key, "stop" if kind == "service" else "remove", "no longer declared", disruptive)


def _ownership(resource: Owned, entry: SeenEntry) -> list[str]:
    faults = [f"mode {entry.mode:04o} -> {resource.mode:04o}"] if entry.mode != resource.mode else []
    if (entry.owner, entry.group) != (resource.owner, resource.group):
        faults.append(f"owner {entry.owner}:{entry.group} -> {resource.owner}:{resource.group}")
    return faults


def _file(file: File, seen: Seen, ledger: Ledger) -> tuple[str, str] | None:
    if not (entry := seen.entries.get(file.name)):
        return "create", ""
    if entry.type != "f":
        return "update", "not a plain file"
    faults = (["content"] if seen.sha256.get(file.name) != sha256(file, ledger) else []) + _ownership(file, entry)
    return ("update", ", ".join(faults)) if faults else None


def _directory(directory: Directory, entry: SeenEntry | None) -> tuple[str, str] | None:
    if not entry:
        return "create", ""
    if directory.once:
        return None
    faults = _ownership(directory, entry) if entry.type == "d" else ["not a directory"]
    return ("update", ", ".join(faults)) if faults else None


def _link(link: Link, entry: SeenEntry | None) -> tuple[str, str] | None:
    if not entry:
        return "create", f"to {link.target}"
    return None if (entry.type, entry.target) == ("l", link.target) else ("update", f"to {link.target}")


def _build(build: Build, seen: Seen) -> tuple[str, str] | None:
    if not (entry := seen.entries.get(build.name)):
        return "install", ""
    if entry.type != "l":
        raise BatchyardError(f"{build.name} was put there by other means, and is left untouched; move it away")
    if entry.target != build.store:
        return "install", "its settings are new"
    return None if f"{build.store}/{build.makes}" in seen.entries else ("install", f"{build.makes} is missing")


def _user(user: User, uid: int, seen: Seen, users: dict[int, str], groups: dict[int, str]) -> tuple[str, str] | None:
    gid = user.gid or uid
    number, old_gid, shell = seen.users.get(user.name, (uid, gid, None))
    if number != uid:
        raise BatchyardError(f"user {user.name} should have uid {uid}, but another account has that name")
    if (other := users.get(uid, user.name)) != user.name:
        raise BatchyardError(f"user {user.name} should have uid {uid}, but {other} has that number")
    lacks_group = not user.group and _group(user.name, gid, (), seen, groups) == ("create", "")
    if shell is None:
        return "create", ""
    faults = [f"shell {shell} -> {user.shell}"] * (shell != user.shell) + [f"gid {old_gid} -> {gid}"] * (old_gid != gid)
    return ("update", ", ".join(faults) or "its group") if faults or lacks_group else None


def _group(name: str, gid: int, members: Collection[str], seen: Seen, groups: dict[int, str]) -> tuple[str, str] | None:
    old_gid, old_members = seen.groups.get(name, (gid, None))
    if old_gid != gid:
        raise BatchyardError(f"group {name} has gid {old_gid}, and so have its files; it cannot move to {gid}")
    if (other := groups.get(gid, name)) != name:
        raise BatchyardError(f"group {name} should have gid {gid}, but {other} has that number")
    if old_members is None:
        return "create", ""
    return None if old_members == ",".join(members) else ("update", "members")


def _service(service: SeenService, outdated: str) -> tuple[str, str] | None:
    if service.active in ("inactive", "failed"):
        return "start", "it failed" if service.active == "failed" else ""
    if outdated:
        return "restart", outdated
    if service.active not in RUNNING:
        return "start", f"it is {service.active}"
    return ("enable", "") if service.enabled in NOT_ENABLED else None

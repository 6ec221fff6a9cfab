"""Turns a list of changes into one script with its files, and sends that to the node."""

import io
import tarfile
from collections.abc import Sequence
from importlib.resources import files
from itertools import groupby

from batchyard.converge.compare import NOT_ENABLED, Change, content, stamp, stamp_prefix
from batchyard.converge.ledger import Ledger
from batchyard.converge.manifest import Manifest, write_manifest
from batchyard.converge.probe import Seen, SeenService
from batchyard.model import resources
from batchyard.model.checks import Listening
from batchyard.model.errors import BatchyardError, last_lines
from batchyard.model.wanted import Wanted
from batchyard.ssh.link import Link, line

CHANGE_SECONDS = 3600
_SCRIPT = files(__package__).joinpath("change.sh").read_text()
_UNPACK = (
    "umask 077 && mkdir -p /var/lib/batchyard && "
    'cd "$(mktemp -d /var/lib/batchyard/change.XXXXXX)" && tar -xmf - && exec sh change'
)
_UNIT_FOLDERS = ("/etc/systemd/system/", "/usr/lib/systemd/system/", "/lib/systemd/system/")


class Script:
    """Steps for one node. `write` and `enable` start nothing; `activate` starts services and runs commands."""

    def __init__(self, wanted: Wanted, seen: Seen, ledger: Ledger) -> None:
        self._wanted = wanted
        self._seen = seen
        self._ledger = ledger
        self._manifest = seen.manifest
        self.calls: list[str] = []
        self.files: list[bytes] = []

    def _call(self, *words: object) -> None:
        self.calls.append(line(*words))

    def _call_for(self, names: Sequence[object], *words: object) -> None:
        if names:
            self._call(*words, *names)

    def _attach(self, data: bytes) -> int:
        self.files.append(data)
        return len(self.files) - 1

    def claim(self, more: Manifest) -> None:
        """List resources as ours before they are touched."""
        paths = [
            key.partition(" ")[2] for key in more if key not in self._manifest and key.startswith(("file", "link"))
        ]
        standing = [path for path in paths if path in self._seen.entries and self._seen.entries[path].type in "fl"]
        self._call_for(standing, "keep_originals")
        # A file that held a secret counts as one until it has been replaced.
        self.settle({**self._manifest, **{key: note or self._manifest.get(key, "") for key, note in more.items()}})

    def settle(self, manifest: Manifest) -> None:
        if manifest != self._manifest:
            self._call("manifest", self._attach(write_manifest(manifest)))
            self._manifest = manifest

    def write(self, changes: Sequence[Change]) -> None:
        touched = {change.resource for change in changes if change.action != "enable"}
        stale = [key for key, on in self._wanted.watches.items() if key in touched or touched.intersection(on)]
        stale += [change.resource for change in changes if change.action == "stop"]
        self._call_for([stamp_prefix(key) for key in stale], "forget")
        self._remove(changes)
        new = [(change, self._wanted.resources[change.resource]) for change in changes if _adds(change)]
        self._users([(change, user) for change, user in new if isinstance(user, resources.User)])
        for _, entry in new:
            if isinstance(entry, resources.Entry):
                self._entry(entry)

    def _remove(self, changes: Sequence[Change]) -> None:
        if stopped := [change.name for change in changes if change.action == "stop"]:
            self._call("doing", f"stop {', '.join(stopped)}")
            self._call("stop_services", *stopped)
        for change in changes:
            if change.action == "remove":
                self._call("doing", f"remove {change.resource}")
                self._call("remove_user" if change.kind == "user" else "give_back", change.name)

    def _users(self, users: Sequence[tuple[Change, resources.User]]) -> None:
        rows = [
            f"u {user.name} {self._ledger.uids[user.name]} - {user.home} {user.shell}\n"
            for change, user in users
            if change.action == "create"
        ]
        if users:
            self._call("doing", "set up the users")
        if rows:
            self._call("add_users", self._attach("".join(rows).encode()))
        for change, user in users:
            if change.action == "update":
                self._call("set_shell", user.name, user.shell)

    def _entry(self, entry: resources.Entry) -> None:
        self._call("doing", f"write {entry.key}")
        match entry:
            case resources.File():
                payload = self._attach(content(entry, self._ledger))
                self._call("put_file", entry.name, payload, f"{entry.mode:o}", entry.owner, entry.group, entry.validate)
            case resources.Directory():
                deep = "yes" if entry.recursive else ""
                self._call("put_directory", entry.name, f"{entry.mode:o}", entry.owner, entry.group, deep)
            case resources.Link():
                self._call("put_link", entry.name, entry.target)

    def enable(self, changes: Sequence[Change]) -> None:
        active = _active(changes)
        states = {c.name: self._seen.services.get(c.name, SeenService()) for c in active if c.kind == "service"}
        self._call("doing", "enable the services")
        self._call_for([name for name, state in states.items() if "masked" in state.enabled], "systemctl", "unmask")
        disabled = [name for name, state in states.items() if state.enabled in NOT_ENABLED]
        self._call_for(disabled, "systemctl", "enable", "--quiet", "--no-reload", "--")
        # The watched files count too: an earlier run may have written them and died.
        watched = [key for change in active for key in self._wanted.watches.get(change.resource, ())]
        if any(key.partition(" ")[2].startswith(_UNIT_FOLDERS) for key in [*watched, *(c.resource for c in changes)]):
            self._call("systemctl", "daemon-reload")
        self._call_for(
            [name for name, state in states.items() if state.active == "failed"], "systemctl", "reset-failed"
        )

    def activate(self, changes: Sequence[Change]) -> None:
        for kind, group in groupby((c for c in _active(changes) if c.action != "enable"), lambda c: c.kind):
            if kind == "service":
                self._services(list(group))
            else:
                for change in group:
                    self._command(change)

    def _services(self, changes: Sequence[Change]) -> None:
        for verb, group in groupby(changes, lambda change: change.action):
            names = [change.name for change in group]
            self._call("doing", f"{verb} {', '.join(names)}")
            self._call("units", verb, *names)
        for recipe, check in self._wanted.checks:
            names = [change.name for change in changes if self._wanted.recipe_of[change.resource] == recipe]
            if names and isinstance(check, Listening) and self._last_service_of(recipe, changes):
                self._call("doing", f"open port {check.port} for {', '.join(names)}")
                self._call("await_port", f"{check.port:04X}", *names)
        self._call("confirm_running", *(change.name for change in changes))
        self._remember(changes)

    def _last_service_of(self, recipe: str, changes: Sequence[Change]) -> bool:
        """Whether no service of the recipe is still to be started after these."""
        names = [s.name for s in self._wanted.of(resources.Service) if self._wanted.recipe_of[s.key] == recipe]
        last = max(names.index(change.name) for change in changes if change.name in names)
        return all(self._seen.services.get(name, SeenService()).active == "active" for name in names[last + 1 :])

    def _command(self, change: Change) -> None:
        command = self._wanted.resources[change.resource]
        assert isinstance(command, resources.Command)
        self._call("doing", f'run "{command.name}"')
        self._call("run_command", command.run, command.unless)
        self._remember([change])

    def _remember(self, changes: Sequence[Change]) -> None:
        keys = [change.resource for change in changes if change.resource in self._wanted.watches]
        self._call_for([stamp(self._wanted, key, self._ledger) for key in keys], "remember")

    def send(self, link: Link) -> None:
        """Run the steps so far, if there are any."""
        if all(call.startswith("doing ") for call in self.calls):
            return
        members = {"change": "\n".join([_SCRIPT, *self.calls, "flush\n"]).encode()}
        members |= {str(number): data for number, data in enumerate(self.files)}
        self.calls, self.files = [], []
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for name, data in members.items():
                info = tarfile.TarInfo(name)
                info.size, info.mode = len(data), 0o600
                tar.addfile(info, io.BytesIO(data))
        reply = link.run(_UNPACK, archive.getvalue(), CHANGE_SECONDS)
        if reply.status:
            log = last_lines(reply.err.decode(errors="replace"))
            step = reply.text.strip() or "take the change"
            raise BatchyardError(self._ledger.redact(f"{link.name} could not {step}\n{log}".rstrip()))


def _adds(change: Change) -> bool:
    return change.action not in ("remove", "stop")


def _active(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if change.kind in ("service", "command") and _adds(change)]

"""The user's side of the lab: starts the supervisor, asks it for work, and is the gateway to its network."""

import hashlib
import json
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from batchyard import folders
from batchyard.model.errors import BatchyardError, InputError, last_lines
from batchyard.progress import Progress
from batchyard.providers import needs
from batchyard.providers.lab import dial
from batchyard.ssh.gateway import Gateway
from batchyard.tasks import Once, each, file_lock

# Units that a lab's node does without, to boot in half the time.
LAB_MASKS = " ".join(
    f"systemd.mask={unit}"
    for unit in (
        *("systemd-udevd.service", "systemd-udev-trigger.service", "systemd-udevd-control.socket"),
        *("systemd-udevd-kernel.socket", "systemd-logind.service", "getty.target", "console-getty.service"),
        *("systemd-ask-password-console.path", "systemd-ask-password-wall.path"),
        *("modprobe@.service", "kmod-static-nodes.service", "systemd-tmpfiles-setup-dev.service"),
        *("systemd-binfmt.service", "systemd-modules-load.service", "systemd-remount-fs.service"),
        *("systemd-update-utmp-runlevel.service", "systemd-random-seed.service", "systemd-pstore.service"),
        *("sys-kernel-debug.mount", "sys-kernel-tracing.mount", "dev-hugepages.mount", "timers.target"),
    )
)


# In a VM, Slurm asks for its cgroups by D-Bus.
CONTAINER_MASKS = f"{LAB_MASKS} systemd.mask=dbus.service systemd.mask=dbus.socket"


def free_lab_subnet(span: str, taken: Collection[IPv4Network]) -> IPv4Network:
    for subnet in IPv4Network(span).subnets(new_prefix=18):
        if not any(subnet.overlaps(other) for other in taken):
            return subnet
    raise InputError(f"the lab has no free subnet in {span}; delete a cluster with `down --delete-data`")


class Lab(Gateway):
    """One lab per BATCHYARD_HOME. Making this object starts nothing."""

    def __init__(self) -> None:
        self.folder = folders.home() / "lab"
        # Not under the folder: a socket's path is limited to 107 bytes.
        self.sockets = Path("/run/batchyard") / hashlib.sha256(f"{os.getuid()}{self.folder}".encode()).hexdigest()[:12]
        self._control = str(self.sockets / "control")
        self._hold: socket.socket | None = None
        self._once = Once()

    def _request(self, *words: object) -> socket.socket:
        stream = socket.socket(socket.AF_UNIX)
        try:
            stream.connect(self._control)
            stream.sendall(json.dumps(words).encode() + b"\n")
        except OSError:
            stream.close()
            raise
        return stream

    def _ask(self, *words: object) -> Any:
        try:
            with self._request(*words) as stream, stream.makefile("rb") as answer:
                return json.loads(answer.read())
        except (OSError, ValueError):
            raise BatchyardError(f"the lab has stopped; its log is {self.folder / 'supervisor.log'}") from None

    def running(self) -> list[str]:
        """The names of the supervisor's daemons. A stopped lab has none."""
        try:
            return list(self._ask("running"))
        except BatchyardError:
            return []

    def start(self, progress: Progress, purpose: str) -> None:
        """Have the lab running until `close`, with the programs that this purpose needs."""
        self._once(purpose, lambda: needs.require(purpose))
        self._once("start", lambda: self._start(progress))

    def _try_hold(self) -> bool:
        with suppress(OSError):
            stream = self._request("hold")
            if stream.recv(16):
                self._hold = stream
            else:
                stream.close()
        return self._hold is not None

    def _start(self, progress: Progress) -> None:
        folders.private(self.folder)
        with file_lock(self.folder / "starting"):
            if self._try_hold():
                return
            log = self.folder / "supervisor.log"
            log.touch()
            (self.folder / "alive").touch()
            script = Path(__file__).with_name("supervisor.py")
            command = [sys.executable, "-I", "-S", script, self.folder, self.sockets, os.getuid(), os.getgid()]
            if os.geteuid():
                progress.say("The lab needs root for its private network and its disks, so sudo starts its supervisor.")
                command = ["sudo", "--", *command]
            with progress.paused():
                done = subprocess.run([str(word) for word in command], stdout=subprocess.DEVNULL)
            if done.returncode or not self._try_hold():
                raise BatchyardError(f"the lab did not start\n{last_lines(log.read_text())}".rstrip())

    def close(self) -> None:
        """Let go. If that ends the lab, wait until it is gone."""
        if self._hold:
            with self._hold, suppress(OSError):
                self._hold.shutdown(socket.SHUT_WR)
                if self._hold.recv(16) != b"staying":
                    with file_lock(self.folder / "alive"):
                        pass
            self._hold, self._once = None, Once()

    def run(self, verb: str, *words: object, environment: Mapping[str, str] | None = None) -> None:
        done = self._ask("run", [verb, *map(str, words)], environment)
        if done["status"]:
            raise BatchyardError(f'the lab\'s step "{verb}" failed:\n{last_lines(done["output"])}')

    def spawn(self, name: str, log: str, *words: str) -> None:
        self._ask("spawn", name, log, words)

    def terminate(self, name: str) -> None:
        self._ask("terminate", name)

    def unpack(self, layers: Sequence[Path]) -> str:
        """Copy layers from the cache, so that no machine depends on it. Gives them as overlayfs's `lowerdir`."""

        def one(layer: Path) -> None:
            self._once(layer, lambda: self.run("unpack", layer, layer.parent.name))

        each(layers, one)
        return ":".join(f"layers/{layer.parent.name}" for layer in reversed(layers))

    def has_unpacked(self, layer: Path) -> bool:
        return (self.folder / "layers" / layer.parent.name).is_dir()

    def connect(self, address: str, port: int, timeout: float) -> socket.socket:
        return dial.dial(self._control, address, port, timeout)

    def ssh_options(self, address: str, config: Path) -> list[str]:
        command = shlex.join([sys.executable, "-I", "-S", dial.__file__, self._control]).replace("%", "%%")
        return [f"ProxyCommand {command} %h %p", "ProxyUseFdpass yes"]

"""The way from the controller to a site's network."""

import shlex
import socket
import subprocess
from pathlib import Path
from typing import Protocol

from batchyard.model.errors import BatchyardError
from batchyard.tasks import Once


class Gateway(Protocol):
    def connect(self, address: str, port: int, timeout: float) -> socket.socket:
        """A connected stream, or an OSError."""

    def ssh_options(self) -> list[str]:
        """Lines that take OpenSSH the same way."""


class Direct:
    def connect(self, address: str, port: int, timeout: float) -> socket.socket:
        stream = socket.create_connection((address, port), timeout)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return stream

    def ssh_options(self) -> list[str]:
        return []


class Bastion:
    """A host that the user's own OpenSSH logs in to, with the user's own settings. All nodes share one connection."""

    def __init__(self, destination: str, sockets: Path) -> None:
        self._destination = destination
        self._sockets = sockets
        self._ssh = ["ssh", "-o", "ControlMaster=auto", "-o", "ControlPersist=10", "-S", f"{sockets}/%C"]
        self._once = Once()

    def _log_in(self) -> None:
        self._sockets.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Its questions and complaints go to the user's terminal.
        if subprocess.run([*self._ssh, "-n", self._destination, "true"], stdout=subprocess.DEVNULL).returncode:
            raise BatchyardError(f"cannot log in to the gateway; try: ssh {self._destination}")

    def connect(self, address: str, port: int, timeout: float) -> socket.socket:
        self._once("login", self._log_in)
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            command = [*self._ssh, "-W", f"{address}:{port}", self._destination]
            subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.DEVNULL)
        return ours

    def ssh_options(self) -> list[str]:
        return [f"ProxyCommand ssh -W %h:%p {shlex.quote(self._destination).replace('%', '%%')}"]

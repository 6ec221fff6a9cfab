"""The way from the controller to a site's network."""

import hashlib
import os
import shlex
import socket
import struct
import subprocess
import tempfile
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path

from batchyard.model.errors import BatchyardError
from batchyard.tasks import Semaphore, Task

# From OpenSSH's PROTOCOL.mux
_HELLO, _VERSION, _NEW_STDIO_FORWARD, _SESSION_OPENED = 0x00000001, 4, 0x10000008, 0x80000006


class Gateway(ABC):
    @abstractmethod
    def connect(self, address: str, port: int, timeout: float) -> socket.socket:
        """A connected stream, or an OSError."""

    def ssh_options(self, address: str, config: Path) -> list[str]:
        """Lines that take OpenSSH the same way. `config` is a file with the lines of all nodes."""
        return []

    def close(self) -> None:  # noqa: B027
        pass


class Direct(Gateway):
    def connect(self, address: str, port: int, timeout: float) -> socket.socket:
        stream = socket.create_connection((address, port), timeout)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return stream


class GatewayError(BatchyardError):
    pass


class Proxied(Gateway):
    """Through OpenSSH's ProxyCommand, with its tokens filled in. It ends when its stream does."""

    def __init__(self, command: str, *, passes_socket: bool) -> None:
        self._command, self._passes_socket = command, passes_socket

    def connect(self, address: str, port: int, timeout: float) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            os.set_blocking(end := theirs.fileno(), True)
            shell = os.environ.get("SHELL") or "/bin/sh"
            Task(subprocess.Popen([shell, "-c", f"exec {self._command}"], stdin=end, stdout=end).wait)
        if not self._passes_socket:
            return ours
        with ours:
            ours.settimeout(timeout + 5)
            if not (numbers := socket.recv_fds(ours, 1, 1)[1]):
                raise ConnectionError("the ProxyCommand passed no connection")
        return socket.socket(fileno=numbers[0])


def _packet(*fields: int | str) -> bytes:
    body = b"".join(
        struct.pack("!I", field) if isinstance(field, int) else struct.pack("!I", len(field)) + field.encode()
        for field in fields
    )
    return struct.pack("!I", len(body)) + body


def _receive(control: socket.socket) -> bytes:
    def exactly(count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := control.recv(count - len(data))):
                raise ConnectionError("the gateway could not connect")
            data += more
        return data

    return exactly(int.from_bytes(exactly(4)))


class Bastion(Gateway):
    """A host that the user's own OpenSSH logs in to, with the user's own settings and agent. With several, the first
    that answers.

    All nodes share that one connection. We speak to it on its control socket, which saves a process for each node.
    """

    def __init__(self, *destinations: str, jumps: str = "") -> None:
        self._jumps = ["-J", jumps] if jumps else []
        self._destinations = list(destinations)
        self._turn = Semaphore()
        self._failure: GatewayError | None = None

    def _socket(self, destination: str) -> Path:
        """Not under a home, since a socket's path is limited to 107 bytes."""
        folder = Path(tempfile.gettempdir(), f"batchyard-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
            raise GatewayError(f"{folder} is open to other users; remove it")
        return folder / hashlib.sha256(f"{destination} {os.environ.get('PATH')}".encode()).hexdigest()[:16]

    def _ssh(self, destination: str) -> list[str]:
        options = ("ControlMaster=auto", "ControlPersist=10", "ConnectTimeout=10", "ServerAliveInterval=10")
        return [
            "ssh",
            *self._jumps,
            *(word for option in options for word in ("-o", option)),
            "-S",
            str(self._socket(destination)),
        ]

    def _log_in(self) -> None:
        """Its questions go to the user's terminal. It needs no shell on the bastion."""
        causes = []
        for destination in list(self._destinations):
            with tempfile.TemporaryFile("w+", errors="replace") as said:
                command = [*self._ssh(destination), "-fN", "-o", "ClearAllForwardings=yes", "--", destination]
                done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=said)
                if not done.returncode:
                    self._destinations.sort(key=lambda other: other != destination)
                    return
                said.seek(0)
                causes.append(said.read().strip().rpartition("\n")[2])
        self._failure = GatewayError(f"cannot log in to the gateway ({causes[0]}); try: ssh {self._destinations[0]}")

    def _control(self) -> socket.socket:
        with self._turn:
            for last_try in (False, True):
                if self._failure:
                    raise self._failure
                control = socket.socket(socket.AF_UNIX)
                if not control.connect_ex(str(self._socket(self._destinations[0]))):
                    return control
                control.close()
                if not last_try:
                    self._log_in()
        raise ConnectionError("the connection to the gateway has ended")

    def connect(self, address: str, port: int, timeout: float) -> socket.socket:
        control, (ours, theirs) = self._control(), socket.socketpair()
        try:
            control.settimeout(timeout + 5)
            control.sendall(_packet(_HELLO, _VERSION))
            _receive(control)
            control.sendall(_packet(_NEW_STDIO_FORWARD, 1, "", address, port))
            for _ in ("input", "output"):
                socket.send_fds(control, [b"\0"], [theirs.fileno()])
            if int.from_bytes((reply := _receive(control))[:4]) != _SESSION_OPENED:
                raise ConnectionError(f"the gateway says: {reply[12:].decode(errors='replace')}")
        except BaseException:
            control.close()
            ours.close()
            raise
        finally:
            theirs.close()

        def hold() -> None:  # the channel lasts as long as its control connection
            with control:
                control.settimeout(None)
                control.recv(1)

        Task(hold)
        return ours

    def ssh_options(self, address: str, config: Path) -> list[str]:
        command = shlex.join(self._ssh(self._destinations[0])).replace("%", "%%")
        return [f"ProxyCommand {command} -W %h:%p {shlex.quote(self._destinations[0]).replace('%', '%%')}"]


@cache
def bastion_for(proxy_jump: str) -> Bastion:
    """For the value of OpenSSH's ProxyJump."""
    jumps, _, last = proxy_jump.rpartition(",")
    return Bastion(last if "://" in last else f"ssh://{last}", jumps=jumps)

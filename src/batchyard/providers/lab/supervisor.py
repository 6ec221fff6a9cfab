"""The one part of batchyard that runs as root. It is run by path and imports only the standard library.

It lives in network, mount, UTS, IPC and PID namespaces of its own, so that its end takes every process, mount and
bridge of the lab with it. It ends when no client holds it and no machine is left.

Usage: supervisor.py LAB_FOLDER SOCKET_FOLDER UID GID
"""

import ctypes
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

NAMESPACES = 0x40000000 | 0x00020000 | 0x04000000 | 0x08000000 | 0x20000000  # net, mount, UTS, IPC, PID
REBOOTED = 133  # how systemd-nspawn exits when its container asks for a reboot
FOLDERS, RUN_FOLDERS = ("libvirt", "hypervisors/*/libvirt"), ("libvirt", "hypervisors/*")  # of each libvirtd
SCRIPT = Path(__file__).with_name("lab.sh").read_text()


def _is_our_machine(definition: Path) -> bool:
    try:
        return b"<batchyard:machine" in definition.read_bytes()
    except FileNotFoundError:
        return False


class Supervisor:
    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self._folder = folder
        self._environment = environment
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}
        self._followers: dict[str, threading.Thread] = {}
        self._holders = 0
        self._ever_held = False
        self._ending = False
        self._lock = threading.Lock()
        self._wake = threading.Event()

    def _script(self, words: list[str], more: dict[str, str] | None = None, **options: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["sh", "-c", SCRIPT, "lab.sh", *words],
            env={**self._environment, **(more or {})},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )

    def run(self, words: list[str], environment: dict[str, str] | None = None) -> dict[str, Any]:
        process = self._script(words, environment, stdout=subprocess.PIPE)
        output = process.communicate()[0].decode(errors="replace")
        if words[0] == "remove" and not process.returncode and (follower := self._followers.pop(words[1], None)):
            follower.join()
        return {"status": process.returncode, "output": output[-20_000:]}

    def spawn(self, name: str, log: str, words: list[str]) -> None:
        def launch() -> subprocess.Popen[bytes]:
            with (self._folder / log).open("ab") as file:
                os.fchown(file.fileno(), *map(int, self._environment["OWNER"].split(":")))
                self._daemons[name] = self._script(words, stdout=file)
            return self._daemons[name]

        def follow(process: subprocess.Popen[bytes]) -> None:
            while process.wait() == REBOOTED:
                process = launch()
            del self._daemons[name]

        with self._lock:
            if name not in self._daemons:
                self._followers[name] = threading.Thread(target=follow, args=[launch()], daemon=True)
                self._followers[name].start()

    def _answer(self, client: socket.socket) -> None:
        with client, client.makefile("rb") as stream, suppress(OSError, ValueError):
            match json.loads(stream.readline()):
                case ["socket"]:  # made in the lab's network; the client connects it itself
                    with socket.socket() as made:
                        socket.send_fds(client, [b"\n"], [made.fileno()])
                case ["hold"]:
                    self._hold(client)
                case ["running"]:
                    client.sendall(json.dumps(list(self._daemons)).encode())
                case ["run", words, environment]:
                    client.sendall(json.dumps(self.run(words, environment)).encode())
                case ["spawn", name, log, words]:
                    self.spawn(name, log, words)
                    client.sendall(b"null")
                case ["terminate", name]:
                    if daemon := self._daemons.get(name):
                        daemon.terminate()
                    client.sendall(b"null")

    def _hold(self, client: socket.socket) -> None:
        """The lab stays until the client hangs up, and then tells it whether that was the end."""
        with self._lock:
            if self._ending:
                return
            self._holders += 1
            self._ever_held = True
        try:
            client.sendall(b"held")
            client.recv(1)
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self.run(["tidy"])
            self.run(["share"])
            ending = self._decide()
        client.sendall(b"ending" if ending else b"staying")

    def _has_machines(self) -> bool:
        """Any of ours, or anybody's VM that runs."""
        return (
            any(self._folder.glob("containers/[!_]*/machines/*/tags.json"))
            or any(file.name != "driver.pid" for at in RUN_FOLDERS for file in Path("/run").glob(f"{at}/qemu/*.pid"))
            or any(_is_our_machine(file) for at in FOLDERS for file in self._folder.glob(f"{at}/etc/qemu/*.xml"))
        )

    def _decide(self) -> bool:
        with self._lock:
            self._ending |= not self._folder.exists() or not (self._holders or self._has_machines())
            if self._ending:
                self._wake.set()
            return self._ending

    def serve(self, listener: socket.socket) -> None:
        def accept() -> None:
            while True:
                threading.Thread(target=self._answer, args=[listener.accept()[0]], daemon=True).start()

        signal.signal(signal.SIGTERM, lambda *_: self._wake.set())
        threading.Thread(target=accept, daemon=True).start()
        while not self._wake.wait(2 if self._ever_held else 20):
            self._decide()
        self._ending = True
        print(self.run(["leave"])["output"], end="")


def main() -> None:
    folder, sockets, uid, gid = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
    os.umask(0o022)
    os.chdir("/")
    alive = os.open(folder / "alive", os.O_RDONLY)
    fcntl.flock(alive, fcntl.LOCK_EX)  # held by PID 1 to the end; a lab that is still stopping goes first
    sockets.mkdir(parents=True, exist_ok=True)
    sockets.chmod(0o700)
    os.chown(sockets, uid, gid)
    host = {kind: os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("net", "mnt")}
    if ctypes.CDLL(None, use_errno=True).unshare(NAMESPACES):
        sys.exit(f"this host allows no new namespaces: {os.strerror(ctypes.get_errno())}")

    ready, tell = os.pipe()
    if os.fork():
        os.close(tell)
        sys.exit(0 if os.read(ready, 1) else 1)
    os.setsid()
    log = os.open(folder / "supervisor.log", os.O_WRONLY | os.O_TRUNC)
    for number, target in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
        os.dup2(target, number)
    if worker := os.fork():
        os.close(tell)
        signal.signal(signal.SIGTERM, lambda *_: os.kill(worker, signal.SIGTERM))
        while os.wait()[0] != worker:  # as PID 1, collect the orphans, QEMU among them
            pass
        os._exit(0)

    environment = {
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "LAB": str(folder),
        "SOCKETS": str(sockets),
        "OWNER": f"{uid}:{gid}",
        **{f"HOST_{kind.upper()}": f"/proc/1/fd/{number}" for kind, number in host.items()},
    }
    supervisor = Supervisor(folder, environment)
    if (entered := supervisor.run(["enter"]))["status"]:
        sys.exit(entered["output"])
    Path("/run/lab.sh").write_text(SCRIPT)
    listener = socket.socket(socket.AF_UNIX)
    (sockets / "control").unlink(missing_ok=True)
    listener.bind(str(sockets / "control"))
    os.chown(sockets / "control", uid, gid)
    listener.listen(1024)
    os.write(tell, b"!")
    supervisor.serve(listener)


if __name__ == "__main__":
    main()

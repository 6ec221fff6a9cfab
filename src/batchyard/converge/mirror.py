"""Lends a node the controller's way to package mirrors, through the SSH connection, for one command."""

import base64
import http.client
import ipaddress
import secrets
import shutil
import socket
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import paramiko

from batchyard.converge import hostapt
from batchyard.model.errors import BatchyardError
from batchyard.model.system import System
from batchyard.ssh.link import Link, line, relay
from batchyard.tasks import Task

_FOLDER = "/run/batchyard-apt"
_PRESET = "/run/systemd/system-preset/00-batchyard.preset"
_PASSED = ("Range", "If-Range", "If-Modified-Since", "User-Agent", "Accept", "Authorization", "Cache-Control")
_RETURNED = ("Content-Length", "Content-Range", "Content-Type", "Last-Modified", "Location")
_SECONDS = 120


def _basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


class _Relay(BaseHTTPRequestHandler):
    """An HTTP proxy for one SSH channel. Other users of the node reach its port too, hence the password."""

    protocol_version = "HTTP/1.1"
    rbufsize = 1 << 14

    def __init__(self, channel: paramiko.Channel, password: str, mirrors: set[str | None]) -> None:
        self._password = password
        self._mirrors = mirrors
        with channel, suppress(OSError, EOFError, http.client.HTTPException):
            super().__init__(channel, ("node", 0), None)  # type: ignore[arg-type]

    def setup(self) -> None:
        self.rfile = self.request.makefile("rb")
        self.wfile = self.request.makefile("wb", 0)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _admitted(self, host: str | None) -> bool:
        if not secrets.compare_digest(
            self.headers.get("Proxy-Authorization", "").encode(), _basic("node", self._password).encode()
        ):
            self.send_error(407)
        elif not host or (host not in self._mirrors and is_controllers_own(host)):
            self.send_error(403, "The controller's own addresses are not lent")
        else:
            return True
        return False

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if not self._admitted(url.hostname if url.scheme == "http" else None):
            return
        opener = urllib.request.OpenerDirector()  # with no handler for redirects: apt follows them, through here
        opener.add_handler(urllib.request.ProxyHandler(hostapt.proxies()))
        opener.add_handler(urllib.request.HTTPHandler())
        headers = {name: self.headers[name] for name in _PASSED if name in self.headers}
        try:
            answer = opener.open(urllib.request.Request(self.path, headers=headers), timeout=_SECONDS)
        except urllib.error.URLError as error:
            self.send_error(502, f"The controller cannot reach it: {error.reason!a}")
            return
        with answer:
            self.send_response(answer.status)
            for name in _RETURNED:
                if name in answer.headers:
                    self.send_header(name, answer.headers[name])
            if "Content-Length" not in answer.headers and answer.status != 304:
                self.send_header("Connection", "close")
            self.end_headers()
            shutil.copyfileobj(answer, self.wfile)

    def do_CONNECT(self) -> None:
        target = urlsplit(f"//{self.path}")
        if not self._admitted(target.hostname):
            return
        try:
            stream = _tunnel(target.hostname or "", target.port or 443)
        except OSError as error:
            self.send_error(502, f"The controller cannot reach it: {error!a}")
            return
        self.send_response(200)
        self.end_headers()
        self.close_connection = True
        relay(self.request, stream)


def is_controllers_own(host: str) -> bool:
    """Loopback, or link-local, where clouds keep their metadata."""
    try:
        addresses = [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except socket.gaierror:
        return False  # perhaps only the controller's proxy knows the name
    plain = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
    return any(address.is_loopback or address.is_link_local or address.is_unspecified for address in plain)


def _tunnel(host: str, port: int) -> socket.socket:
    url = hostapt.proxies().get("https")
    if not url or urllib.request.proxy_bypass(host):
        return socket.create_connection((host, port), _SECONDS)
    proxy = urlsplit(url)
    login = (
        {"Proxy-Authorization": _basic(unquote(proxy.username), unquote(proxy.password or ""))}
        if proxy.username
        else {}
    )
    connection = http.client.HTTPConnection(proxy.hostname or "", proxy.port, _SECONDS)
    connection.set_tunnel(host, port, login)
    connection.connect()
    stream: socket.socket = connection.sock
    return stream


@contextmanager
def lent_mirrors(link: Link, system: System, *, own_sources: bool, quiet_daemons: bool) -> Iterator[dict[str, str]]:
    """Gives the environment in which apt on the node fetches through the controller.

    A node without `own_sources` uses the controller's mirrors. With `quiet_daemons`, packages neither start nor
    enable their daemons, which would otherwise run for a while with the distribution's open defaults.
    """
    password = secrets.token_hex(16)
    sources = () if own_sources else hostapt.sources(system)
    mirrors = {urlsplit(source.split()[1]).hostname for source in hostapt.sources(system)}
    transport = link.transport()

    def serve(channel: paramiko.Channel, *_: object) -> None:
        Task(lambda: _Relay(channel, password, mirrors))

    try:
        port = transport.request_port_forward("127.0.0.1", 0, serve)
    except paramiko.SSHException:
        raise BatchyardError(f"the sshd of {link.name} forbids the port forwarding that packages arrive by") from None
    config = [f'Acquire::{scheme}::Proxy "http://node:{password}@127.0.0.1:{port}/";' for scheme in ("http", "https")]
    config += [*hostapt.options(), 'Acquire::Languages "none";', 'DPkg::Lock::Timeout "300";']
    shared = {_PRESET: "disable *"} if quiet_daemons else {}
    if sources:
        shared[f"{_FOLDER}/sources.list"] = "\n".join(sources)
        config.append(f'Dir::Etc::SourceList "{_FOLDER}/sources.list";')
    if any(source.startswith("deb https:") for source in sources) and (
        trusted := ssl.get_default_verify_paths().cafile
    ):
        shared[f"{_FOLDER}/ca.pem"] = Path(trusted).read_text()
        config.append(f'Acquire::https::CaInfo "{_FOLDER}/ca.pem";')

    def write(path: str, text: str) -> str:
        return line("printf", "%s\\n", text) + f" >{path}"

    steps = [f"mkdir -p {_FOLDER} {Path(_PRESET).parent}", *(write(path, text) for path, text in shared.items())]
    link.script("\n".join([*steps, "umask 077", write(f"{_FOLDER}/apt.conf", "\n".join(config))]), "prepare apt")
    try:
        yield {"APT_CONFIG": f"{_FOLDER}/apt.conf", **({"SYSTEMD_OFFLINE": "1"} if quiet_daemons else {})}
    finally:
        with suppress(BatchyardError, paramiko.SSHException):
            link.run(f"rm -rf {_FOLDER} {_PRESET}")
            transport.cancel_port_forward("127.0.0.1", port)

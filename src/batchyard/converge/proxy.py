"""A small HTTP proxy for nodes. It passes requests on as they come, so apt's pipelining hides a mirror's latency."""

import base64
import http.client
import ipaddress
import secrets
import socket
import urllib.request
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import paramiko

from batchyard.converge import hostapt
from batchyard.ssh.link import copy
from batchyard.tasks import Task

_SECONDS = 120
_LOGIN = "Proxy-Authorization"
_MOST_BODY = 1 << 20  # git's requests stay under this

Endpoint = tuple[str, int]


@dataclass(frozen=True)
class _Request:
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def url(self) -> SplitResult:
        return urlsplit(f"https://{self.target}" if self.method == "CONNECT" else self.target)

    def onward(self, proxy: SplitResult | None) -> bytes:
        """The request as the next hop takes it."""
        headers = [(name, value) for name, value in self.headers.items() if name.lower() != _LOGIN.lower()]
        if proxy and proxy.username:
            headers.append((_LOGIN, basic(unquote(proxy.username), unquote(proxy.password or ""))))
        target = self.target if proxy else self.url._replace(scheme="", netloc="").geturl()
        rows = [f"{self.method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers), "", ""]
        return "\r\n".join(rows).encode("latin-1") + self.body


def endpoint(url: SplitResult) -> Endpoint:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def is_controllers_own(host: str) -> bool:
    """Loopback, or link-local, where clouds keep their metadata."""
    try:
        addresses = [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except socket.gaierror:
        return False  # perhaps only the controller's proxy knows the name
    plain = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
    return any(address.is_loopback or address.is_link_local or address.is_unspecified for address in plain)


def _read(stream: Any) -> _Request | None:
    match stream.readline(8192).decode("latin-1").split():
        case ["GET" | "HEAD" | "POST" | "CONNECT" as method, target, _]:
            headers = http.client.parse_headers(stream)
            if 0 <= (length := int(headers.get("Content-Length", 0))) <= _MOST_BODY:
                return _Request(method, target, headers, stream.read(length))
    return None


def serve(client: paramiko.Channel | socket.socket, password: str, named: Collection[Endpoint]) -> None:
    """One connection, to one host. Other users of the node reach the port too, hence the password."""

    def answer(status: str) -> None:
        headers = 'Proxy-Authenticate: Basic realm="batchyard"\r\nConnection: close\r\nContent-Length: 0'
        client.sendall(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode("ascii", "replace"))

    with client, suppress(OSError, EOFError, ValueError, http.client.HTTPException):
        stream = client.makefile("rb")
        if not (first := _read(stream)):
            return
        url, host = first.url, first.url.hostname
        if not secrets.compare_digest(first.headers.get(_LOGIN, "").encode(), basic("node", password).encode()):
            answer("407 A password is needed")
            return
        if not host or (endpoint(url) not in named and is_controllers_own(host)):
            answer("403 The controller's own addresses are not lent")
            return
        through = None if urllib.request.proxy_bypass(host) else hostapt.proxies().get(url.scheme)
        proxy = urlsplit(through) if through else None
        hop = proxy or url
        try:
            server = socket.create_connection(endpoint(hop), _SECONDS)
        except OSError as error:
            answer(f"502 The controller cannot reach {hop.hostname}: {error}")
            return
        with server:
            if first.method == "CONNECT":
                if proxy:
                    server.sendall(first.onward(proxy))
                else:
                    client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
                asking = Task(lambda: copy(client, server))
            else:
                asking = Task(lambda: _pass_on(first, stream, server, proxy))
            copy(server, client)
            asking.cancel()


def _pass_on(first: _Request, stream: Any, server: socket.socket, proxy: SplitResult | None) -> None:
    request: _Request | None = first
    while request and request.method != "CONNECT" and request.url.netloc == first.url.netloc:
        server.sendall(request.onward(proxy))
        request = _read(stream)
    server.shutdown(socket.SHUT_WR)  # apt connects anew for what is left unanswered

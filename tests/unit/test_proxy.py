"""The proxy that lends nodes the controller's mirrors, against servers on loopback."""

import socket
from urllib.parse import urlsplit

import pytest

from batchyard.converge import hostapt, proxy
from batchyard.tasks import Task

LOGIN = f"Proxy-Authorization: {proxy.basic('node', 'right')}\r\n"


@pytest.fixture
def server(monkeypatch):
    """Answers with all that it was sent."""
    monkeypatch.setattr(hostapt, "proxies", dict)
    monkeypatch.setattr("urllib.request.proxy_bypass", lambda host: False)
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def echo():
            with listener.accept()[0] as stream:
                stream.sendall(b"got " + stream.makefile("rb").read())

        task = Task(echo)
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        task.cancel()


def ask(text, named=None, then=b""):
    """By default, what is asked for is named."""
    if named is None:
        named = [proxy.endpoint(urlsplit(f"//{text.split()[1].removeprefix('http://')}"))]
    ours, theirs = socket.socketpair()
    Task(lambda: proxy.serve(theirs, "right", named))
    with ours:
        ours.sendall(text.encode())
        first = ours.recv(100) if then else b""
        ours.sendall(then)
        ours.shutdown(socket.SHUT_WR)
        return (first + ours.makefile("rb").read()).decode()


def test_pipelined_requests_go_on_without_the_password(server):
    requests = "".join(f"GET http://{server}/{name} HTTP/1.1\r\n{LOGIN}Range: 1-\r\n\r\n" for name in "ab")
    assert ask(requests) == "got GET /a HTTP/1.1\r\nRange: 1-\r\n\r\nGET /b HTTP/1.1\r\nRange: 1-\r\n\r\n"


def test_connect_makes_a_tunnel(server):
    assert ask(f"CONNECT {server} HTTP/1.1\r\n{LOGIN}\r\n", then=b"hello") == "HTTP/1.1 200 Connected\r\n\r\ngot hello"


def test_the_controllers_own_proxy_is_used(server, monkeypatch):
    monkeypatch.setattr(hostapt, "proxies", lambda: {"http": f"http://me:p%40ss@{server}"})
    answer = ask(f"GET http://mirror.invalid/a HTTP/1.1\r\n{LOGIN}\r\n")
    assert (
        answer
        == f"got GET http://mirror.invalid/a HTTP/1.1\r\nProxy-Authorization: {proxy.basic('me', 'p@ss')}\r\n\r\n"
    )


def test_the_password_is_needed(server):
    assert ask(f"GET http://{server}/ HTTP/1.1\r\n\r\n").startswith("HTTP/1.1 407")


def test_the_controllers_loopback_is_not_lent(server):
    assert ask(f"GET http://{server}/ HTTP/1.1\r\n{LOGIN}\r\n", named=[("127.0.0.1", 1)]).startswith("HTTP/1.1 403")


def test_a_request_keeps_its_body(server):
    answer = ask(f"POST http://{server}/a HTTP/1.1\r\n{LOGIN}Content-Length: 4\r\n\r\nwant")
    assert answer == "got POST /a HTTP/1.1\r\nContent-Length: 4\r\n\r\nwant"


@pytest.mark.parametrize(
    ("address", "own"), [("169.254.0.1", True), ("::ffff:127.0.0.1", True), ("0.0.0.0", True), ("192.0.2.1", False)]
)
def test_which_addresses_are_the_controllers_own(address, own):
    assert proxy.is_controllers_own(address) == own

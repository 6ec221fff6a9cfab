"""Inputs over HTTPS, from real servers on loopback."""

import ssl
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from batchyard import certificates, streams
from batchyard.streams import UnavailableError, chunks, shown


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.logins.append(self.headers["Authorization"])
        self.send_response(302 if self.server.onward else 404 if self.path == "/none" else 200)
        self.send_header("Location", f"{self.server.onward}{self.path}")
        self.send_header("Content-Length", "9" if self.path == "/short" else "6")
        self.end_headers()
        self.wfile.write(b"events")

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    def start(name=None, onward=""):
        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        server.onward, server.logins = onward, []
        server.url = f"http{'s' if name else ''}://127.0.0.1:{server.server_port}"
        if name:
            (pem := tmp_path / "host.pem").write_text(
                certificates.host_key("secret", [name]) + certificates.host_certificate("secret", [name])
            )
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    streams.tls.cache_clear()
    with ExitStack() as stack:
        yield start
    streams.tls.cache_clear()


@pytest.fixture(params=["the grid's folder", "SSL_CERT_FILE"])
def trust(request, tmp_path, monkeypatch, serve):
    (tmp_path / "grid").mkdir()
    (file := tmp_path / "grid/authority.pem").write_text(certificates.authority("secret"))
    if request.param == "SSL_CERT_FILE":
        monkeypatch.setenv("SSL_CERT_FILE", str(file))
    else:
        subprocess.run(["openssl", "rehash", file.parent], check=True)
        monkeypatch.setattr(streams, "_GRID", str(file.parent))


def read(url):
    return b"".join(chunks(url))


def test_a_trusted_server_is_read_and_its_failures_are_told_apart(serve, trust):
    url = serve("127.0.0.1").url
    assert read(f"{url}/a b.root") == b"events"
    with pytest.raises(UnavailableError, match="404"):
        read(f"{url}/none")
    with pytest.raises(OSError, match="3 bytes early"):
        read(f"{url}/short")
    with pytest.raises(OSError, match="mismatch"):
        read(serve("other.example").url)


def test_a_plain_door_may_lead_to_such_a_server_which_gets_no_password(serve, trust):
    door = serve(onward=(pool := serve("127.0.0.1")).url)
    assert read(door.url.replace("//", "//alice:hers@") + "/f") == b"events"
    assert (door.logins, pool.logins) == (["Basic YWxpY2U6aGVycw=="], [None])


def test_an_unknown_authority_is_refused(serve):
    with pytest.raises(OSError, match="certificate verify failed"):
        read(serve("127.0.0.1").url)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("https://al:s3@cret@se.example/a@b?token=x", "https://se.example/a@b?..."),
        ("root://se.example//a@b/c?authz=x", "root://se.example//a@b/c?..."),
        ("/data/what?.root", "/data/what?.root"),
    ],
)
def test_a_source_is_shown_without_its_secrets(source, text):
    assert shown(source) == text

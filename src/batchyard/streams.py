"""Reads a path, an HTTP URL or an xrootd URL. It runs on clusters, with Python 3.9 and no libraries."""

from __future__ import annotations

import base64
import html
import http.client
import io
import os
import re
import shlex
import ssl
import subprocess
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

SILENT_SECONDS = 60
_CHUNK = 1 << 20
_AUTHORITIES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_GRID = "/etc/grid-security/certificates"
_NOT_FOR_US = (400, 401, 403, 404, 410)
# By itself, xrootd would try a dead server for ten minutes.
_XROOTD = {"XRD_CONNECTIONWINDOW": "15", "XRD_CONNECTIONRETRY": "1"}
# xrdfs would keep what it is told in a history in the home, and read the user's key bindings.
_PROMPTED = {"HOME": os.devnull, "INPUTRC": os.devnull, "LC_ALL": "C.UTF-8"}
_LONGEST_LISTED, _LONGEST_LINKED = 2046, 4095  # bytes of a URL that xrdcp takes from a list, and from a metalink
_METALINK = '<metalink xmlns="urn:ietf:params:xml:ns:metalink"><file name="input"><url>{}</url></file></metalink>'
# A metalink's error has words for a number.
_LACKING = re.compile(r"\[30(10|11|16)\]|Error response: (permission denied|no such file|is a directory)")


class UnavailableError(OSError):
    """The server says that there is no such file for us, so asking again will not help."""


def shown(source: str) -> str:
    """Without a URL's password and query, which may be a token."""
    if "://" not in source or source.startswith("/"):
        return source
    return re.sub(r"\?.*", "?...", re.sub(r"^(\w+://)[^/]*@", r"\1", source), flags=re.DOTALL)


@cache
def tls() -> ssl.SSLContext:
    known = next(filter(os.path.exists, (os.environ.get("SSL_CERT_FILE", ""), *_AUTHORITIES)), None)
    context = ssl.create_default_context(cafile=known, capath=_GRID if Path(_GRID).is_dir() else None)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # or nodes with Python 3.13 would refuse servers that others read
    return context


@contextmanager
def http_reply(url: str, seconds: float = SILENT_SECONDS, method: str = "GET") -> Iterator[http.client.HTTPResponse]:
    parts = urllib.parse.urlsplit(url, allow_fragments=False)
    login, _, host = parts.netloc.rpartition("@")
    path, query = (urllib.parse.quote(part, safe="%/:=&?~+!$,;'@()*") for part in (parts.path, parts.query))
    request = urllib.request.Request(parts._replace(netloc=host, path=path, query=query).geturl(), method=method)
    if login:
        secret = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    try:
        with _opener().open(request, timeout=seconds) as reply:
            yield reply
    except urllib.error.HTTPError as error:
        error.close()
        raise (UnavailableError if error.code in _NOT_FOR_US else OSError)(str(error)) from None
    except urllib.error.URLError as error:
        raise OSError(str(error.reason)) from None
    except http.client.HTTPException as error:
        raise OSError(f"the server's answer is broken: {error!r}") from None


class _Secure(urllib.request.HTTPSHandler):
    """Reads the authorities only when they are needed, which may be after a redirect."""

    def https_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(http.client.HTTPSConnection, req, context=tls())


@cache
def _opener() -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(_Secure)


def _read(source: io.BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: source.read1(_CHUNK), b"")


def _xrootd_output(*command: str, told: str = "") -> Generator[bytes, None, None]:
    """The line `told` is its input, which other users cannot see as they can its arguments."""
    if re.search(r"[\x00-\x1f\x7f]", told):
        raise UnavailableError("its URL has a control character")
    is_prompted = bool(told) and command[0] == "xrdfs"
    environment = {**_XROOTD, **os.environ, **(_PROMPTED if is_prompted else {})}
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(os.fsencode(f"{told}\n"))
        given.seek(0)
        try:
            process = subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=said, env=environment)
        except FileNotFoundError:
            raise UnavailableError(f'the node has no {command[0]}; give it the role "xrootd_client"') from None
        with process:
            assert isinstance(process.stdout, io.BufferedIOBase)
            try:
                yield from _read(process.stdout)
            except GeneratorExit:
                process.kill()
                raise
        said.seek(0)
        why = " ".join(said.read().decode(errors="replace").split())
        if process.returncode or (is_prompted and re.search(r"\[(ERROR|FATAL)\]", why)):  # there it always exits with 0
            raise (UnavailableError if _LACKING.search(why) else OSError)(why)


def xrdfs(server: str, *words: str) -> str:
    """What the command prints. If it has a query, which may be a token, prompts stand around that."""
    line = shlex.join(words)
    output = _xrootd_output("xrdfs", server, told=line) if "?" in line else _xrootd_output("xrdfs", server, *words)
    return b"".join(output).decode(errors="replace")


def _xrdcp(url: str) -> Generator[bytes, None, None]:
    if "?" not in url:
        yield from _xrootd_output("xrdcp", "--nopbar", url, "-")
    elif (length := len(os.fsencode(url))) <= _LONGEST_LISTED:
        yield from _xrootd_output("xrdcp", "--nopbar", "--infiles", "/dev/stdin", "-", told=url)
    elif length <= _LONGEST_LINKED:
        with tempfile.NamedTemporaryFile(suffix=".meta4", buffering=0) as link:
            link.write(os.fsencode(_METALINK.format(html.escape(url))))
            yield from _xrootd_output("xrdcp", "--nopbar", link.name, "-")
    else:
        raise UnavailableError(f"its URL has over {_LONGEST_LINKED} bytes, which xrdcp cannot take unseen by others")


def chunks(source: str, seconds: float = SILENT_SECONDS) -> Generator[bytes, None, None]:
    """Any failure is an OSError, and so is an end that comes early."""
    if source.startswith("/"):
        with Path(source).open("rb") as file:
            yield from _read(file)
    elif source.startswith("http"):
        with http_reply(source, seconds) as reply:
            yield from _read(reply)
            if reply.length:
                raise OSError(f"the server closed the connection {reply.length} bytes early")
    else:
        yield from _xrdcp(source)

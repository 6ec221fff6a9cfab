"""Faults between the SDK and a cloud, be it the stand-in or the real services, and a note of what passes."""

import io
import json
import re
from collections import defaultdict
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter

_ID = r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"


def _fields(value, path=""):
    if isinstance(value, dict):
        return {field for key, inner in value.items() for field in _fields(inner, f"{path}/{key}")}
    if isinstance(value, list):
        return {field for inner in value for field in _fields(inner, f"{path}/*")}
    return set() if value is None else {(path, type(value).__name__)}


class Wire:
    def __init__(self, monkeypatch):
        self.sent, self.shapes, self._faults = [], defaultdict(set), []
        send = HTTPAdapter.send
        monkeypatch.setattr(HTTPAdapter, "send", lambda *args, **how: self._pass(send, *args, **how))

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for line in self.sent)

    def answer(self, pattern, status, body=None, times=1, **headers):
        """In the cloud's place."""

        def fault(forward):
            reply = requests.Response()
            reply.status_code, reply.raw = status, io.BytesIO(json.dumps(body or {"message": "try later"}).encode())
            reply.headers.update({key.replace("_", "-"): value for key, value in headers.items()})
            return reply

        self._faults += [(pattern, fault)] * times

    def lose(self, pattern, *, carried_out=True):
        def fault(forward):
            assert not carried_out or forward().ok
            raise requests.ConnectionError("Connection reset by peer")

        self._faults.append((pattern, fault))

    def before(self, pattern, work):
        self._faults.append((pattern, lambda forward: (work(), forward())[1]))

    @property
    def is_spent(self):
        return not self._faults

    def _pass(self, send, adapter, request, **how):
        assert urlsplit(request.url).hostname == "127.0.0.1"
        self.sent.append(line := f"{request.method} {request.path_url}")
        if found := next((each for each in self._faults if re.search(each[0], line)), None):
            self._faults.remove(found)
            reply = found[1](lambda: send(adapter, request, **how))
            reply.request, reply.url = request, request.url
            return reply
        reply = send(adapter, request, **how)
        call = re.fullmatch(r".*?/v[\d.]+/(?:ID/)?(.+)", re.sub(_ID, "ID", urlsplit(request.url).path))
        if call and reply.ok:
            self.shapes[request.method, call[1], reply.status_code] |= _fields(reply.json() if reply.content else None)
        return reply

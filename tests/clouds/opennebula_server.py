"""The stand-in's XML-RPC on loopback, with the faults of a network and of a proxy in front of it."""

from collections import defaultdict
from xmlrpc.client import dumps, loads

from gevent import sleep
from gevent.pywsgi import WSGIHandler, WSGIServer

from clouds.opennebula_oned import INTERNAL, Refusal

LOGIN = "ada:s3cret<&>token"


class _Handler(WSGIHandler):
    def get_environ(self):
        return super().get_environ() | {"socket": self.socket}


class Server:
    """`faults` has, for each call, what happens to its next requests: an HTTP status, a word below, or a function."""

    def __init__(self, oned, **tls):
        self.oned, self.login, self.calls, self.faults = oned, LOGIN, [], defaultdict(list)
        self._server = WSGIServer(("127.0.0.1", 0), self._serve, log=None, handler_class=_Handler, **tls)

    def __enter__(self):
        self._server.start()
        self.url = f"http{'s' * self._server.ssl_enabled}://127.0.0.1:{self._server.server_port}/RPC2"
        return self

    def __exit__(self, *_):
        self._server.stop(timeout=0)

    def _answer(self, method, session, arguments, fault):
        try:
            if session != self.login:
                raise Refusal(0x100, "User couldn't be authenticated, aborting call.")
            if fault == "election":
                raise Refusal(INTERNAL, "Cannot process request, oned cluster in election mode")
            return [True, self.oned.call(method, *arguments), 0]
        except Refusal as refusal:
            return [False, f"[{method}] {refusal}", refusal.code]

    def _serve(self, request, start):
        if request["PATH_INFO"] != "/RPC2":
            start("200 OK" if request["PATH_INFO"] == "/" else "404 Not Found", [])
            return [b"<!doctype html><title>Sunstone</title>"]
        (session, *arguments), method = loads(request["wsgi.input"].read())
        self.calls.append(call := method.removeprefix("one."))
        fault = self.faults[call].pop(0) if self.faults[call] else None
        if callable(fault):
            fault()
        if isinstance(fault, int):
            start(f"{fault} Sorry", [])
            return []
        if fault == "silence":
            sleep(60)
        answer = None if fault == "lost request" else self._answer(method, session, arguments, fault)
        if fault in ("lost request", "lost reply"):
            request["socket"].shutdown(2)
        start("200 OK", [("Content-Type", "text/xml")])
        return [dumps((answer or [],), methodresponse=True).encode()]

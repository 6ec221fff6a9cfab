"""The connection to one libvirtd, whose calls run beside the other tasks and fail with our errors."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import libvirt

from batchyard.model.errors import BatchyardError
from batchyard.providers.protocol import SiteUnreachableError
from batchyard.tasks import Semaphore, blocking, deadline, forever

libvirt.registerErrorHandler(lambda *_: None, None)  # errors come as exceptions; do not print them too

_PINGS = 3  # that go unanswered before a connection counts as dead


@cache
def _run_event_loop() -> None:
    """Without one, libvirt sends no keep-alives, and a call to a host that has died would never end."""
    libvirt.virEventRegisterDefaultImpl()
    forever(libvirt.virEventRunDefaultImpl)


def cause(error: Exception) -> str:
    return " ".join(str(error).split())


class Connection:
    """Calling it gives libvirt's own, opened at the first use. With no `seconds`, it waits for ever."""

    def __init__(self, uri: str, host: str, seconds: float | None = None) -> None:
        self.host = host
        self._uri = uri
        self._seconds = seconds
        self._open: Any = None
        self._turn = Semaphore()

    def __call__(self) -> Any:
        if self._open is None:
            with self._turn:
                self._open = self._open or self._connect()
        return self._open

    def another(self) -> "Connection":
        """For a long call. libvirtd takes five at once from a client, and those would keep out the one to end them."""
        return Connection(self._uri, self.host, self._seconds)

    def _connect(self) -> Any:
        _run_event_loop()
        failure = f"cannot reach libvirt at {self._uri}"
        try:
            with deadline(self._seconds, SiteUnreachableError(f"{failure}: no answer in {self._seconds or 0:.0f} s")):
                opened = blocking(libvirt.open, self._uri)
        except libvirt.libvirtError as error:
            raise SiteUnreachableError(f"{failure}: {cause(error)}") from None
        if self._seconds:
            with suppress(libvirt.libvirtError):  # only remote drivers have them
                opened.setKeepAlive(max(round(self._seconds / 2), 1), _PINGS)
        return opened

    def is_dead(self) -> bool:
        try:
            return not self._open.isAlive()
        except libvirt.libvirtError:
            return True

    def close(self) -> None:
        if (opened := self._open) is not None:
            self._open = None
            with suppress(libvirt.libvirtError, TimeoutError), deadline(2, TimeoutError()):
                blocking(opened.close)


class Connected(Protocol):
    connection: Connection


P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=Connected)


def remote(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """For a method that only talks to libvirt."""

    @wraps(method)
    def call(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        self.connection()
        try:
            return blocking(method, self, *args, **kwargs)
        except libvirt.libvirtError as error:
            kind = SiteUnreachableError if self.connection.is_dead() else BatchyardError
            raise kind(f"libvirt on {self.connection.host}: {cause(error)}") from None

    return call

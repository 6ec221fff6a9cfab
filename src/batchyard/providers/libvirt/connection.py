"""The connection to one libvirtd, whose calls run beside the other tasks and fail with our errors."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import libvirt

from batchyard.model.errors import BatchyardError
from batchyard.providers.protocol import SiteUnreachableError
from batchyard.tasks import blocking

libvirt.registerErrorHandler(lambda *_: None, None)  # errors come as exceptions; do not print them too


class Connection:
    """Calling it gives libvirt's own, opened at the first use."""

    def __init__(self, uri: str, host: str) -> None:
        self.host = host
        self._uri = uri
        self._open: Any = None

    def __call__(self) -> Any:
        if self._open is None:
            try:
                self._open = blocking(libvirt.open, self._uri)
            except libvirt.libvirtError as error:
                raise SiteUnreachableError(f"cannot reach libvirt at {self._uri}: {error}") from None
        return self._open

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
            self._open = None


class Connected(Protocol):
    _connection: Connection


P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=Connected)


def remote(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """For a method that only talks to libvirt."""

    @wraps(method)
    def call(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return blocking(method, self, *args, **kwargs)
        except libvirt.libvirtError as error:
            kind = SiteUnreachableError if error.get_error_domain() == libvirt.VIR_FROM_RPC else BatchyardError
            raise kind(f"libvirt on {self._connection.host}: {error}") from None

    return call

"""Brings a port on a node's loopback to the controller's."""

import socket
from contextlib import suppress
from functools import partial
from typing import Self

import paramiko

from batchyard.model.errors import BatchyardError, InputError
from batchyard.ssh.link import Link, splice
from batchyard.tasks import Task


class Tunnel:
    def __init__(self, link: Link, remote_port: int, local_port: int = 0) -> None:
        self._link = link
        self._remote = ("127.0.0.1", remote_port)
        self._channel().close()
        try:
            self._listener = socket.create_server(("127.0.0.1", local_port))
        except OSError as error:
            raise InputError(f"cannot use port {local_port} here: {error.strerror}") from None
        self.port: int = self._listener.getsockname()[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()

    def _channel(self) -> paramiko.Channel:
        return self._link.channel_to(*self._remote)

    def _carry(self, stream: socket.socket) -> None:
        with stream, suppress(BatchyardError), self._channel() as channel:
            splice(stream, channel)

    def serve(self) -> None:
        while True:
            Task(partial(self._carry, self._listener.accept()[0]))

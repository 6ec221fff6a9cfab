"""A provider whose machines are those of `world.py`, and an SSH client that talks to them with no cryptography."""

import io
import json
import os
import pickle
import socket
import struct
from pathlib import Path

import paramiko
from gevent.event import Event
from gevent.lock import Semaphore

from batchyard.model.site import RemoteSite, SiteImage
from batchyard.providers.lab.locks import LockFile
from batchyard.providers.protocol import Machine, Observation, Provider
from batchyard.providers.seed import Seed
from batchyard.providers.stored import Record, Tags
from batchyard.ssh.gateway import Gateway

FOLDER = Path(os.environ["SIMULATED"])


def ask(stream, *request):
    data = pickle.dumps(request)
    stream.sendall(struct.pack("!I", len(data)) + data)
    with stream.makefile("rb") as answer:
        return pickle.loads(answer.read(struct.unpack("!I", answer.read(4))[0]))


def connected():
    stream = socket.socket(socket.AF_UNIX)
    stream.connect(str(FOLDER / "socket"))
    return stream


def call(*request):
    with connected() as stream:
        return ask(stream, *request)


class Channel:
    def __init__(self, client):
        self._client, self._given, self._done = client, [], Event()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def exec_command(self, command):
        self._command = command

    def sendall(self, data):
        self._given.append(data)

    def shutdown_write(self):
        with self._client.turn:
            self._status, out = ask(
                self._client.stream, "run", self._client.address, self._command, b"".join(self._given)
            )
        self._out = io.BytesIO(out.encode())
        self._done.set()

    def recv(self, size):
        self._done.wait()
        return self._out.read(size)

    def makefile_stderr(self, _):
        return io.BytesIO()

    def recv_exit_status(self):
        return self._status


class Client:
    """It holds one socket, as a real connection does."""

    def __init__(self):
        self.stream, self.turn, self._keys = None, Semaphore(), paramiko.HostKeys()

    def get_host_keys(self):
        return self._keys

    def connect(self, address, sock, **_):
        self.address, self.stream = address, sock

    def get_transport(self):
        return self

    def is_active(self):
        return bool(self.stream)

    def open_session(self):
        return Channel(self)

    def close(self):
        if self.stream:
            self.stream.close()
            self.stream = None


paramiko.SSHClient = Client


class Way(Gateway):
    def connect(self, address, port, timeout):
        return connected()


class SimulatedSite(RemoteSite):
    driver = "simulated.provider:Simulated"

    def image_named(self, name, where):
        return SiteImage(os=name)


class Simulated(Provider):
    gateway = Way()

    def __init__(self, cluster, site, means):
        super().__init__(cluster, site, means)
        self.locks = LockFile(FOLDER / "locks" / cluster)

    def observe(self):
        record, machines = json.loads(call("observe"))
        found = {node: Machine(Tags.read(tags, node), "running", "host") for node, tags in machines.items()}
        return Observation(record and Record.read(record, "the record"), found)

    def check(self, create, start):
        pass

    def claim(self, record, create):
        call("claim", record.model_dump_json())
        self._record = record
        return record

    def create(self, shape, image, admin_keys):
        tags = Seed(self._record, shape, admin_keys).tags(image)
        call("create", shape.node, shape.address, tags.model_dump_json())
        return Machine(tags, "running", "host")

    def state(self, node):
        return "running"

    def destroy(self, nodes):
        call("destroy", list(nodes))

    def release(self, *, delete_data):
        call("claim", None)

    def grow(self, shape):
        raise NotImplementedError

    def start(self, node):
        raise NotImplementedError

    def shut_down(self, node):
        raise NotImplementedError

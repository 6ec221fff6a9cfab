"""The floor: one SSH connection and one command for each node, and nothing else.

Usage: floor.py JSON COMMAND. The first holds the lab's control socket, the key, and each node's address and host key.
"""

from gevent import monkey

monkey.patch_all()

import json
import sys

import gevent
import paramiko
from paramiko.hostkeys import HostKeyEntry

from batchyard.providers.lab.dial import dial

given, line = json.loads(sys.argv[1]), sys.argv[2]
key = paramiko.Ed25519Key.from_private_key_file(given["key"])


def visit(address, host_key):
    with paramiko.Transport(dial(given["control"], address, 22, 10)) as transport:
        transport.connect(HostKeyEntry.from_line(f"node {host_key}").key, "root", pkey=key)
        channel = transport.open_session()
        channel.exec_command(line)
        channel.makefile("rb").read()
        assert channel.recv_exit_status() == 0


gevent.joinall([gevent.spawn(visit, *node) for node in given["nodes"]], raise_error=True)

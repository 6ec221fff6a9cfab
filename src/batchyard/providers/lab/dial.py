"""Connects to an address in the lab. OpenSSH runs this file as its ProxyCommand and takes over the socket.

Usage: dial.py CONTROL_SOCKET ADDRESS PORT
"""

import socket
import sys


def dial(control: str, address: str, port: int, timeout: float) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.connect(control)
        supervisor.sendall(b'["socket"]\n')
        numbers = socket.recv_fds(supervisor, 1, 1)[1]
    if not numbers:
        raise ConnectionError("the lab has stopped")
    stream = socket.socket(fileno=numbers[0])
    try:
        stream.set_inheritable(False)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream.settimeout(timeout)
        stream.connect((address, port))
        stream.settimeout(None)
    except OSError:
        stream.close()
        raise
    return stream


if __name__ == "__main__":
    try:
        with dial(sys.argv[1], sys.argv[2], int(sys.argv[3]), 20) as dialled:
            socket.send_fds(socket.socket(fileno=1), [b"\0"], [dialled.fileno()])
    except OSError as error:
        sys.exit(f"cannot reach {sys.argv[2]} in the lab: {error}")

import time

import pytest

from batchyard.ssh.gateway import Gateway
from batchyard.ssh.keys import KeyPair
from batchyard.ssh.link import Link, UnreachableError
from batchyard.tasks import each


class Silent(Gateway):
    tries = 0

    def connect(self, address, port, timeout):
        self.tries += 1
        time.sleep(timeout)
        raise TimeoutError("timed out")


def test_those_who_wait_for_one_connection_share_its_failure():
    link = Link("node-1", "127.0.0.1", KeyPair.generate().public, gateway := Silent(), lambda: "password")

    def connect(patience):
        with pytest.raises(UnreachableError, match="timed out"):
            link.client(patience)

    each([0.2, 0.1, 0.1], connect)
    assert gateway.tries == 1
    connect(0.01)
    assert gateway.tries == 2

"""The pyinfra operation that `deploys/cluster.py` calls."""

from collections.abc import Generator

from pyinfra import host
from pyinfra.api import FunctionCommand, Host, State, operation

from batchyard.connector import NodeConnector


@operation()
def up() -> Generator[FunctionCommand, None, None]:
    """Make this host's machine, configure it from its roles, and prove that it works.

    Operations that follow it in a deploy file find the cluster ready. Hosts of other connectors are left alone.
    """
    if isinstance(host.connector, NodeConnector):
        changes, failed = host.connector.session.share(host.connector.host)

        def result(state: State, host: Host) -> bool:
            return not failed

        if changes or failed:
            yield FunctionCommand(result, (), {})

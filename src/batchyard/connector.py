"""The `@batchyard` connector. Every pyinfra start imports this file, so all else is imported on use."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyinfra
from pyinfra.api import Host, State, StringCommand
from pyinfra.api.exceptions import ConnectError, InventoryError
from pyinfra.connectors.base import BaseConnector
from pyinfra.connectors.util import CommandOutput, OutputLine

from batchyard.startup import collect_garbage_rarely

if TYPE_CHECKING:
    from batchyard.converge.operations import LinkConnector


class NodeConnector(BaseConnector):
    """A node of a batchyard cluster, as listed by `Cluster.groups`. Connecting only observes."""

    handles_execution = True

    @staticmethod
    def make_names_data(name: str) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
        pool, _, slots = (name or "").partition("/")
        if not slots.isdigit():
            raise InventoryError("@batchyard hosts come from an inventory file, through cluster.groups(...)")
        for number in range(1, int(slots) + 1):
            yield f"{pool}-{number}", {}, []

    def __init__(self, state: State, host: Host) -> None:
        if pyinfra.is_cli and "batchyard.session" not in sys.modules:
            collect_garbage_rarely()
        from batchyard.session import session_for

        super().__init__(state, host)
        self.session = session_for(state, host)
        self._ssh: LinkConnector | None = None

    def connect(self) -> None:
        from batchyard.model.errors import BatchyardError

        try:
            self.session.connect(self.host.name)
        except BatchyardError as error:
            raise ConnectError(str(error)) from None

    def _inner(self) -> "LinkConnector":
        from batchyard.converge.operations import LinkConnector

        self._ssh = self._ssh or LinkConnector(self.state, self.host)
        self._ssh.target = self.session.live.target(self.host.name)
        return self._ssh

    def run_shell_command(
        self, command: StringCommand, print_output: bool = False, print_input: bool = False, **arguments: Any
    ) -> tuple[bool, CommandOutput]:
        from batchyard.model.errors import BatchyardError

        if not self.state.is_executing and self.session.live.state(self.host.name) != "running":
            return True, CommandOutput([])  # while pyinfra prepares, a machine still to come has no facts
        try:
            return self._inner().run_shell_command(command, print_output, print_input, **arguments)
        except BatchyardError as error:
            return False, CommandOutput([OutputLine("stderr", str(error))])

    def put_file(self, *args: Any, **kwargs: Any) -> bool:
        return bool(self._inner().put_file(*args, **kwargs))

    def get_file(self, *args: Any, **kwargs: Any) -> bool:
        return bool(self._inner().get_file(*args, **kwargs))

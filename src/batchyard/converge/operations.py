"""Runs pyinfra's own operations over our connection: package installs, and the deploys that roles name."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import pyinfra
from pyinfra.api import Config, Host, Inventory, State, StringCommand
from pyinfra.api.exceptions import NestedOperationError, PyinfraError
from pyinfra.api.state import StateHostMeta, StateHostResults, StateStage
from pyinfra.connectors.base import BaseConnector
from pyinfra.connectors.ssh import SSHConnector
from pyinfra.connectors.util import CommandOutput
from pyinfra.context import ctx_config, ctx_host, ctx_inventory, ctx_state
from pyinfra.operations import apt, dnf, server

from batchyard.converge.network import lent_network
from batchyard.converge.target import NETWORK, Target
from batchyard.model.errors import BatchyardError, last_lines
from batchyard.model.resources import Resource

_serial = count(1)


class LinkConnector(SSHConnector):
    """pyinfra's SSH connector, on a connection that batchyard makes. apt and dnf fetch through the controller."""

    target: Target
    quiet_daemons = False
    resources: Sequence[Resource] = ()
    complaint = ""

    def connect(self) -> None:
        pass

    def disconnect(self) -> None:
        pass

    def run_shell_command(
        self, command: StringCommand, print_output: bool = False, print_input: bool = False, **arguments: Any
    ) -> tuple[bool, CommandOutput]:
        target = self.target
        self.client = target.link.client()  # type: ignore[assignment]
        with target.link.in_use(), ExitStack() as stack:
            if re.search(r"(?<![\w/.-])(apt|apt-get|dnf) ", str(command)):
                stack.enter_context(lent_network(target, self.resources, quiet_daemons=self.quiet_daemons))
                command = StringCommand(f"{{ [ ! -r {NETWORK} ] || . {NETWORK}; }} &&", command)
            ok, output = super().run_shell_command(command, print_output, print_input, **arguments)
        if not ok:
            self.complaint = last_lines(output.stderr or output.stdout)
        return ok, output

    def get_file_transfer_connection(self) -> Any:
        if self.client is not (client := self.target.link.client()) or not hasattr(self, "_sftp"):
            self.client, self._sftp = client, client.open_sftp()  # type: ignore[assignment]
        return self._sftp

    def put_file(self, *args: Any, **kwargs: Any) -> bool:
        with self.target.link.in_use():
            return bool(super().put_file(*args, **kwargs))

    def get_file(self, *args: Any, **kwargs: Any) -> bool:
        with self.target.link.in_use():
            return bool(super().get_file(*args, **kwargs))

    check_can_rsync = BaseConnector.check_can_rsync  # which refuses: rsync would go past the gateway


@cache
def _own_state() -> State:
    logging.getLogger("pyinfra").addHandler(logging.NullHandler())
    state = State(Inventory((["batchyard"], {})), Config(), check_for_changes=False)
    state.current_stage = StateStage.Execute
    ctx_state.set(state)
    ctx_inventory.set(state.inventory)
    return state


@contextmanager
def _host(target: Target, *, execute: bool, folder: Path | None = None) -> Iterator[Host]:
    """A host that pyinfra's state knows but its inventory does not, so pyinfra never runs its operations itself."""
    state: State = ctx_state.get() if pyinfra.is_cli else _own_state()
    if not pyinfra.is_cli:
        state.is_executing = execute
        state.cwd = str(folder) if folder else state.cwd
    listed = state.inventory.hosts.get(target.link.name)
    host = Host(target.link.name, state.inventory, listed.groups if listed else [*target.groups], LinkConnector)
    host.init(state)
    host.connector.target = target  # type: ignore[attr-defined]
    host.connected = True
    host.loop_position = [-next(_serial)]  # keeps its operations apart from every other host's
    state.ops[host], state.meta[host], state.results[host] = {}, StateHostMeta(), StateHostResults()
    try:
        with ctx_config.use(state.config.copy()), ctx_host.use(host):
            yield host
    except PyinfraError as error:
        step = ", ".join(state.get_op_meta(error.args[0]).names) if isinstance(error, NestedOperationError) else error
        complaint = host.connector.complaint  # type: ignore[attr-defined]
        raise BatchyardError(f"{host.name} failed at: {step}\n{complaint}".rstrip()) from None
    finally:
        del state.ops[host], state.meta[host], state.results[host]


def install_packages(target: Target, names: Sequence[str], resources: Sequence[Resource]) -> None:
    with _host(target, execute=True) as host:
        host.connector.quiet_daemons, host.connector.resources = True, resources  # type: ignore[attr-defined]
        if target.system.family == "el":
            options = "--setopt=install_weak_deps=False"
            dnf.packages(name=f"Install {', '.join(names)}", packages=list(names), extra_install_args=options)
            return
        server.shell(
            name="Finish interrupted installs",
            commands=["DEBIAN_FRONTEND=noninteractive dpkg --force-confold --configure -a || true"],
            _env={"SYSTEMD_OFFLINE": "1"},
        )
        apt.packages(
            name=f"Install {', '.join(names)}",
            packages=list(names),
            update=True,
            no_recommends=True,
            extra_install_args="-o Dpkg::Options::=--force-unsafe-io" if target.disposable else None,
        )


def run_deploy(target: Target, deploy: Callable[[], object], folder: Path, *, execute: bool) -> list[str]:
    """The names of the deploy's operations that changed something or, without `execute`, would."""
    with _host(target, execute=execute, folder=folder) as host:
        deploy()
        state = host.state
        return [
            ", ".join(state.get_op_meta(key).names)
            for key, data in state.ops[host].items()
            if (data.operation_meta.did_change() if execute else data.operation_meta.will_change)
        ]

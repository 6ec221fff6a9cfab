"""Lends a node the controller's way to package mirrors, through the SSH connection, for one command."""

import secrets
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import paramiko

from batchyard.converge import hostapt, proxy
from batchyard.model.errors import BatchyardError
from batchyard.model.system import System
from batchyard.ssh.link import Link, line
from batchyard.tasks import Task

_FOLDER = "/run/batchyard-apt"
_PRESET = "/run/systemd/system-preset/00-batchyard.preset"


@contextmanager
def lent_mirrors(link: Link, system: System, *, own_sources: bool, quiet_daemons: bool) -> Iterator[dict[str, str]]:
    """Gives the environment in which apt on the node fetches through the controller.

    A node without `own_sources` uses the controller's mirrors. With `quiet_daemons`, packages neither start nor
    enable their daemons, which would otherwise run for a while with the distribution's open defaults.
    """
    password = secrets.token_hex(16)
    sources = () if own_sources else hostapt.sources(system)
    mirrors = {urlsplit(source.split()[1]).hostname for source in hostapt.sources(system)}
    transport = link.transport()

    def serve(channel: paramiko.Channel, *_: object) -> None:
        Task(lambda: proxy.serve(channel, password, mirrors))

    try:
        port = transport.request_port_forward("127.0.0.1", 0, serve)
    except paramiko.SSHException:
        raise BatchyardError(f"the sshd of {link.name} forbids the port forwarding that packages arrive by") from None
    config = [f'Acquire::{scheme}::Proxy "http://node:{password}@127.0.0.1:{port}/";' for scheme in ("http", "https")]
    config += [*hostapt.options(), 'Acquire::Languages "none";', 'DPkg::Lock::Timeout "300";']
    shared = {_PRESET: "disable *"} if quiet_daemons else {}
    if sources:
        shared[f"{_FOLDER}/sources.list"] = "\n".join(sources)
        config.append(f'Dir::Etc::SourceList "{_FOLDER}/sources.list";')
    if any(source.startswith("deb https:") for source in sources) and (
        trusted := ssl.get_default_verify_paths().cafile
    ):
        shared[f"{_FOLDER}/ca.pem"] = Path(trusted).read_text()
        config.append(f'Acquire::https::CaInfo "{_FOLDER}/ca.pem";')

    def write(path: str, text: str) -> str:
        return line("printf", "%s\\n", text) + f" >{path}"

    steps = [f"mkdir -p {_FOLDER} {Path(_PRESET).parent}", *(write(path, text) for path, text in shared.items())]
    link.script("\n".join([*steps, "umask 077", write(f"{_FOLDER}/apt.conf", "\n".join(config))]), "prepare apt")
    try:
        yield {"APT_CONFIG": f"{_FOLDER}/apt.conf", **({"SYSTEMD_OFFLINE": "1"} if quiet_daemons else {})}
    finally:
        with suppress(BatchyardError, paramiko.SSHException):
            link.run(f"rm -rf {_FOLDER} {_PRESET}")
            transport.cancel_port_forward("127.0.0.1", port)

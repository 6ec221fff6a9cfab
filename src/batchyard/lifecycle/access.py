"""Lets OpenSSH, and all that builds on it, reach the nodes with strict host keys."""

from pathlib import Path

from batchyard import folders
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.checks import Page


def _write(file: Path, text: str) -> Path:
    return folders.store(folders.private(file.parent) / file.name, text)


def refresh_known_hosts(live: LiveCluster) -> Path:
    """A saved `ssh-config` names this file, so it stays right when machines are made anew."""
    rows = [f"{node} {machine.tags.host_key}\n" for node, machine in sorted(live.observation.machines.items())]
    return _write(live.own_file("known_hosts"), "".join(rows))


def _quoted(path: Path) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def ssh_config_file(live: LiveCluster) -> Path:
    config = live.own_file("ssh_config")
    shared = [
        "User root",
        "StrictHostKeyChecking yes",
        "UpdateHostKeys no",
        "CheckHostIP no",
        f"UserKnownHostsFile {_quoted(refresh_known_hosts(live))}",
    ]

    def entry(node: str, address: str) -> str:
        provider = live.sites.of(node)
        identity = [f"IdentityFile {_quoted(file)}"] if (file := provider.means.login.file) else []
        # Of two lines with one keyword, the first counts.
        own = [*provider.gateway.ssh_options(address, config), f"HostName {address}", f"HostKeyAlias {node}", *identity]
        return "\n  ".join([f"Host {node}", *own, *shared]) + "\n"

    addresses = {node: member.address for node, member in live.topology.nodes.items()}
    addresses |= {node: machine.tags.address for node, machine in live.observation.machines.items()}
    return _write(config, "\n".join(entry(node, address) for node, address in addresses.items()))


def pages(live: LiveCluster) -> list[tuple[str, Page]]:
    return [(node, page) for node in live.topology.nodes for page in live.wanted(node).checks_of(Page)]

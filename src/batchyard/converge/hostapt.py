"""The controller's own apt settings: its Debian mirrors, its proxy and its trust in dates."""

import shutil
import subprocess
import urllib.request
from functools import cache

from batchyard.model.system import System

_CARRIED = ("Acquire::Check-Valid-Until ", "Acquire::Check-Date ", "Acquire::Retries ")


def _ask(*command: str) -> list[str]:
    if not shutil.which(command[0]):
        return []
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout.splitlines()


@cache
def _config() -> list[str]:
    return _ask("apt-config", "dump")


@cache
def sources(system: System) -> tuple[str, ...]:
    """The host's mirrors, for this Debian release. Empty when it has none, and Debian's own apply."""
    rows = _ask("apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE)", "Origin: Debian", "Component: main")
    found = {
        suite[len(suite.partition("-")[0]) :]: uri
        for uri, suite in map(str.split, reversed(rows))
        if suite.partition("-")[2] in ("", "updates", "security") and uri.startswith("http")
    }
    if "" not in found or not system.bakes:
        return ()
    return tuple(f"deb {uri} {system.codename}{part} main" for part, uri in sorted(found.items()))


def options() -> list[str]:
    return [row for row in _config() if row.startswith(_CARRIED)]


def proxies() -> dict[str, str]:
    """By scheme. apt's own settings win over the environment's, as they do for apt."""
    found = urllib.request.getproxies_environment()
    for row in _config():
        key, _, value = row.partition(" ")
        for scheme in ("http", "https"):
            if key.lower() == f"acquire::{scheme}::proxy" and (url := value.strip('";')).startswith("http"):
                found[scheme] = url
    return found

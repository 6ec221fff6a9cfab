"""Runs a build on one machine, and copies the result to others."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from batchyard.converge.target import NETWORK, Target
from batchyard.model.errors import BatchyardError, last_lines
from batchyard.model.resources import Build
from batchyard.shell import Reply, line
from batchyard.ssh.link import Link

BUILD_SECONDS = 24 * 3600
_SCRIPT = files(__package__).joinpath("builds.sh").read_text()
_LOG_END = 1 << 14

# Gives a build's archive, which it makes first if need be.
Supply = Callable[[Build], Path]


def _call(verb: str, build: Build, *words: str) -> str:
    return line("exec", "sh", "-c", _SCRIPT, "builds.sh", verb, build.store, build.name, build.makes, *words)


def _require(reply: Reply, link: Link, doing: str) -> None:
    if reply.status:
        raise BatchyardError(f"{link.name} could not {doing}:\n{reply.complaint()}")


def make(target: Target, build: Build, log: Path) -> None:
    """The machine must have what the build is `using`. The log is written as it comes."""
    from batchyard.converge.network import lent_network

    log.parent.mkdir(parents=True, exist_ok=True)
    with lent_network(target, [build, *build.using]), log.open("w+b", buffering=0) as file:
        command = _call("make", build, f". {NETWORK}\n{build.run}")
        reply = target.link.run(command, seconds=BUILD_SECONDS, sink=file)
        if reply.status:
            file.write(reply.err)
            file.seek(max(file.tell() - _LOG_END, 0))
            end = last_lines(file.read().decode(errors="replace"), 20)
            raise BatchyardError(f"the build of {build.name} failed. Its log ends:\n{end}\nAll of it is in {log}")


def pack(link: Link, build: Build, archive: Path) -> None:
    with archive.open("wb") as file:
        _require(link.run(_call("pack", build), seconds=BUILD_SECONDS, sink=file), link, f"pack {build.name}")


def deliver(link: Link, build: Build, supply: Supply) -> None:
    def adopt() -> bool:
        """The node may hold this build from earlier, or have just made it."""
        return not link.run(_call("adopt", build), seconds=BUILD_SECONDS).status

    if not adopt() and (archive := supply(build)) and not adopt():
        with archive.open("rb") as file:
            _require(link.run(_call("unpack", build), file, BUILD_SECONDS), link, f"unpack {build.name}")

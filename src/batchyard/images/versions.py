"""The versions of the packages in an image or on a node, and how two such lists differ."""

import re
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from batchyard.ssh.link import Link

_STATUS = "/var/lib/dpkg/status"


class VersionChange(NamedTuple):
    package: str
    old: str | None
    new: str | None


def _parse(status: str) -> dict[str, str]:
    entries = (
        dict(re.findall(r"^(Package|Status|Version): (.*)$", text, re.MULTILINE)) for text in status.split("\n\n")
    )
    return {entry["Package"]: entry["Version"] for entry in entries if entry.get("Status", "").endswith(" installed")}


def on_node(link: Link) -> dict[str, str]:
    return _parse(link.script(f"cat {_STATUS}", "list its packages"))


def in_layers(layers: Sequence[Path]) -> dict[str, str]:
    """From the base and the layer over it. A build's layer holds no package."""
    for layer in reversed(layers[:2]):
        with tarfile.open(layer) as tar:
            for member in tar:
                if member.name == f".{_STATUS}" and (file := tar.extractfile(member)):
                    return _parse(file.read().decode(errors="replace"))
    return {}


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[VersionChange]:
    return [
        VersionChange(name, old.get(name), new.get(name))
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]

"""Operating systems. What differs between them is chosen here, through `pick`."""

import re
from dataclasses import dataclass
from typing import TypeVar

from batchyard.model.errors import InputError

T = TypeVar("T")

# Prints the name of the system that it runs on.
NAME_IT = """. /etc/os-release
case ${PLATFORM_ID-} in platform:el*) ID=el ;; esac
[ "$ID" = ubuntu ] || VERSION_ID=${VERSION_ID%%.*}
echo "$ID-$VERSION_ID"
"""


@dataclass(frozen=True)
class System:
    distribution: str
    version: str
    codename: str = ""

    @property
    def name(self) -> str:
        return f"{self.distribution}-{self.version}"

    @property
    def family(self) -> str:
        return "debian" if self.distribution == "ubuntu" else self.distribution

    @property
    def bakes(self) -> bool:
        """Whether batchyard can make its base. Any other system comes as a vendor's image."""
        return self.distribution == "debian"

    def pick(self, **choices: T) -> T:
        """The value for this release, else for its distribution, else for its family.

        As in `pick(debian="a", debian13="b", ubuntu="c", ubuntu24="d", el="e")`.
        """
        for key in (f"{self.distribution}{self.version.partition('.')[0]}", self.distribution, self.family):
            if key in choices:
                return choices[key]
        others = ", ".join(re.sub(r"(\d+)", r"-\1", key) for key in choices)
        raise InputError(f"its software is not packaged for {self.name}, only for {others}")


SYSTEMS = {
    system.name: system
    for system in [
        System("debian", "12", "bookworm"),
        System("debian", "13", "trixie"),
        System("ubuntu", "22.04", "jammy"),
        System("ubuntu", "24.04", "noble"),
        System("el", "9"),
    ]
}

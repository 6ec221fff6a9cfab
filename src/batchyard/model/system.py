"""Operating systems. What differs between them is chosen here, through `pick`."""

import re
from dataclasses import dataclass
from typing import TypeVar

from batchyard.model.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class System:
    family: str
    version: int
    codename: str = ""

    @property
    def name(self) -> str:
        return f"{self.family}-{self.version}"

    @property
    def bakes(self) -> bool:
        """Whether batchyard can make its base. Any other system comes as a vendor's image."""
        return self.family == "debian"

    def pick(self, **choices: T) -> T:
        """The value for this release, or else for its family: `pick(debian="a", debian13="b", el="c")`."""
        for key in (f"{self.family}{self.version}", self.family):
            if key in choices:
                return choices[key]
        others = ", ".join(re.sub(r"(\d+)", r"-\1", key) for key in choices)
        raise InputError(f"its software is not packaged for {self.name}, only for {others}")


SYSTEMS = {
    system.name: system
    for system in [System("debian", 12, "bookworm"), System("debian", 13, "trixie"), System("el", 9)]
}

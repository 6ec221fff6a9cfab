"""Operating systems. What differs between them is chosen here, through `pick`."""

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

    def pick(self, **by_family: T) -> T:
        """The value for this system's family: `pick(debian="apache2", el="httpd")`."""
        if self.family not in by_family:
            raise InputError(f"nothing is given for {self.name}, only for {', '.join(by_family)}")
        return by_family[self.family]


SYSTEMS = {system.name: system for system in [System("debian", 12, "bookworm")]}

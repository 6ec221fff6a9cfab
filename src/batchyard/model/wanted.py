"""All that a node's recipes ask for, merged."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from batchyard.model.checks import Check
from batchyard.model.resources import Resource
from batchyard.model.system import System

R = TypeVar("R", bound=Resource)
C = TypeVar("C", bound=Check)


class Need(NamedTuple):
    node: str
    recipe: str | None  # None is all of them


@dataclass(frozen=True)
class Wanted:
    system: System
    resources: Mapping[str, Resource]  # by key, in the order of work
    recipe_of: Mapping[str, str]
    watches: Mapping[str, tuple[str, ...]]  # from a service or command to the resources that it acts upon
    checks: tuple[tuple[str, Check], ...] = ()  # each with its recipe
    needs: Mapping[str, frozenset[Need]] = field(default_factory=dict)  # of each recipe, in the order of work

    def of(self, kind: type[R]) -> Iterator[R]:
        return (resource for resource in self.resources.values() if isinstance(resource, kind))

    def checks_of(self, kind: type[C]) -> Iterator[C]:
        return (check for _, check in self.checks if isinstance(check, kind))

    def install_phase(self) -> "Wanted":
        kept = {key: resource for key, resource in self.resources.items() if resource.phase == "install"}
        watches = {key: on for key, on in self.watches.items() if key in kept}
        return Wanted(self.system, kept, self.recipe_of, watches, needs=dict.fromkeys(self.needs, frozenset()))

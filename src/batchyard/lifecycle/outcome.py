"""What a plan or a run found and did."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from batchyard.converge.compare import Change
from batchyard.model.errors import BatchyardError

NOT_TRIED = "not tried"
MACHINE = "machine"


@dataclass(frozen=True)
class Verdict:
    name: str
    ok: bool
    detail: str = ""

    @property
    def mark(self) -> str:
        return "FAIL" if not self.ok else "skip" if self.detail.startswith(NOT_TRIED) else "ok"


@dataclass
class Outcome:
    changes: defaultdict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))
    failures: dict[str, BatchyardError] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    proven: list[str] = field(default_factory=list)  # workers that ran a job just now
    lost_jobs: list[str] = field(default_factory=list)  # that died with their machine, and forbid a second run

    @property
    def changed(self) -> dict[str, list[Change]]:
        return {node: changes for node, changes in self.changes.items() if changes}

    @property
    def exit_status(self) -> int:
        return max((error.exit_status for error in self.failures.values()), default=0)

    @contextmanager
    def catching(self, *nodes: str) -> Iterator[None]:
        """Note a failure against these nodes, and let the others go on."""
        try:
            yield
        except BatchyardError as error:
            for node in nodes:
                self.failures.setdefault(node, error)

    def add(self, later: "Outcome") -> None:
        for node, changes in later.changes.items():
            self.changes[node] += [change for change in changes if change not in self.changes[node]]
        self.failures |= later.failures
        self.notes = list(dict.fromkeys([*self.notes, *later.notes]))
        self.proven = list(dict.fromkeys([*self.proven, *later.proven]))
        self.lost_jobs += later.lost_jobs

    def to_json(self) -> dict[str, object]:
        return {
            "changes": [
                {"node": node, "resource": change.resource, "action": change.action, "reason": change.reason}
                for node, changes in self.changes.items()
                for change in changes
            ],
            "failures": [{"node": node, "error": str(error)} for node, error in self.failures.items()],
            "notes": self.notes,
            "proven": self.proven,
            "lost_jobs": self.lost_jobs,
        }

"""Which features the probes earn each worker, and which nodes fail what their roles require."""

import json
import re
from collections.abc import Collection, Mapping

from batchyard.batch.protocol import UNMET, Worker
from batchyard.converge.compare import Change
from batchyard.lifecycle import facts
from batchyard.lifecycle.live import LiveCluster
from batchyard.model.blueprint import Profile
from batchyard.model.errors import BatchyardError, InputError, listed, printable
from batchyard.model.query import PROBED, Properties, Query
from batchyard.probing.run import Bundle
from batchyard.probing.store import Reading
from batchyard.project.probes import probe_files, read_probes
from batchyard.tasks import each

_REASON_CHARACTERS = 200


def _holds(query: Query, values: Properties) -> bool:
    try:
        return query.holds(values)
    except InputError:
        return False


class Matching:
    """Making one runs the probes that it needs, and changes nothing.

    A requirement that fits no node is taken for a mistake. A few odd nodes cannot tell, so a `wider` look decides.
    """

    def __init__(self, live: LiveCluster, nodes: Collection[str], wider: "Matching | None" = None) -> None:
        self._live = live
        self._mistakes: dict[tuple[Profile, Query], str] = wider._mistakes if wider else {}
        self._files = probe_files(live.blueprint.folder) if live.blueprint.needs_probes else {}
        self._earned: dict[str, set[str]] = {}
        self.unmet: dict[str, str] = {}  # and why
        self.failures: dict[str, BatchyardError] = {}  # of those, and of nodes that gave no answer
        self.notes: list[str] = []
        groups: dict[Profile, list[str]] = {}
        for node in nodes:
            groups.setdefault(live.blueprint.slots[node], []).append(node)
        workers = [values for found in each(groups.items(), lambda group: self._examine(*group)) for values in found]
        for name, query in live.blueprint.features.items():
            try:
                query.require_known(workers)
                if mistake := query.mistake(workers):
                    raise InputError(mistake)
            except InputError as error:
                self.notes.append(f"No worker here has the feature {name}: {error}")

    def _examine(self, profile: Profile, nodes: list[str]) -> list[Properties]:
        """Gives the properties of workers."""
        live, features = self._live, self._live.blueprint.features if profile.is_worker else {}
        needed = {name for query in (*features.values(), *profile.requires) for name in query.probes(self._files)}
        readings: dict[str, Reading] = {}
        if needed:
            readings, silent = facts.ask(live, nodes, Bundle(read_probes(live.blueprint.folder, needed)))
            self.failures |= silent
        heard = [node for node in nodes if node in readings or not needed]
        are_read = bool(features or profile.requires)
        found = {node: facts.properties(live, node, readings.get(node)) if are_read else {} for node in heard}
        for node, values in found.items() if profile.is_worker else ():
            self._earned[node] = {name for name, query in features.items() if _holds(query, values)}
        for query, role in profile.requires.items():
            if mistake := self._mistakes.setdefault((profile, query), query.mistake(found.values())):
                self.failures |= dict.fromkeys(found, InputError(f"the role {role} requires {query.text}; {mistake}"))
                continue
            for node in (node for node in found if node not in self.unmet and not _holds(query, found[node])):
                self._fail(node, role, query, found[node], readings[node].failures if needed else {})
        for name in sorted({name for query in features.values() for name in query.probes(self._files)}):
            if failed := [node for node, reading in readings.items() if name in reading.failures]:
                why = readings[failed[0]].failures[name]
                self.notes.append(f"The probe {name} earns {listed(failed)} no feature, as it failed: {why}")
        return list(found.values()) if profile.is_worker else []

    def _fail(self, node: str, role: str, query: Query, values: Properties, failures: Mapping[str, str]) -> None:
        causes = [f"the probe {name} failed: {failures[name]}" for name in failures.keys() & query.probes(self._files)]
        causes += [
            f"{name} is {text}" for name, value in query.values(values).items() if len(text := json.dumps(value)) < 120
        ]
        why = printable("; ".join([f"{role} requires {query.text}", *causes]))
        self.unmet[node] = why = re.sub(rf'{PROBED}\["([\w-]+)"\]', r"\1", why)
        drained = ", so it takes no jobs" * self._live.blueprint.slots[node].is_worker
        self.failures[node] = BatchyardError(f"{node} fails a requirement{drained}: {why}")

    def reason(self, node: str) -> str:
        """For its drain, in characters that every scheduler takes."""
        return re.sub(r"[^ -~]|[\\|]", "?", f"{UNMET}{self.unmet[node]}".replace('"', "'"))[:_REASON_CHARACTERS]

    def _wrong_features(self, node: str, worker: Worker) -> dict[str, bool]:
        """At an outside server, any other feature may be its owners'."""
        blueprint, earned = self._live.blueprint, self._earned[node]
        has = worker.features.intersection(blueprint.features) if blueprint.joins else worker.features
        wanted = earned if blueprint.joins else earned | blueprint.slots[node].features
        return {name: name in wanted for name in sorted(has ^ wanted)}

    def _listed(self, states: Mapping[str, Worker]) -> list[str]:
        return [node for node in self._earned if node in states and not states[node].silent]

    def to_drain(self, states: Mapping[str, Worker]) -> list[str]:
        return [node for node in self.unmet if node in self._earned and node in states and not states[node].held_back]

    def to_resume(self, states: Mapping[str, Worker]) -> list[str]:
        left = {*self.failures, *self._live.record.drained}
        return [node for node in self._listed(states) if states[node].is_barred and node not in left]

    def differences(self, states: Mapping[str, Worker]) -> dict[str, list[Change]]:
        found = {node: self._feature_changes(node, states[node]) for node in self._listed(states)}
        for node in self.to_drain(states):
            found.setdefault(node, []).append(Change("worker", "drain", self.unmet[node]))
        for node in self.to_resume(states):
            found[node].append(Change("worker", "resume", "it meets its requirements"))
        return {node: changes for node, changes in found.items() if changes}

    def _feature_changes(self, node: str, worker: Worker) -> list[Change]:
        wrong = self._wrong_features(node, worker)
        return [Change(f"feature {name}", "add" if wanted else "remove") for name, wanted in wrong.items()]

    def label(self, states: Mapping[str, Worker]) -> dict[str, list[Change]]:
        """Give the scheduler the features of these workers."""
        live, listed = self._live, self._listed(states)
        wrong = {node: names for node in listed if (names := self._wrong_features(node, states[node]))}
        if wrong:
            live.lock.check()
            live.scheduler().set_features(
                {
                    live.link(node): {name: name in self._earned[node] for name in live.blueprint.features} | names
                    for node, names in wrong.items()
                }
            )
        return {node: self._feature_changes(node, states[node]) for node in wrong}

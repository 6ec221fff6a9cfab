"""Lays a cluster's resources out as steps for a peer, with every file rendered beforehand."""

from dataclasses import dataclass, field

from batchyard.converge.compare import compare, content
from batchyard.converge.probe import probe
from batchyard.model.layout import pool_of
from batchyard.model.resources import BAKED, Command, Entry, File, Group, Package, Service, User
from batchyard.tasks import each


@dataclass
class Step:
    name: str  # a variable's, for its result
    resource: object  # as the pool's first node has it, or a list of packages
    after: list[str] = field(default_factory=list)  # the steps whose change it acts upon
    source: str = ""  # of a file, with `{host}` if the nodes' differ
    shell: dict[str, tuple[str, str]] = field(default_factory=dict)  # of a command: each node's `run` and `unless`


def _ordered(wanted):
    for baked in (True, False):
        own = [resource for resource in wanted.resources.values() if (resource.phase in BAKED) == baked]
        if packages := [resource.name for resource in own if isinstance(resource, Package)]:
            yield packages
        for kind in (Group, User, Entry, Service | Command):
            yield from (resource for resource in own if isinstance(resource, kind))


def _write(live, ledger, nodes, key, path):
    texts = {node: content(live.wanted(node).resources[key], ledger.read_by(live.identity(node))) for node in nodes}
    own = len(set(texts.values())) > 1
    for node in nodes if own else nodes[:1]:
        path.with_name(f"{path.name}.{node}" if own else path.name).write_bytes(texts[node])
    return f"{path}.{{host}}" if own else str(path)


def steps(live, ledger, folder):
    """By pool, the head's first: its nodes, and their steps."""
    pools = {}
    for node in live.topology.nodes:
        pools.setdefault(pool_of(node), ([], []))[0].append(node)
    for pool, (nodes, found) in pools.items():
        wanted, names = live.wanted(nodes[0]), {}
        for number, resource in enumerate(_ordered(wanted)):
            found.append(step := Step(f"{pool}_{number}", resource))
            if isinstance(resource, list):
                names |= {f"package {name}": step.name for name in resource}
                continue
            names[key := resource.key] = step.name
            step.after = list(dict.fromkeys(names[other] for other in wanted.watches.get(key, ())))
            if isinstance(resource, File):
                step.source = _write(live, ledger, nodes, key, folder / step.name)
            if isinstance(resource, Command):
                commands = {node: live.wanted(node).resources[key] for node in nodes}
                step.shell = {node: (command.run, command.unless) for node, command in commands.items()}
    return pools


def guarded(run, unless):
    """Prints `changed` if it ran."""
    return f"({unless}) >/dev/null 2>&1 || {{ (set -e\n{run}\n) && echo changed; }}"


def differences(live, ledger):
    """All that is not as declared. A peer keeps no stamps, so those do not count."""

    def of(node):
        wanted = live.wanted(node)
        changes = compare(wanted, probe(live.link(node), wanted), ledger.read_by(live.identity(node)))
        return [(node, change) for change in changes if change.reason != "its settings are new"]

    return [found for node in each(live.topology.nodes, of) for found in node]

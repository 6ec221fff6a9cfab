"""How a machine differs from its former self, and from the rest of its pool. Plain data in, plain data out."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from batchyard.model.query import Path, shown
from batchyard.probing.store import Reading

_MEMORY_SHARE = 0.02  # by which that of equal machines differs
_spelt = lru_cache(1 << 14)(shown)

Flat = dict[str, Any]


@dataclass(frozen=True)
class Difference:
    node: str
    property: str
    value: Any
    other: Any  # what it was, or what most of its pool have
    text: str


def flat(results: Mapping[str, Mapping[str, Any]]) -> Flat:
    """By the names that a query has for them. A list is a tuple of its items, in order."""
    found: Flat = {}

    def take(path: Path, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if isinstance(value, dict):
                take((*path, key), value)
            elif isinstance(value, list):
                found[_spelt((*path, key))] = tuple(v if isinstance(v, str) else json.dumps(v) for v in value)
            else:
                found[_spelt((*path, key))] = value

    take((), results)
    return found


def is_fleeting(name: str) -> bool:
    return name.startswith("clock.") or ".now." in f"{name}."


def as_text(value: object) -> str:
    return value if isinstance(value, str) else " ".join(value) if isinstance(value, tuple) else json.dumps(value)


def _brief(value: object) -> str:
    return "nothing" if value is None else text if len(text := as_text(value)) <= 80 else f"{text[:77]}..."


def _are_alike(name: str, one: object, other: object) -> bool:
    if name.startswith("memory.") and isinstance(one, float) and isinstance(other, float):
        return abs(one - other) <= max(_MEMORY_SHARE * other, 0.011)
    return set(one) == set(other) if isinstance(one, tuple) and isinstance(other, tuple) else one == other


def _difference(node: str, name: str, value: object, other: object, words: tuple[str, str, str]) -> Difference:
    if isinstance(value, tuple) and isinstance(other, tuple):
        sides = zip(words[1:], (set(value) - set(other), set(other) - set(value)), strict=True)
        text = " and ".join(f"{verb} {_brief(tuple(sorted(items)))}" for verb, items in sides if items)
    else:
        is_quoted = type(value) is not type(other) and as_text(value) == as_text(other)
        text = words[0].format(*(_brief(json.dumps(each) if is_quoted else each) for each in (value, other)))
    return Difference(node, name, value, other, f"{name} {text}")


def changes(before: Sequence[Reading], now: Iterable[Reading]) -> list[Difference]:
    """A machine is compared only with itself, probed in the same way."""
    selves, holders = {(each.identity, each.via): each for each in before}, {each.node: each for each in before}
    found = []
    for new in now:
        if (holder := holders.get(new.node)) and holder.identity != new.identity:
            found.append(Difference(new.node, "identity", new.identity, holder.identity, "it is another machine now"))
        if not (old := selves.get((new.identity, new.via))):
            continue
        if old.node != new.node:
            found.append(Difference(new.node, "name", new.node, old.node, f"it was called {old.node}"))
        both = old.results.keys() & new.results.keys()
        was, is_now = (flat({name: each.results[name] for name in both}) for each in (old, new))
        found += [
            _difference(new.node, name, is_now.get(name), was.get(name), ("is {}, and was {}", "gained", "lost"))
            for name in sorted(was.keys() | is_now.keys())
            if not (is_fleeting(name) or _are_alike(name, is_now.get(name), was.get(name)))
        ]
        for name in sorted(old.results.keys() & new.failures.keys()):
            found.append(Difference(new.node, name, None, None, f"the probe {name} has begun to fail"))
        for name in sorted(old.failures.keys() & new.results.keys()):
            found.append(Difference(new.node, name, None, None, f"the probe {name} works again"))
    return found


def _odd_ones(name: str, values: Mapping[str, object]) -> list[Difference]:
    counts = Counter(values.values())
    if len(counts) == 1 or len(counts) == len(values) > 2:  # the same for all, or each one's own
        return []
    usual, times = counts.most_common(1)[0]
    unlike = {value for value in counts if not _are_alike(name, value, usual)}
    where = f"where {times} of {len(values)} in its pool {'has' if times == 1 else 'have'}"
    words = f"is {{}}, {where} {{}}", "has the unusual", "lacks the usual"
    return [_difference(node, name, value, usual, words) for node, value in values.items() if value in unlike]


def outliers(readings: Iterable[Reading]) -> list[Difference]:
    """Against the commonest value in the pool, among the nodes on which that probe worked."""
    groups: defaultdict[tuple[str, ...], dict[str, Flat]] = defaultdict(dict)
    for each in readings:
        for probe, result in each.results.items():
            groups[each.site, each.pool, each.via, probe][each.node] = flat({probe: result})
    return [
        difference
        for nodes in groups.values()
        for name in dict.fromkeys(name for values in nodes.values() for name in values)
        if not is_fleeting(name)
        for difference in _odd_ones(name, {node: values.get(name) for node, values in nodes.items()})
    ]

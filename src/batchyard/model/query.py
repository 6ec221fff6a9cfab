"""The query language: names of nodes, pools and roles, or a condition on a node's properties."""

import ast
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import simpleeval

from batchyard.model.errors import InputError, unknown
from batchyard.model.schema import GIB, MIB
from batchyard.model.view import Node

MOST_CHARACTERS = 2000
_ALLOWED = (
    *(ast.Expression, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not, ast.USub, ast.Compare, ast.cmpop),
    *(ast.Name, ast.Attribute, ast.Constant, ast.List, ast.Tuple, ast.Load),
)


class AnyOf(tuple[str, ...]):
    """Several values that compare as any one of them, so that `role == "x"` reads as it sounds."""

    def __eq__(self, other: object) -> bool:
        return other in self

    def __ne__(self, other: object) -> bool:
        return other not in self


def properties(node: Node) -> dict[str, Any]:
    pool = node.profile.pool
    return {
        "name": node.name,
        "number": int(node.name.rpartition("-")[2]),
        "pool": pool.name,
        "role": AnyOf(node.roles),
        "roles": node.roles,
        "recipe": AnyOf(node.profile.recipes),
        "address": node.address,
        "os": node.profile.system.name,
        "cpu": {"cores": pool.cpus},
        "memory": {"gib": pool.memory / GIB, "mib": pool.memory // MIB},
    }


def select(query: str, nodes: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The names of the nodes that match, given each node's properties."""
    query = query.strip()
    if len(query) > MOST_CHARACTERS:
        raise InputError(f"the query is longer than {MOST_CHARACTERS} characters")
    if re.fullmatch(r"[\w*?-]+(\s*,\s*[\w*?-]+)*", query):
        return _by_name(re.split(r"\s*,\s*", query), nodes)
    tree = parse(query)
    evaluator = simpleeval.EvalWithCompoundTypes()
    paths = {ast.unparse(part) for part in ast.walk(tree) if isinstance(part, ast.Name | ast.Attribute)}
    matches = []
    for name, values in nodes.items():
        for path in paths:
            _require_property(path, values)
        evaluator.names = values
        try:
            if evaluator.eval(query, previously_parsed=tree.body):
                matches.append(name)
        except (TypeError, simpleeval.InvalidExpression) as error:
            raise InputError(f"the query {query!r} compares things of different kinds: {error}") from None
    return matches


def parse(query: str) -> ast.Expression:
    try:
        tree = ast.parse(query, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f'cannot read the query {query!r}; write a name, or a condition as pool == "worker"') from None
    parts = list(ast.walk(tree))
    if len(parts) > 400 or not all(isinstance(part, _ALLOWED) for part in parts):
        raise InputError(f"the query {query!r} may hold only a few comparisons, joined by and, or and not")
    return tree


def _require_property(path: str, values: Any) -> None:
    for key in path.split("."):
        known = values if isinstance(values, Mapping) else {}
        if key not in known:
            raise InputError(f"in the query: {unknown('property', key, known)}; text needs quotes")
        values = known[key]


def _by_name(words: list[str], nodes: Mapping[str, Mapping[str, Any]]) -> list[str]:
    labels = {name: {name, values["pool"], *values["roles"], "all"} for name, values in nodes.items()}
    known = set().union(*labels.values())
    chosen = set()
    for word in words:
        if not (found := {label for label in known if fnmatchcase(label, word)}):
            raise InputError(unknown("node, pool or role", word, known))
        chosen |= found
    return [name for name, own in labels.items() if own & chosen]

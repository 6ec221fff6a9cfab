"""The query language: names of nodes, pools and roles, or a condition on a node's properties."""

import ast
import operator
import re
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import simpleeval

from batchyard.model.errors import InputError, unknown
from batchyard.model.schema import GIB, MIB

if TYPE_CHECKING:
    from batchyard.model.view import Node

MOST_CHARACTERS = 2000
PROBED = "probe"  # the property that holds a node's results, by probe
_ALLOWED = (
    *(ast.Expression, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not, ast.USub, ast.Compare, ast.cmpop),
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.List, ast.Tuple, ast.Load),
)
_OF_JSON = {"true": True, "false": False, "null": None}
_MISSING = object()

Path = tuple[str, ...]
Properties = Mapping[str, Any]


class AnyOf(tuple[str, ...]):
    """Several values that compare as any one of them, so that `role == "x"` reads as it sounds."""

    def __eq__(self, other: object) -> bool:
        return other in self

    def __ne__(self, other: object) -> bool:
        return other not in self


def properties(node: "Node") -> dict[str, Any]:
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


# What a node has without a probe, beside its state.
DECLARED: Properties = {
    **dict.fromkeys(("name", "number", "pool", "role", "roles", "recipe", "address", "os")),
    "cpu": dict.fromkeys(["cores"]),
    "memory": dict.fromkeys(["gib", "mib"]),
}


def shown(path: Path) -> str:
    """As a query spells it."""
    first = path[0] if path[0].isidentifier() else f'{PROBED}["{path[0]}"]'
    return first + "".join(f".{key}" if key.isidentifier() else f'["{key}"]' for key in path[1:])


def _walk(values: Any, path: Path) -> tuple[Any, int]:
    """The value at the end of as many keys as there are, and their number."""
    for depth, key in enumerate(path):
        if not (isinstance(values, Mapping) and key in values):
            return values, depth
        values = values[key]
    return values, len(path)


def _look_up(values: Properties, path: Path) -> Any:
    for place in (values, values.get(PROBED)):
        value, depth = _walk(place, path)
        if depth == len(path):
            return value
    return _MISSING


def _is_misspelt(path: Path, values: Properties) -> bool:
    """A mount point or a numbered device that is missing is a fact about the node."""
    ends = [_walk(place, path) for place in (values, values.get(PROBED))]
    depth = max(depth for _, depth in ends)
    if not (0 < depth < len(path) and re.fullmatch("[A-Za-z_]+", path[depth])) or path[:depth] == (PROBED,):
        return False
    known = [key for last, at in ends if at == depth and isinstance(last, Mapping) for key in last]
    return bool(get_close_matches(path[depth], known, cutoff=0.8))


def _as_versions(left: Any, right: Any) -> tuple[Any, Any]:
    """Text that is a version may be compared with a whole number. 2.4 and 2.40 would be the same float."""
    if isinstance(left, str) and re.match(r"\d", left) and type(right) in (int, float):
        if isinstance(right, float):
            raise TypeError("put a version in quotes")
        return left, str(right)
    return left, right


def natural(text: str) -> list[tuple[int, str]]:
    """A key by which numbers in text count as numbers, so 2.36 comes after 2.4."""
    return [
        (len(digits := part.lstrip("0")), digits) if at % 2 else (0, part)
        for at, part in enumerate(re.split("([0-9]+)", text))
    ]


def _in_order(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compared(left: Any, right: Any) -> Any:
        left, right = _as_versions(left, right)
        are_texts = isinstance(left, str) and isinstance(right, str)
        return compare(natural(left), natural(right)) if are_texts else compare(left, right)

    return compared


_OPERATORS = {
    **simpleeval.DEFAULT_OPERATORS,
    ast.Lt: _in_order(operator.lt),
    ast.LtE: _in_order(operator.le),
    ast.Gt: _in_order(operator.gt),
    ast.GtE: _in_order(operator.ge),
    ast.Eq: lambda *sides: operator.eq(*_as_versions(*sides)),
    ast.NotEq: lambda *sides: operator.ne(*_as_versions(*sides)),
}


class _Paths(ast.NodeTransformer):
    """Turns each property into one name, so that no attribute of a Python object is ever read."""

    def __init__(self) -> None:
        self.found: dict[str, Path] = {}

    def _path(self, part: ast.expr) -> Path:
        match part:
            case ast.Name(id=name):
                return (name,)
            case ast.Attribute(value=inner, attr=key) | ast.Subscript(value=inner, slice=ast.Constant(str(key))):
                return (*self._path(inner), key)
        raise ValueError

    def visit_Name(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in _OF_JSON:
            return ast.Constant(_OF_JSON[node.id])
        self.found[name := f"p{len(self.found)}"] = self._path(node)
        return ast.Name(name, ast.Load())

    visit_Attribute = visit_Subscript = visit_Name


class Query:
    """A condition is neither true nor false where a probe has not given what it reads, and that node does not match."""

    def __init__(self, text: str) -> None:
        self.text = text = text.strip()
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"the query is longer than {MOST_CHARACTERS} characters")
        self.words = re.split(r"\s*,\s*", text) if re.fullmatch(r"[\w*?-]+(\s*,\s*[\w*?-]+)*", text) else []
        self._evaluator, paths = simpleeval.EvalWithCompoundTypes(_OPERATORS), _Paths()
        try:
            tree = ast.parse("True" if self.words else text, mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError(
                f'cannot read the query {text!r}; write a name, or a condition as pool == "worker"'
            ) from None
        try:
            if len(parts := list(ast.walk(tree))) > 400 or not all(isinstance(part, _ALLOWED) for part in parts):
                raise ValueError
            self._tree: ast.expr = paths.visit(tree).body
        except ValueError:
            hint = f'; write a name that has a hyphen as {PROBED}["my-own"]' * bool(re.search(r"[a-z]-[\w-]+\.", text))
            raise InputError(
                f"the query {text!r} may hold only a few comparisons, joined by and, or and not{hint}"
            ) from None
        self._paths = paths.found

    @property
    def names(self) -> list[str]:
        """The properties that it reads, by their first words."""
        return list(dict.fromkeys(path[0] for path in self._paths.values()))

    def probes(self, known: Collection[str], others: Properties = DECLARED) -> set[str]:
        """Those that it reads. A name that is neither theirs nor among the other properties is refused."""
        needed = set()
        for path in self._paths.values():
            if _walk(others, path)[1] < len(path):
                name = path[1] if path[0] == PROBED and path[1:] else path[0]
                if name not in known:
                    raise self._stranger(path, [{**dict.fromkeys(known), **others, PROBED: dict.fromkeys(known)}])
                needed.add(name)
        return needed

    def _stranger(self, path: Path, places: Collection[Properties]) -> InputError:
        ends = [_walk(place, path) for values in places for place in (values, values.get(PROBED))]
        depth = min(max(depth for _, depth in ends), len(path) - 1)
        known = {key for value, at in ends if at == depth and isinstance(value, Mapping) for key in value}
        return InputError(
            f"in the query: {unknown('property', path[depth], known)}" + "; text needs quotes" * (not depth)
        )

    def require_known(self, nodes: Collection[Properties]) -> None:
        """Refuse a property that no node has, unless its probe has answered on none."""
        for path in self._paths.values():
            name = path[1] if path[0] == PROBED and path[1:] else path[0]
            heard = [values for values in nodes if PROBED not in values or name in values[PROBED]]
            if heard and all(_look_up(values, path) is _MISSING for values in heard):
                raise self._stranger(path, heard)

    def mistake(self, nodes: Collection[Properties]) -> str:
        """What is wrong with the query, if on all these nodes a key is misspelt or a value is of another kind."""
        for path in self._paths.values():
            if nodes and all(_is_misspelt(path, values) for values in nodes):
                return str(self._stranger(path, nodes))
        errors = []
        for values in nodes:
            try:
                self.holds(values)
            except InputError as error:
                errors.append(str(error))
        return errors[0] if errors and len(errors) == len(nodes) else ""

    def _truth(self, part: ast.expr) -> bool | None:
        match part:
            case ast.BoolOp(op=joint, values=parts):
                decisive, truths = isinstance(joint, ast.Or), [self._truth(each) for each in parts]
                return decisive if decisive in truths else None if None in truths else not decisive
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return None if (truth := self._truth(inner)) is None else not truth
        try:
            value = self._evaluator.eval(self.text, previously_parsed=part)
        except simpleeval.NameNotDefined:
            return None
        except (TypeError, simpleeval.InvalidExpression) as error:
            if "NoneType" in str(error):
                return None
            raise InputError(f"the query {self.text!r} compares things of different kinds: {error}") from None
        if isinstance(value, Mapping):  # a probe's whole answer
            return not any(value.get(key) is False for key in ("ok", "present", "value"))
        return bool(value)

    def holds(self, values: Properties) -> bool:
        if self.words:
            return any(fnmatchcase(label, word) for word in self.words for label in _labels(values))
        found = {name: _look_up(values, path) for name, path in self._paths.items()}
        self._evaluator.names = {name: value for name, value in found.items() if value is not _MISSING}
        return bool(self._truth(self._tree))

    def values(self, values: Properties) -> dict[str, Any]:
        """What it reads there, as far as the node has it."""
        found = {shown(path): _look_up(values, path) for path in self._paths.values()}
        return {name: value for name, value in found.items() if value is not _MISSING}

    def select(self, nodes: Mapping[str, Properties]) -> list[str]:
        """The nodes that match. One whose probe gives a value of another kind than the others' does not."""
        if self.words:
            return _by_name(self.words, nodes)
        self.require_known(nodes.values())
        matches, errors = [], []
        for name, values in nodes.items():
            try:
                matches += [name] if self.holds(values) else []
            except InputError as error:
                errors.append(error)
        if errors and len(errors) == len(nodes):
            raise errors[0]
        return matches


def _labels(values: Properties) -> set[str]:
    return {values["name"], values["pool"], *values["roles"], "all"}


def _by_name(words: list[str], nodes: Mapping[str, Properties]) -> list[str]:
    labels = {name: _labels(values) for name, values in nodes.items()}
    known = set().union(*labels.values())
    chosen = set()
    for word in words:
        if not (found := {label for label in known if fnmatchcase(label, word)}):
            raise InputError(unknown("node, pool or role", word, known))
        chosen |= found
    return [name for name, own in labels.items() if own & chosen]

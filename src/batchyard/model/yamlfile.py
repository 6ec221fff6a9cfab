"""Reads YAML so that the schema, not YAML's guesses, decides what `6.30`, `0644` or `no` means."""

from pathlib import Path
from typing import Any

import yaml

from batchyard.model.errors import InputError
from batchyard.model.schema import MIB, KeyPath, Source, shown_path

MOST_BYTES = 4 * MIB
MOST_VALUES = 200_000
MOST_DEPTH = 32


def read_yaml(file: Path) -> tuple[Any, Source]:
    """The file's data, with every scalar as text or None, and the line of every key."""
    name = shown_path(file)
    if file.stat().st_size > MOST_BYTES:
        raise InputError(f"{name}: larger than the limit of {MOST_BYTES // MIB} MiB")
    lines: dict[KeyPath, int] = {}
    try:
        tree = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        row = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; put a value that has [ or * in quotes" * any(word in str(error) for word in ("got '['", "an alias"))
        raise InputError(f"{name}:{row}: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{name}: not UTF-8 text ({error.reason} at position {error.position})") from None
    except RecursionError:
        raise InputError(f"{name}: nested deeper than {MOST_DEPTH} levels") from None

    values = 0

    def fault(node: yaml.Node, text: str) -> InputError:
        return InputError(f"{name}:{node.start_mark.line + 1}: {text}")

    def convert(node: yaml.Node, path: KeyPath, depth: int) -> Any:
        nonlocal values
        values += 1
        if depth > MOST_DEPTH or values > MOST_VALUES:
            raise fault(node, f"more than {MOST_DEPTH} levels or {MOST_VALUES} values")
        lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return mapping(node, path, depth + 1)
        return None if node.tag.endswith(":null") else node.value

    def mapping(node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise fault(key, "a key must be a plain word")
            if key.tag.endswith(":merge"):
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(parent, yaml.MappingNode):
                        raise fault(key, '"<<" takes a mapping')
                    inherited = convert(parent, path, depth) | inherited
                continue
            if key.value in own:
                raise fault(key, f'the key "{key.value}" stands twice')
            lines[*path, key.value] = key.start_mark.line + 1
            own[key.value] = convert(value, (*path, key.value), depth)
        return inherited | own

    return (convert(tree, (), 0) if tree else None), Source(file, lines=lines)

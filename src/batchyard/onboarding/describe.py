"""Writes a new site's file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any

import yaml

from batchyard.model.errors import InputError, unknown
from batchyard.model.schema import shown_path
from batchyard.model.site import BUILT_IN_SITES
from batchyard.model.sites import schema_of
from batchyard.project.files import Project
from batchyard.providers.choose import driver_of
from batchyard.providers.protocol import Entry

_LISTS = ("hypervisors", "ssh_from", "flavours")


def _given(provider: str, pairs: Sequence[str]) -> dict[str, Any]:
    schema = schema_of(provider)
    given: dict[str, Any] = {}
    for pair in pairs:
        key, is_pair, value = ("hypervisors", "=", pair) if re.match(r"[\w+]+://", pair) else pair.partition("=")
        key = "hypervisors" if key == "uri" and "hypervisors" in schema.model_fields else key
        if not (is_pair and value):
            raise InputError(f'"{pair}" is not KEY=VALUE')
        if key not in schema.model_fields and not (schema.borrows and re.fullmatch(r".+-\d+", key)):
            raise InputError(unknown("key", key, schema.model_fields.keys() - {"provider"}))
        if key in _LISTS and provider != "lab":
            given.setdefault(key, []).extend(value.split(","))
        elif given.setdefault(key, value) != value:
            raise InputError(f'the key "{key}" stands twice')
    return given


def _rows(entry: Entry) -> Iterator[str]:
    yield from (f"# {row}" for row in wrap(" ".join(entry.comment.split()), 110, break_on_hyphens=False))
    value = entry.example if entry.value is None else entry.value
    value = int(value) if isinstance(value, str) and re.fullmatch(r"[1-9]\d*|0", value) else value
    for row in yaml.safe_dump({entry.key: value}, sort_keys=False, allow_unicode=True, width=1000).splitlines():
        yield f"# {row}" if entry.value is None else row


def init_site(project: Project, provider: str, name: str, pairs: Sequence[str]) -> tuple[Path, str]:
    """The new file, and what is still wrong with it."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,29}", name) or name in BUILT_IN_SITES:
        raise InputError(
            f'"{name}" cannot name a site: use up to 30 lower-case letters, digits and hyphens, and no built-in name'
        )
    if (file := project.site_file(name)).exists():
        raise InputError(f"{shown_path(file)} exists already, and was left untouched")
    given, schema = _given(provider, pairs), schema_of(provider)
    entries = {entry.key: entry for entry in driver_of(schema).discover(given)}
    for key in [key for key in given if key in schema.model_fields]:
        entries[key] = Entry(key, given[key], entries[key].comment if key in entries else "")
    rows = [row for entry in (Entry("provider", provider), *entries.values()) for row in _rows(entry)]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join([*rows, ""]), encoding="utf-8")
    try:
        Project(project.folder / "inventories" / "any.py").site(name)
    except InputError as error:
        return file, str(error)
    return file, ""

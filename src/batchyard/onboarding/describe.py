"""Writes a new site's file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any

import yaml
from pydantic import ValidationError

from batchyard.model.errors import InputError, unknown
from batchyard.model.schema import refusal, shown_path
from batchyard.model.site import BUILT_IN_SITES, Site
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
            raise InputError(f'"{pair}" is neither KEY=VALUE nor a URI such as qemu+ssh://admin@host/system')
        if key not in schema.model_fields and not (schema.borrows and re.fullmatch(r".+-\d+", key)):
            raise InputError(unknown("key", key, schema.model_fields.keys() - {"provider"}))
        if key in _LISTS and provider != "lab":
            given.setdefault(key, []).extend(value.split(","))
        elif given.setdefault(key, value) != value:
            raise InputError(f'the key "{key}" stands twice')
    return given


def _refuse_wrong_values(schema: type[Site], keys: Mapping[str, Any]) -> None:
    """Not those that are missing, which the site may supply."""
    try:
        schema.model_validate(keys)
    except ValidationError as error:
        if wrong := [fault for fault in error.errors() if keys.keys() & fault["loc"][:1]]:
            raise refusal(wrong[0], lambda *_: "no file was written") from None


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
    keys = {"provider": provider} | {key: value for key, value in given.items() if key in schema.model_fields}
    _refuse_wrong_values(schema, keys)
    entries = {entry.key: entry for entry in (Entry("provider", None), *driver_of(schema).discover(given))}
    for key, value in keys.items():
        entries[key] = Entry(key, value, entries[key].comment if key in entries else "")
    rows = [row for entry in entries.values() for row in _rows(entry)]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join([*rows, ""]), encoding="utf-8")
    try:
        site = Project(project.folder / "inventories" / "any.py").site(name)
        site.image_named(site.image, site.source.at("image"))
    except InputError as error:
        return file, str(error)
    return file, ""

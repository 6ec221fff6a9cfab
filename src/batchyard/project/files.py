"""Finds a project's roles, recipes, sites and keys. The project's own win over the shipped ones."""

import ast
import runpy
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from pydantic import BaseModel

import batchyard.recipes
from batchyard.model.cluster import Cluster
from batchyard.model.errors import InputError, listed, unknown
from batchyard.model.keys import public_key
from batchyard.model.recipe import Attributes, Recipe
from batchyard.model.role import Found, Role
from batchyard.model.schema import MIB, Source, first_bytes, not_utf8, shown_path, validated
from batchyard.model.site import BUILT_IN_SITES, Site
from batchyard.model.sites import schema_of
from batchyard.model.yamlfile import read_yaml

_MOST_KEY_BYTES = 4 * MIB


def shipped(folder: str) -> Path:
    """The `roles`, `templates` or `probes` folder that comes with batchyard."""
    return Path(next(iter(import_module(f"batchyard.{folder}").__path__)))


@contextmanager
def users_code(file: Path, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Report whatever a user's Python raises by its file and line."""
    try:
        yield
    except passing:
        raise
    except SyntaxError as error:
        raise InputError(f"{Source(Path(error.filename or file), error.lineno or 1).at()}: {error.msg}") from None
    except Exception as error:
        if isinstance(error, InputError) and str(error).startswith(shown_path(file)):
            raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file]
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{shown_path(file)}{f':{lines[-1]}' if lines else ''}: {kind}{error}") from None


def check_python(file: Path) -> None:
    """Refuse a key that stands twice in a dict, as Python keeps the last without a word."""
    _check_source(file, file.read_bytes())


@lru_cache
def _check_source(file: Path, raw: bytes) -> None:
    try:
        tree = ast.parse(raw, file)
    except (SyntaxError, ValueError):
        try:
            raw.decode()
        except UnicodeDecodeError as error:
            raise not_utf8(file, raw[: error.start]) from None
        raise
    for mapping in (part for part in ast.walk(tree) if isinstance(part, ast.Dict)):
        seen: set[object] = set()
        for key in (key for key in mapping.keys if isinstance(key, ast.Constant)):
            if key.value in seen:
                raise InputError(f'{Source(file, key.lineno).at()}: the key "{key.value!s}" stands twice')
            seen.add(key.value)


def run_python(file: Path) -> dict[str, Any]:
    with users_code(file):
        check_python(file)
        return runpy.run_path(str(file))


def read_inventory(path: Path | str) -> Cluster:
    if not (file := Path(path)).is_file():
        raise InputError(f"there is no inventory {file}")
    found = {id(value): value for value in run_python(file.absolute()).values() if isinstance(value, Cluster)}
    if len(found) != 1:
        raise InputError(f"{file}: an inventory declares one cluster, as `cluster = Cluster(...)`, not {len(found)}")
    return found.popitem()[1]


def _files(folder: Path, *endings: str) -> Iterator[Path]:
    for file in sorted(folder.glob("[!.]*")):
        if file.suffix.lower() == ".txt" and file.stem.lower().endswith(endings):  # as Notepad names it
            raise InputError(f"{shown_path(file)} would not be read; name it {file.stem}")
        if file.suffix.lower() in endings:
            yield file


def _refuse_namesakes(files: Mapping[str, Path], what: str, name: str) -> None:
    for other, file in files.items():
        if other != name and other.lower() == name:
            raise InputError(f'{shown_path(file)} would not replace the shipped {what} "{name}"; name it {name}.yaml')


def _yaml_files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in _files(folder, ".yaml", ".yml"):
        if files.setdefault(file.stem, file) != file:
            raise InputError(f"both {shown_path(files[file.stem])} and {shown_path(file)} exist; keep one")
    return files


class Project:
    def __init__(self, inventory: Path) -> None:
        self._inventories = inventory.parent
        self.folder = inventory.parent.parent if inventory.parent.name == "inventories" else inventory.parent
        theirs, own = _yaml_files(shipped("roles")), _yaml_files(self.folder / "roles")
        self._role_files, self._shipped_roles = theirs | own, theirs.keys() - own.keys()
        self._roles: dict[str, Found] = {}

    def role(self, name: str, where: str) -> Found:
        if name not in self._role_files:
            raise InputError(f"{where}: {unknown('role', name, self._role_files)}")
        if name not in self._roles:
            if name in self._shipped_roles:
                _refuse_namesakes(self._role_files, "role", name)
            data, source = read_yaml(self._role_files[name])
            self._roles[name] = validated(Role, data, source.at), source
        return self._roles[name]

    def site_file(self, name: str) -> Path:
        """Where that site's file is, or would go."""
        return self._site_files.get(name, self.folder / "inventories" / "sites" / f"{name}.yaml")

    @cached_property
    def _site_files(self) -> dict[str, Path]:
        return _yaml_files(self.folder / "inventories" / "sites") | _yaml_files(self._inventories / "sites")

    def site(self, name: str, declared: Source | None = None) -> Site:
        if name in self._site_files:
            data, source = read_yaml(self._site_files[name])
        elif name in BUILT_IN_SITES:
            _refuse_namesakes(self._site_files, "site", name)
            data, source = {"provider": name}, declared or Source(self.site_file(name))
        else:
            where = f"{declared.at()}: " if declared else ""
            raise InputError(where + unknown("site", name, [*self._site_files, *BUILT_IN_SITES]))
        if not isinstance(data, dict) or not isinstance(provider := data.get("provider"), str):
            raise InputError(f'{source.at()}: the key "provider" is missing')
        try:
            schema = schema_of(provider)
        except InputError as error:
            raise InputError(f"{source.at('provider')}: {error}") from None
        return validated(schema, data, source.at).declared_as(name, source)

    @cached_property
    def recipes(self) -> dict[str, Recipe]:
        own = {file.stem: file for file in sorted(self.folder.glob("recipes/[!._]*.py"))}
        modules = [
            vars(import_module(f"batchyard.recipes.{module.name}"))
            for module in iter_modules(batchyard.recipes.__path__)
        ]
        modules += [run_python(file) for file in own.values()]
        return {value.name: value for names in modules for value in names.values() if isinstance(value, Recipe)}

    @cached_property
    def schemas(self) -> dict[str, type[BaseModel]]:
        """The schema of each section of the attributes."""
        schemas: dict[str, type[BaseModel]] = {}
        for recipe in self.recipes.values():
            if schemas.setdefault(recipe.section, recipe.schema) is Attributes:
                schemas[recipe.section] = recipe.schema
            elif recipe.schema not in (schemas[recipe.section], Attributes):
                names = listed(name for name, other in self.recipes.items() if other.section == recipe.section)
                raise InputError(
                    f'the recipes {names} share the attributes "{recipe.section}", so they need one schema'
                )
        return schemas

    def admin_keys(self) -> tuple[str, ...]:
        keys = []
        for file in _files(self.folder / "keys", ".pub"):
            if len(raw := first_bytes(file, _MOST_KEY_BYTES + 1)) > _MOST_KEY_BYTES:
                raise InputError(f"{shown_path(file)}: larger than the limit of {_MOST_KEY_BYTES // MIB} MiB")
            if b"\0" in raw:
                raise not_utf8(file, raw.partition(b"\0")[0])
            for number, line in enumerate(raw.decode("utf-8-sig", errors="replace").splitlines(), 1):
                try:
                    if line.strip() and not line.lstrip().startswith("#"):
                        keys.append(public_key(line))
                except ValueError as error:
                    raise InputError(f"{Source(file, number).at()}: {error}") from None
        return tuple(dict.fromkeys(keys))

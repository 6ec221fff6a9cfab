"""Runs recipes and templates, and merges what they yield into one `Wanted` per node."""

import shlex
import traceback
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

import jinja2

from batchyard.model.checks import Check, Listening, Port, PortRule
from batchyard.model.errors import InputError, unknown
from batchyard.model.recipe import Recipe
from batchyard.model.resources import (
    BAKED,
    Build,
    Command,
    Entry,
    File,
    Package,
    PerSystem,
    Resource,
    Service,
    Template,
)
from batchyard.model.schema import Source, not_utf8
from batchyard.model.system import System
from batchyard.model.view import Node, NodeView, Topology
from batchyard.model.wanted import Need, Wanted
from batchyard.project.files import shipped, users_code
from batchyard.project.supplies import Supplies


@dataclass(frozen=True)
class _Output:
    resources: list[Resource]
    watches: dict[str, tuple[str, ...]]
    checks: list[Check]
    needs: set[Need]

    @cached_property
    def ports(self) -> list[PortRule]:
        listening = [Port(check.port) for check in self.checks if isinstance(check, Listening) and not check.local]
        return [*listening, *(check for check in self.checks if isinstance(check, PortRule))]


class _Loader(jinja2.FileSystemLoader):
    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, Callable[[], bool]]:
        try:
            return super().get_source(environment, template)
        except UnicodeDecodeError as error:
            raise not_utf8(Path(self.searchpath[0], template), error.object[: error.start]) from None


class Renderer:
    def __init__(self, folder: Path, topology: Topology, supplies: Supplies) -> None:
        self._topology = topology
        self._own = folder / "templates"
        self._per_pool: dict[Hashable, _Output] = {}
        self._supplies = supplies
        self._templates = jinja2.Environment(
            loader=_Loader([self._own, shipped("templates")], encoding="utf-8-sig"),
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.filters["quote"] = lambda value: shlex.quote(str(value))

    def wanted(self, node: Node) -> Wanted:
        resources: dict[str, Resource] = {}
        recipe_of: dict[str, str] = {}
        holders: dict[str, Resource] = {}  # a file, a link and a directory compete for one path
        watches: dict[str, tuple[str, ...]] = {}
        checks: list[tuple[str, Check]] = []
        needs: dict[str, frozenset[Need]] = {}
        recipes = node.profile.recipes
        outputs = {name: self._output(recipe, node) for name, recipe in recipes.items() if not recipe.gathers}
        ports = tuple(dict.fromkeys(port for output in outputs.values() for port in output.ports))
        for name, recipe in recipes.items():
            output = outputs.get(name) or self._output(recipe, node, ports)
            for resource in output.resources:
                first = holders.setdefault(resource.name if isinstance(resource, Entry) else resource.key, resource)
                if first.fingerprint != resource.fingerprint:
                    raise InputError(
                        f"{node.name}: the recipes {recipe_of[first.key]} and {name} disagree about {resource.key}"
                    )
                resources.setdefault(resource.key, resource)
                recipe_of.setdefault(resource.key, name)
            for key, watched in output.watches.items():
                watches[key] = watches.get(key, ()) + watched
            checks += [(name, check) for check in output.checks]
            needs[name] = frozenset(need for need in output.needs if need.node != node.name)
        for key, watched in watches.items():
            for other in watched:
                if other not in resources:
                    raise InputError(f"recipe {recipe_of[key]}: {key} depends on {other}, which no recipe yields")
                if resources[other].kind in ("service", "command"):
                    raise InputError(f"recipe {recipe_of[key]}: {key} cannot depend on {other}; name a file instead")
                if resources[key].phase in BAKED and (resources[other].phase not in BAKED or other.startswith("build")):
                    raise InputError(f"recipe {recipe_of[key]}: {key} is in the install phase, but {other} comes later")
        untested = frozenset(name for name, recipe in recipes.items() if not recipe.is_shipped)
        return Wanted(node.profile.system, resources, recipe_of, watches, tuple(checks), needs, untested=untested)

    def misspelt_overrides(self) -> list[str]:
        """The project's templates that nothing has used, and whose names are nearly those of shipped ones."""
        used = {name for _, name in self._templates.cache.keys()} if self._templates.cache else set()  # noqa: SIM118
        unused = set(jinja2.FileSystemLoader(self._own).list_templates()) - used
        ours = jinja2.FileSystemLoader(shipped("templates")).list_templates() if unused else []
        return [
            f'templates/{name} is not used (did you mean "{near[0]}"?)'
            for name in sorted(unused.difference(ours))
            if (near := get_close_matches(name, ours, n=1, cutoff=0.85))
        ]

    def _output(self, recipe: Recipe, node: Node, ports: tuple[PortRule, ...] = ()) -> _Output:
        if known := self._per_pool.get(key := (node.profile, node.cpus, node.memory, node.gpus, recipe.name, ports)):
            return known
        view = NodeView(node, self._topology)
        view.ports = ports
        output = _Output([], {}, [], view.cluster.needed)
        try:
            if recipe.is_shipped:
                self._collect(recipe, node, view, output)
            else:
                with users_code(Path(recipe.function.__code__.co_filename)):
                    self._collect(recipe, node, view, output)
        except InputError as error:
            raise InputError(f"{node.profile.pool.source.at()}: {node.name}, recipe {recipe.name}: {error}") from None
        if not view.personal:
            self._per_pool[key] = output
        return output

    def _collect(self, recipe: Recipe, node: Node, view: NodeView, output: _Output) -> None:
        if not isinstance(items := recipe.function(view, node.settings[recipe.section]), Iterable):
            raise InputError("gives no resources; write `yield` before each")
        for item in items:
            if isinstance(item, Resource):
                output.resources.append(self._resolved(view.os, item))
            elif isinstance(item, Check):
                output.checks.append(item)
            else:
                raise InputError(f"yields {item!r:.60}, which is neither a resource nor a check")
        packages = [resource for resource in output.resources if isinstance(resource, Package)]
        builds = [resource for resource in output.resources if isinstance(resource, Build)]
        for resource in output.resources:
            if isinstance(resource, Service):
                # A daemon whose package had to be installed again runs from deleted files.
                watched = [*resource.restart_on, *builds, *([] if resource.disruptive else packages)]
            else:
                watched = list(resource.on_change) if isinstance(resource, Command) else []
            if watched:
                output.watches[resource.key] = tuple(_named_for(view.os, other).key for other in watched)

    def _resolved(self, system: System, resource: Resource) -> Resource:
        match resource:
            case Template():
                return self._supplies.filled(File(resource.name, self._render(resource), **resource.options))
            case File():
                return self._supplies.filled(resource)
            case Build():
                using = [self._resolved(system, tool) for tool in resource.using]
                baked = tuple(tool if tool.phase in BAKED else replace(tool, phase="install") for tool in using)
                return replace(resource, using=baked, system=system.name)
        return _named_for(system, resource)

    def _render(self, template: Template) -> str:
        try:
            return self._templates.get_template(template.source).render(template.values)
        except jinja2.TemplateNotFound as error:
            raise InputError(unknown("template", str(error.name), self._templates.list_templates())) from None
        except InputError:
            raise
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/templates/" in frame.filename]
            where = Source(Path(frames[-1].filename), frames[-1].lineno or 1).at() if frames else template.source
            given = f" (it is given: {', '.join(template.values)})" if isinstance(error, jinja2.UndefinedError) else ""
            raise InputError(f"{where}: {error}{given}") from None


def _named_for(system: System, resource: Resource) -> Resource:
    if not isinstance(resource, PerSystem):
        return resource
    names = {family: name for family in ("debian", "el") if (name := getattr(resource, family) or resource.name)}
    name = system.pick(**names)
    return replace(
        resource, name=name.removesuffix(".service") if isinstance(resource, Service) else name, debian="", el=""
    )

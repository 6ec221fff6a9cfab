"""A cluster's sites, as one provider. The head's site has the record and the lock; any other keeps its own part."""

import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from batchyard.model.blueprint import Blueprint
from batchyard.model.errors import InputError
from batchyard.model.site import Site
from batchyard.progress import Progress
from batchyard.project.files import Project
from batchyard.providers.choose import provider_for
from batchyard.providers.lab.client import Lab
from batchyard.providers.protocol import Machine, Means, Observation, Provider, Shape, SiteUnreachableError
from batchyard.providers.stored import Record
from batchyard.ssh.keys import Login
from batchyard.tasks import each


def login_at(site: Site, lab: Lab, admin_keys: tuple[str, ...]) -> Login:
    return Login(lab.folder / "key") if site.embedded else Login(site.key_file, admin_keys)


class Sites:
    def __init__(self, blueprint: Blueprint, lab: Lab, progress: Progress) -> None:
        self._blueprint, self._lab, self._progress = blueprint, lab, progress
        self._providers: dict[str, Provider[Any]] = {}
        self._places: dict[str, str] = {}
        self.seen: dict[str, Observation] = {}  # of each site that answers
        self.silent: dict[str, str] = {}  # and why
        self.home_name = blueprint.cluster.site
        self.home = self.at(self.home_name)
        for name in blueprint.sites:
            self.at(name)

    def at(self, name: str) -> Provider[Any]:
        """Also for a site that only the record still names."""
        if name not in self._providers:
            blueprint, is_home = self._blueprint, name == self.home_name
            cluster = blueprint.cluster
            site = blueprint.sites.get(name) or self._former(name)
            groups = {pool.name: pool.group for pool in cluster.pools if pool.group}
            login = login_at(site, self._lab, blueprint.admin_keys)
            means = Means(self._lab, login, self._progress, groups, blueprint.head if is_home else "")
            self._providers[name] = provider_for(site, cluster.name if is_home else f"{cluster.name}-at-{name}", means)
        return self._providers[name]

    def _former(self, name: str) -> Site:
        try:
            return Project(self._blueprint.cluster.source.file).site(name)
        except InputError as error:
            raise InputError(
                f'{error}\n{self._blueprint.cluster.name} still has a part at "{name}", so it needs that file.'
            ) from None

    def site_of(self, node: str) -> str:
        """Where its machine is, or else would be made."""
        profile = self._blueprint.slots.get(node)
        return self._places.get(node) or (profile.site.name if profile else self.home_name)

    def of(self, node: str) -> Provider[Any]:
        return self.at(self.site_of(node))

    def by_site(self, nodes: Iterable[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for node in nodes:
            groups.setdefault(self.site_of(node), []).append(node)
        return groups

    @property
    def answering(self) -> list[Provider[Any]]:
        """The head's last."""
        return [provider for name, provider in reversed(self._providers.items()) if name not in self.silent]

    def id_at(self, record: Record, site: str) -> str:
        """That the cluster's machines carry there."""
        return record.cluster_id if site == self.home_name else str(uuid.uuid5(uuid.UUID(record.cluster_id), site))

    def _observe_other(self, name: str, record: Record | None) -> None:
        try:
            seen = self.at(name).observe()
        except SiteUnreachableError as error:
            self.silent[name] = str(error)
            return
        if seen.record and not (record and seen.record.cluster_id == self.id_at(record, name)):
            raise InputError(
                f'"{name}" has a part of another cluster named {self._blueprint.cluster.name}, which was left untouched'
            )
        self.seen[name] = seen

    def observe(self) -> Observation:
        home = self.home.observe()
        self.seen, self.silent, record = {self.home_name: home}, {}, home.record
        others = dict.fromkeys([*self._blueprint.sites, *(record.subnets if record else ())])
        each([name for name in others if name != self.home_name], lambda name: self._observe_other(name, record))
        away = record.away if record else {}
        self._places = {node: name for node, name in away.items() if name in self.silent}
        machines: dict[str, Machine] = {}
        unknown = {node: f'its site "{name}" does not answer' for node, name in self._places.items()}
        for name, seen in self.seen.items():
            machines |= seen.machines
            unknown |= seen.unknown
            self._places |= dict.fromkeys((*seen.machines, *seen.unknown), name)
        problems = (*(problem for seen in self.seen.values() for problem in seen.problems), *self.silent.values())
        untidy = any(seen.untidy for seen in self.seen.values())
        return replace(home, machines=machines, unknown=unknown, problems=problems, untidy=untidy)

    def _reachable(self, name: str) -> Provider[Any]:
        if name in self.silent:
            raise SiteUnreachableError(self.silent[name])
        return self.at(name)

    def check(self, create: Sequence[Shape], start: Collection[str]) -> None:
        for name, nodes in self.by_site([*(shape.node for shape in create), *start]).items():
            here, provider = set(nodes), self._reachable(name)
            provider.check([shape for shape in create if shape.node in here], list(here.intersection(start)))
            if not provider.site.embedded:
                provider.means.login.signer()

    def open(self) -> None:
        for provider in self.answering:
            provider.open(self._progress)

    def tidy(self) -> None:
        for name, seen in self.seen.items():
            if seen.untidy:
                self.at(name).tidy()

    def _part(self, record: Record, name: str) -> Record:
        subnet, nodes = record.subnets[name], {node for node, site in record.away.items() if site == name}
        own = self.seen[name].record or Record(
            cluster=self.at(name).cluster, cluster_id=self.id_at(record, name), head="", subnet=subnet
        )
        others = [net for site, net in record.subnets.items() if site != name and net in record.neighbours]
        fields = {
            "subnet": subnet,
            "addresses": {node: address for node, address in record.addresses.items() if node in nodes},
            "sizes": own.sizes | {key: size for key, size in record.sizes.items() if key.partition(".")[0] in nodes},
            "images": record.images,
            "revision": record.revision,  # so that a changed site file is applied there
            "neighbours": (record.subnet, *others) if subnet in record.neighbours else (),
        }
        return own.model_copy(update=fields)

    def claim(self, record: Record, create: Sequence[Shape]) -> Record:
        """The head's site first, so that its record names every site at which something may be."""
        shapes = {name: [s for s in create if self.site_of(s.node) == name] for name in self.seen}
        record = self.home.claim(record, shapes.pop(self.home_name))
        addresses = dict(record.addresses)
        for name in shapes.keys() & record.subnets.keys():
            part = self._part(record, name)
            if shapes[name] or part != (self.seen[name].record or part) or self._has_stopped(name):
                claimed = self.at(name).claim(part, shapes[name])
                self.seen[name] = replace(self.seen[name], record=claimed)
                addresses = {
                    node: at for node, at in addresses.items() if node not in part.addresses
                } | claimed.addresses
        if addresses != record.addresses:
            record = self.home.claim(record.model_copy(update={"addresses": addresses}), [])
        return record

    def _has_stopped(self, name: str) -> bool:
        return any(machine.state == "stopped" for machine in self.seen[name].machines.values())

    def destroy(self, nodes: Collection[str]) -> None:
        each(self.by_site(nodes).items(), lambda group: self._reachable(group[0]).destroy(group[1]))

    def release(self, *, delete_data: bool) -> None:
        for name in self.silent:
            self._reachable(name)
        self.each(lambda provider: provider.release(delete_data=delete_data))

    def each(self, work: Callable[[Provider[Any]], None]) -> None:
        for provider in self.answering:
            work(provider)

    def close(self) -> None:
        for provider in self._providers.values():
            provider.close()

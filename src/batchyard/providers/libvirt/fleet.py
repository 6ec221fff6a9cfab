"""Moves machines between hypervisors, fences a host, and clears up after both."""

from collections.abc import Collection
from dataclasses import replace

from batchyard.model.errors import BatchyardError, InputError, unknown
from batchyard.model.layout import pool_of
from batchyard.providers.libvirt.census import Census
from batchyard.providers.libvirt.hypervisor import Capacity
from batchyard.providers.libvirt.load import LoadReader, ShellReader
from batchyard.providers.libvirt.migration import Migration
from batchyard.providers.libvirt.provider import H, Hypervisors
from batchyard.providers.libvirt.room import rooms
from batchyard.providers.placement import Room, place
from batchyard.providers.protocol import Migrating, Shape, foreign
from batchyard.providers.stored import Tags


class Fleet(Hypervisors[H], Migrating[H]):
    _tls = True

    def tidy(self) -> None:
        found = self._take_census()
        if not found.record:
            return
        placement = found.placement
        for copy in found.strays:
            self.hosts[copy.host].undefine(copy.tags.node)
        for node in found.stalled:
            self._host_of(node).resume(node)
        back = [host for host in placement.fenced if host in found.domains]
        for host in back:
            current = {name for node, at in placement.hosts.items() if at == host for name in self._disks(node)}
            if not self.site.shared_storage:
                self._records.delete({host: set(self._records.disks(host)) - current})
        for node in () if self.site.shared_storage else found.settled:
            other = placement.moving[node]
            files = [*self._records.disks(other), *self._records.volumes(other)]
            self._records.delete({other: [n for n in files if self._names.node_of(n) == node and ".kept-" not in n]})
        moving = {node: host for node, host in placement.moving.items() if node not in found.settled}
        self._store(moving=moving, fenced=tuple(host for host in placement.fenced if host not in back))

    def shape(self, tags: Tags) -> Shape:
        """As far as a move takes room."""
        volumes = {name: self._record.sizes.get(f"{tags.node}.{name}", 0) for name in tags.volumes}
        shape = Shape(tags.node, tags.address, tags.cpus, tags.memory, tags.disk, volumes)
        shape = replace(shape, group=self.means.groups.get(pool_of(tags.node), ""))
        return replace(shape, disk=0, volumes={}) if self.site.shared_storage else shape

    def nodes_on(self, host: str) -> list[str]:
        name = self.hosts[host].name
        return [node for node, machine in self._found.machines.items() if machine.host == name]

    def has_host(self, host: str) -> bool:
        return host in {*self.hosts.all, *self._found.placement.hosts.values()}

    def set_closed(self, host: str, *, closed: bool) -> None:
        if host not in self.hosts.all:
            raise InputError(unknown("hypervisor", host, self.hosts.all))
        self._store(closed=(*(other for other in self._found.placement.closed if other != host), *[host] * closed))

    def plan_moves(self, nodes: Collection[str], goal: str | None, leased: Collection[str] = ()) -> dict[str, str]:
        machines, lent = self._found.machines, self.site.lent
        for node in nodes:
            if machines[node].tags.gpus:
                raise InputError(f"{node} has its host's GPU, so it cannot move while it runs")
            if goal and self.hosts[goal] and (goal in lent) != (node in leased):
                raise InputError(
                    f'hosts with "policies" take the leased nodes, and no others: {node} cannot go to {goal}'
                )
        goals = [goal] if goal else set(self.hosts.answering).difference(self._found.placement.closed)
        allowed = {
            node: [host for host in goals if host != machines[node].host and (host in lent) == (node in leased)]
            for node in nodes
        }
        return place([self.shape(machines[node].tags) for node in nodes], self.rooms(), self.site.placement, allowed)

    def migrate(self, node: str, goal: str) -> None:
        self._take_census()
        migration = self.begin_move(node, goal)
        try:
            migration.run()
        finally:
            self.tidy()

    def begin_move(self, node: str, goal: str) -> Migration:
        """Record it, by what was last observed. Several may then run at once; `tidy` comes after the last."""
        found, shared = self._found, self.site.shared_storage
        tags, source, host = found.machines[node].tags, self._host_of(node), self.hosts[goal]
        if node in found.placement.moving:
            raise BatchyardError(f"the last move of {node} ends only when {found.placement.moving[node]} answers")
        if any(domain.definition.name == self._names.domain(node) for domain in found.domains.get(goal, ())):
            raise foreign("domain", self._names.domain(node), f"on {goal}")
        disks, volumes, present = self._disks(node), self._volumes(node, tags.volumes), host.files()
        if shared:
            self._refuse_unshared({source.name: source.files(), goal: present})
        elif names := sorted(present.intersection([*disks, *volumes])):
            raise InputError(
                f"{goal} has a file {names[0]} already, which was left untouched.\n"
                'If the hypervisors share their pool, set "shared_storage: true".'
            )
        self._records.own(goal, self._record, disks, volumes)
        self._store(moving=found.placement.moving | {node: goal})
        return Migration(tags, source, host, self._carrier, shared=shared, tls=self._tls)

    def images_to_copy(self, tags: Collection[Tags]) -> dict[str, dict[str, int]]:
        """For each lent host, the bytes of those of these machines' images that it lacks."""
        if self.site.shared_storage or not tags:
            return {}
        held = self.hosts.ask(lambda host: host.image_sizes({each.image for each in tags}), self.site.lent)
        sizes = {key: size for own in held.values() for key, size in own.items()}
        return {host: {key: size for key, size in sizes.items() if key not in own} for host, own in held.items()}

    def bare_rooms(self, hosts: Collection[str]) -> list[tuple[Room, Capacity]]:
        """As these hosts would be with no domain, and with disks enough."""
        capacities = self.hosts.ask(lambda host: replace(host.capacity(), free_disk=None), hosts)
        empty = Census(dict.fromkeys(capacities, ()))
        return [(room, capacities[room.host]) for room in rooms(self.site, empty, capacities, self._names, {})]

    def is_saved(self, node: str) -> bool:
        return self._host_of(node).is_saved(node)

    def load_reader(self, host: str) -> LoadReader:
        return ShellReader(host, self.shell_on(host))

    def plan_fencing(self, hosts: Collection[str]) -> dict[str, bool]:
        found = self._found
        known = {*self.hosts.all, *found.placement.hosts.values(), *found.placement.fenced}
        for host in hosts:
            if host not in known:
                raise InputError(unknown("hypervisor", host, known))
            if host in found.domains:
                raise InputError(f"{host} answers, so it is not off. To empty it: batchyard evacuate {host}")
        precious = set() if self.site.shared_storage else {name.partition(".")[0] for name in self._record.sizes}
        places = {node: {found.placement.hosts[node], found.placement.moving.get(node)} for node in found.unknown}
        lost = [node for node, ends in places.items() if ends - {None, *found.domains} <= set(hosts)]
        listed_still = {node for node in lost if places[node] & self.hosts.silent.keys()}
        return {node: node in precious for node in sorted(lost) if node not in precious & listed_still}

    def fence(self, hosts: Collection[str]) -> None:
        nodes, placement = self.plan_fencing(hosts), self._found.placement
        old_disks = [name for node in nodes for name in self._disks(node)]
        self._store(
            fenced=tuple(dict.fromkeys((*placement.fenced, *hosts))),
            lives=placement.lives | {node: placement.lives.get(node, 0) + 1 for node in nodes},
            hosts={node: host for node, host in placement.hosts.items() if node not in nodes},
            moving={node: host for node, host in placement.moving.items() if node not in nodes and host not in hosts},
        )
        if self.site.shared_storage:  # without them, the old domains cannot start
            self._records.delete({self.hosts.answering[0]: old_disks})
            self._store()

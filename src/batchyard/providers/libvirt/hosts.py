"""A site's hypervisors, asked side by side. One that gives no answer is not asked again."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from batchyard.model.errors import InputError, unknown
from batchyard.providers.libvirt.hypervisor import Hypervisor
from batchyard.providers.protocol import SiteUnreachableError
from batchyard.tasks import each

R = TypeVar("R")


class Hosts:
    def __init__(self, hypervisors: Iterable[Hypervisor]) -> None:
        self.all = {host.name: host for host in hypervisors}
        self.silent: dict[str, str] = {}  # and why

    @property
    def answering(self) -> list[str]:
        return [name for name in self.all if name not in self.silent]

    def __getitem__(self, name: str) -> Hypervisor:
        if name not in self.all:
            raise InputError(unknown("hypervisor", name, self.all))
        if name in self.silent:
            raise SiteUnreachableError(self.silent[name])
        return self.all[name]

    def ask(self, work: Callable[[Hypervisor], R], names: Collection[str] | None = None) -> dict[str, R]:
        """The answers, in the site file's order. It is an error only if no host is left; then all are tried anew."""
        answers: dict[str, R] = {}

        def one(name: str) -> None:
            try:
                answers[name] = work(self.all[name])
            except SiteUnreachableError as error:
                self.silent[name] = str(error)

        each([name for name in self.answering if names is None or name in names], one)
        if not self.answering:
            causes, self.silent = list(self.silent.values()), {}
            self.close()
            raise SiteUnreachableError(causes[0] + (", and no other hypervisor answers either" if causes[1:] else ""))
        return {name: answers[name] for name in self.all if name in answers}

    def try_again(self, name: str) -> None:
        """For a caller that stays for long."""
        (connection := self.all[name].connection).close()
        connection()
        self.silent.pop(name, None)

    def close(self) -> None:
        each(self.all.values(), lambda host: host.connection.close())

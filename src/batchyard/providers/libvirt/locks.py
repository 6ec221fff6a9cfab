"""A cluster's lock as a domain that never starts. libvirt refuses a second domain of one name, and that is the lock."""

from typing import TYPE_CHECKING

import libvirt

from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.connection import Connection, remote
from batchyard.providers.libvirt.storage import found, set_note
from batchyard.providers.protocol import foreign
from batchyard.providers.stored import Holder

if TYPE_CHECKING:
    from batchyard.providers.libvirt.hosts import Hosts


class LockDomain:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self._name = name

    @remote
    def holder(self) -> Holder | None:
        if not (text := found(lambda name: self.connection().lookupByName(name).XMLDesc(), self._name)):
            return None
        if not (stored := xml.parse_domain(text).lock):
            raise foreign("domain", self._name, f"on {self.connection.host}")
        return Holder.read(stored, f"the domain {self._name}")

    @remote
    def take(self, holder: Holder) -> bool:
        try:
            self.connection().defineXML(xml.note_domain(self._name, "lock", holder))
        except libvirt.libvirtError as error:
            if error.get_error_code() == libvirt.VIR_ERR_OPERATION_FAILED and "already exists" in str(error):
                return False
            raise
        return True

    @remote
    def renew(self, holder: Holder) -> bool:
        def rewrite(token: str) -> bool:
            set_note(self.connection().lookupByUUIDString(token), "lock", holder)
            return True

        return bool(found(rewrite, holder.cluster_id))

    @remote
    def drop(self, holder: Holder) -> None:
        found(lambda token: self.connection().lookupByUUIDString(token).undefine(), holder.cluster_id)


class EveryHost:
    """The lock on each hypervisor that answers. Changes need most of them, so any two writers meet on one."""

    def __init__(self, hosts: "Hosts") -> None:
        self._hosts = hosts
        self._taken: list[str] = []

    def holder(self) -> Holder | None:
        return next(filter(None, self._hosts.ask(lambda host: host.lock.holder()).values()), None)

    def take(self, holder: Holder) -> bool:
        """In one order, so that of two contenders one gets all."""
        self._taken = []
        for name in sorted(self._hosts.answering):
            if not all(self._hosts.ask(lambda host: host.lock.take(holder), [name]).values()):
                self.drop(holder)
                return False
            self._taken.append(name)
        return True

    def renew(self, holder: Holder) -> bool:
        answers = self._hosts.ask(lambda host: host.lock.renew(holder), self._taken)
        return bool(answers) and all(answers.values())

    def drop(self, holder: Holder) -> None:
        self._hosts.ask(lambda host: host.lock.drop(holder))

"""A cluster's lock as a domain that never starts. libvirt refuses a second domain of one name, and that is the lock."""

import libvirt

from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.connection import Connection, remote
from batchyard.providers.libvirt.storage import found, set_note
from batchyard.providers.protocol import foreign
from batchyard.providers.stored import Holder


class LockDomain:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._name = name

    @remote
    def holder(self) -> Holder | None:
        if not (text := found(lambda name: self._connection().lookupByName(name).XMLDesc(), self._name)):
            return None
        if not (stored := xml.parse_domain(text).lock):
            raise foreign("domain", self._name, f"on {self._connection.host}")
        return Holder.read(stored, f"the domain {self._name}")

    @remote
    def take(self, holder: Holder) -> bool:
        try:
            self._connection().defineXML(xml.note_domain(self._name, "lock", holder))
        except libvirt.libvirtError as error:
            if error.get_error_code() == libvirt.VIR_ERR_OPERATION_FAILED and "already exists" in str(error):
                return False
            raise
        return True

    @remote
    def renew(self, holder: Holder) -> bool:
        def rewrite(token: str) -> bool:
            set_note(self._connection().lookupByUUIDString(token), "lock", holder)
            return True

        return bool(found(rewrite, holder.cluster_id))

    @remote
    def drop(self, holder: Holder) -> None:
        found(lambda token: self._connection().lookupByUUIDString(token).undefine(), holder.cluster_id)

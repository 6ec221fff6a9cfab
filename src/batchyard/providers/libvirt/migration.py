"""Moves one running domain. The record names both hosts meanwhile, so `tidy` can finish after a kill."""

from collections.abc import Callable
from contextlib import closing
from pathlib import PurePosixPath

import libvirt

from batchyard.model.errors import BatchyardError
from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.connection import remote
from batchyard.providers.libvirt.hypervisor import Hypervisor
from batchyard.providers.libvirt.images import Carrier
from batchyard.providers.protocol import Shape
from batchyard.providers.stored import Tags

# With AUTO_CONVERGE, a guest that writes to its memory faster than it is sent is slowed down until it is through.
_ALWAYS = (
    libvirt.VIR_MIGRATE_LIVE
    | libvirt.VIR_MIGRATE_PERSIST_DEST
    | libvirt.VIR_MIGRATE_UNDEFINE_SOURCE
    | libvirt.VIR_MIGRATE_AUTO_CONVERGE
    | libvirt.VIR_MIGRATE_ABORT_ON_ERROR
)


class Migration:
    def __init__(
        self, tags: Tags, source: Hypervisor, goal: Hypervisor, carrier: Carrier, *, shared: bool, tls: bool
    ) -> None:
        self.connection = source.connection.another()
        self._tags, self._source, self._goal, self._carrier = tags, source, goal, carrier
        self._shared, self._tls = shared, tls

    @remote
    def _sizes(self) -> Shape:
        """As the guest sees them: the disks at the goal must be exactly as large."""
        tags, names, domain = self._tags, self._source.names, self._source.domain(self._tags.node)
        paths = {PurePosixPath(path).name: path for path in xml.paths(domain.XMLDesc())}
        volumes = {name: domain.blockInfo(paths[names.volume(tags.node, name)])[0] for name in tags.volumes}
        disk = domain.blockInfo(paths[names.disks(tags.node, tags.life)[0]])[0]
        return Shape(tags.node, tags.address, tags.cpus, tags.memory, disk, volumes)

    @remote
    def _definitions(self) -> tuple[str, str]:
        domain, flags = self._source.domain(self._tags.node), libvirt.VIR_DOMAIN_XML_MIGRATABLE
        return domain.XMLDesc(flags), domain.XMLDesc(flags | libvirt.VIR_DOMAIN_XML_INACTIVE)

    @remote
    def _image(self) -> list[str]:
        return xml.image_files(self._source.domain(self._tags.node).XMLDesc())

    def run(self, rate: float | None = None, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """At no more than `rate` bytes a second. `is_wanted` is asked when all is ready at the goal."""
        with closing(self.connection):
            parameters = self._prepare(rate)
            try:
                if not is_wanted():
                    raise BatchyardError("it was too late")
                self._migrate(parameters)
            except BatchyardError as error:
                raise BatchyardError(
                    f"{self._tags.node} did not move to {self._goal.name}: {error}{self._advice(str(error))}"
                ) from None

    def _prepare(self, rate: float | None) -> dict[str, object]:
        """Make the machine's files at the goal, and give libvirt's parameters."""
        tags, goal, definitions = self._tags, self._goal, self._definitions()
        parameters: dict[str, object] = {libvirt.VIR_MIGRATE_PARAM_URI: f"tcp://{_bracketed(goal.address)}"}
        if not self._shared:
            self._carrier.bring(goal, dict.fromkeys(image := self._image()))
            seed = self._source.read(goal.names.disks(tags.node, tags.life)[1])
            with goal.pool_turn:
                folder = PurePosixPath(goal.make_files(self._sizes(), tags.life, image, seed).root).parent
            keys = (libvirt.VIR_MIGRATE_PARAM_DEST_XML, libvirt.VIR_MIGRATE_PARAM_PERSIST_XML)
            parameters |= {key: xml.moved(text, folder) for key, text in zip(keys, definitions, strict=True)}
        if rate:
            parameters[libvirt.VIR_MIGRATE_PARAM_BANDWIDTH] = max(int(rate) >> 20, 1)
        goal.connection()
        return parameters

    @remote
    def _migrate(self, parameters: dict[str, object]) -> None:
        flags = _ALWAYS | self._source.migration_flags | libvirt.VIR_MIGRATE_TLS * self._tls
        flags |= libvirt.VIR_MIGRATE_NON_SHARED_INC * (not self._shared)
        domain = self.connection().lookupByName(self._source.names.domain(self._tags.node))
        domain.migrate3(self._goal.connection(), parameters, flags)

    def _advice(self, cause: str) -> str:
        if self._tls and any(word in cause.lower() for word in ("tls", "x509", "certificate", ".pem")):
            return (
                "\nGive the hypervisors certificates with: batchyard site prepare SITE\n"
                'Or, where nobody can listen between them, set "migration_tls: false".'
            )
        if any(words in cause.lower() for words in ("connect", "resolve", "no route")):
            return (
                f"\n{self._source.name} must reach TCP ports 49152 to 49215 of {self._goal.address}. "
                'For another address, set that host\'s "migration_address".'
            )
        return ""


def _bracketed(address: str) -> str:
    return f"[{address}]" if ":" in address else address

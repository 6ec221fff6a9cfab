"""What `site check` asks of the site's own servers, from inside a machine: its directory, its NFS, its proxy."""

from collections.abc import Callable
from functools import cached_property, partial

from batchyard.converge import stages
from batchyard.converge.compare import compare
from batchyard.converge.ledger import Ledger
from batchyard.converge.probe import probe
from batchyard.converge.target import Target
from batchyard.images.bakery import Bakery
from batchyard.model.attributes import Layer
from batchyard.model.checks import Succeeds
from batchyard.model.cluster import Cluster
from batchyard.model.errors import BatchyardError
from batchyard.model.site import Site
from batchyard.model.system import SYSTEMS
from batchyard.model.wanted import Wanted
from batchyard.project.files import Project
from batchyard.project.lone import wanted_alone
from batchyard.ssh.link import Link


class Services:
    """Those that the site's attributes name, and those of the cluster if it is to run there."""

    def __init__(self, project: Project, site: Site, cluster: Cluster | None) -> None:
        self._project, self._site = project, site
        self._layers: list[Layer] = [(site.attributes, site.source)]
        self._layers += [(cluster.attributes, cluster.source)] if cluster else []

    @cached_property
    def wanted(self) -> Wanted:
        site = self._site
        origin = site.image_named(site.image, site.source.at("image"))
        system = SYSTEMS[origin.os if origin else site.image]
        return wanted_alone(
            self._project,
            site,
            "site_check",
            "site-check",
            system,
            self._layers,
            own_system=bool(origin),
        )

    @property
    def checks(self) -> list[Succeeds]:
        return list(self.wanted.checks_of(Succeeds))

    def equip(self, link: Link, bakery: Bakery, *, own_system: bool) -> str:
        wanted, ledger = self.wanted, Ledger()
        target = Target(link, wanted.system, own_sources=own_system)
        bakery.install(target, wanted.install_phase(), target)
        seen = probe(link, wanted)
        stages.configure(target, wanted, seen, ledger, compare(wanted, seen, ledger, ["configure"]), ["configure"])
        return "it has the programs to try the site's servers"

    def steps(self, link: Link) -> dict[str, Callable[[], str]]:
        def run(check: Succeeds) -> str:
            if (reply := link.run(check.command, seconds=300)).status:
                raise BatchyardError(reply.complaint(3).strip() or "no answer in time")
            return "from inside the machine"

        return {check.name: partial(run, check) for check in self.checks}

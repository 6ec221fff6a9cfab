"""A site's acceptance test: all that can be asked, and then one machine from its making to its deletion."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from batchyard import folders
from batchyard.images.bakery import Bakery, files_of
from batchyard.images.order import Order
from batchyard.lifecycle import images
from batchyard.lifecycle.live import LiveCluster
from batchyard.lifecycle.outcome import Verdict
from batchyard.lifecycle.scratch import log_in, placed, scratch_cluster, scratch_machine
from batchyard.lifecycle.sites import login_at
from batchyard.model.checks import Reaches
from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.model.layout import pool_of
from batchyard.model.schema import GIB
from batchyard.model.site import Site
from batchyard.model.sites.cloud import CloudImage, CloudSite
from batchyard.onboarding.flows import Flow, flows
from batchyard.onboarding.inside import Inside
from batchyard.onboarding.services import Services
from batchyard.progress import Progress
from batchyard.project.files import Project
from batchyard.providers.choose import provider_for
from batchyard.providers.lab.client import Lab
from batchyard.providers.protocol import Image, Means, Provider, Shape, SiteUnreachableError
from batchyard.providers.static.provider import Static
from batchyard.ssh.keys import ensure_key_file, public_line
from batchyard.ssh.link import Link
from batchyard.tasks import each

_CLUSTER = "site-check"
_SHAPE = Shape("site-check-0", "", cpus=1, memory=GIB, disk=10 * GIB)  # no pool has a slot 0


class SiteReport(NamedTuple):
    checks: list[Verdict]
    flows: list[Flow]


class _Failed(Exception):
    pass


class _Check:
    def __init__(
        self, site: Site, means: Means, keys: tuple[str, ...], live: LiveCluster | None, services: Services
    ) -> None:
        self._services = services
        self._site, self._means, self._keys, self._live = site, means, keys, live
        self.verdicts: list[Verdict] = []

    @property
    def _is_well(self) -> bool:
        return all(verdict.ok for verdict in self.verdicts)

    def _try(self, name: str, step: Callable[[], str]) -> BatchyardError | None:
        try:
            self.verdicts.append(Verdict(name, True, step()))
        except BatchyardError as error:
            self.verdicts.append(Verdict(name, False, str(error)))
            return error
        return None

    def _key(self) -> str:
        if self._site.embedded:
            ensure_key_file(folders.private(self._means.lab.folder) / "key")
            self._keys = (public_line(self._means.login.signer()),)
        if not self._keys:
            raise InputError("keys/ holds no administrator's key. Put your SSH public key there as keys/NAME.pub")
        return self._means.login.signer().fingerprint

    def _head(self) -> str | None:
        """Its address, if a machine here must reach that."""
        live = self._live
        with suppress(BatchyardError):
            if (
                live
                and live.state(live.head) == "running"
                and (self._site.name == live.sites.home_name or not self._site.tunnel)
            ):
                return live.observation.machines[live.head].tags.address
        return None

    def run(self) -> None:
        site = self._site
        self._try("your SSH key", self._key)
        with closing(provider_for(site, _CLUSTER, self._means)) as provider:
            steps = dict(provider.examinations())
            if site.places or site.borrows:  # each host by itself, so that all faults show at once
                hosts = [name for name in steps if name.startswith(("hypervisor ", "machine "))]
                each(hosts, lambda name: self._try(name, steps.pop(name)), 64)
                self.verdicts[1:] = sorted(self.verdicts[1:], key=lambda verdict: hosts.index(verdict.name))
            for name, step in steps.items() if all(verdict.ok for verdict in self.verdicts[1:]) else ():
                if isinstance(self._try(name, step), SiteUnreachableError):
                    return
            if self._is_well and isinstance(provider, Static) and not self._try("attributes", self._attributes):
                for node, address in provider.offered().items():
                    self._look_inside(
                        inside := Inside(provider.root_at(node, address), site, self._head()), f"{node}: "
                    )
                    self._try_the_ways(inside, f"{node}: ")
            elif all(each.ok for each in self.verdicts[1:]) and not self._try("image", partial(self._origin, provider)):
                self._try("attributes", self._attributes)
        if self._is_well and not site.borrows:
            self._try("deletion", self._try_a_machine)

    def _attributes(self) -> str:
        servers = dict.fromkeys(server.host for server in self._services.wanted.checks_of(Reaches))
        return f"they name {listed(servers) or 'no directory, file server or proxy'}"

    def _origin(self, provider: Provider[Any]) -> str:
        origin = self._site.image_named(self._site.image, self._site.source.at("image"))
        return images.check_origin(provider, origin) if origin else f"{self._site.image}, which batchyard makes"

    def _look_inside(self, inside: Inside, prefix: str = "") -> None:
        for name, step in inside.steps().items():
            self._try(f"{prefix}{name}", step)

    def _try_the_ways(self, inside: Inside, prefix: str = "") -> None:
        for server in self._services.wanted.checks_of(Reaches):
            if server.protocol == "tcp":
                self._try(f"{prefix}the way to {server.host}:{server.ports}", partial(inside.way_to, server))

    def _try_the_servers(self, link: Link, inside: Inside, *, own_system: bool) -> None:
        services, bakery = self._services, Bakery(self._means.lab, self._means.progress)
        if not any(services.wanted.checks_of(Reaches)):
            return
        self._means.progress.step(link.name, "trying the site's servers")
        if not self._try("packages", partial(services.equip, link, bakery, own_system=own_system)):
            self._try_the_ways(inside)
            for name, step in services.steps(link).items():
                self._try(name, step)

    def _image(self, provider: Provider[Any]) -> Image:
        origin = self._site.image_named(self._site.image, "")
        wanted = self._services.wanted
        tools = wanted.install_phase() if self._services.checks and self._site.bake and not origin else None
        order = Order(wanted.system, origin, tools, label="the check")
        if isinstance(origin, CloudImage):
            return Image(origin.key, system=origin.os, origin=origin.id)
        size = _SHAPE.disk if provider.needs_disk else None
        return files_of(Bakery(self._means.lab, self._means.progress).image(order, size))

    def _hosts(self, stack: ExitStack) -> tuple[Provider[Any], Shape]:
        """A cluster that is at the site takes the machine in, since it may have the site's one subnet."""
        live, name = self._live, self._site.name
        is_here = live and name in live.blueprint.sites and live.observation.record and live.sites.seen[name].record
        if live and is_here and (live.state(live.head) == "running" or not self._site.is_public):
            stack.enter_context(live.locked("site check"))
            (provider := live.sites.at(name)).open(live.progress)
            provider.destroy([_SHAPE.node])
            return provider, _SHAPE
        provider = stack.enter_context(scratch_cluster(self._site, _CLUSTER, replace(self._means, head=_SHAPE.node)))
        return provider, replace(_SHAPE, volumes={"check": GIB})

    def _try_a_machine(self) -> str:
        """Each step needs those before it."""
        with ExitStack() as stack, suppress(_Failed):
            with self._step("capacity", "there is room for a machine"):
                provider, shape = self._hosts(stack)
                placed(provider, shape)
            with self._step("boot", f"a machine of {self._site.image} was made"):
                if (image := self._image(provider)).disk and not provider.holds(image):
                    stack.callback(lambda: provider.delete_images(provider.unused_images() & {image.key}))
                self._means.progress.step(shape.node, "booting")
                machine = stack.enter_context(scratch_machine(provider, shape, image, self._keys))
            with self._step("login", f"as root at {machine.tags.address}{f', on {machine.host}' * bool(machine.host)}"):
                own_system = self._site.image_named(self._site.image, "") is not None
                link = stack.enter_context(closing(log_in(provider, machine, own_system=own_system)))
            self._look_inside(inside := Inside(link, self._site, self._head(), shape))
            self._try_the_servers(link, inside, own_system=own_system)
        return "nothing of the check is left"

    @contextmanager
    def _step(self, name: str, detail: str) -> Iterator[None]:
        try:
            yield
        except BatchyardError as error:
            advice = self._advice() if name == "login" else ""
            self.verdicts.append(Verdict(name, False, str(error).partition("\nSee all of it")[0] + advice))
            raise _Failed from None
        self.verdicts.append(Verdict(name, True, detail))

    def _advice(self) -> str:
        ways = ("ssh_from", "public") if isinstance(self._site, CloudSite) else ("bridge", "subnet")
        keys = [key for key in (*ways, "gateway") if key in type(self._site).model_fields]
        return f"\nIf it has booted, then nothing leads there from here: look at {', '.join(keys)} in the site file."


def _flows(site: Site, live: LiveCluster | None, services: Services) -> list[Flow]:
    """Those of the cluster's recipes, where the site answers and so tells its network."""
    with suppress(BatchyardError):
        if live:
            slots = [pool.slots[0] for pool in live.blueprint.cluster.pools if pool.slots]
            return flows(
                site, {pool_of(n): live.declared(n) for n in slots if live.blueprint.slots[n].site.name == site.name}
            )
    with suppress(BatchyardError):
        return flows(site, {"nodes": services.wanted})
    return flows(site, {})


def check_site(project: Project, name: str, progress: Progress, live: LiveCluster | None = None) -> SiteReport:
    """With the cluster that runs there, or is to reach there, it also tries the way to that one's head."""
    site, keys = project.site(name), project.admin_keys()
    services = Services(project, site, live.blueprint.cluster if live else None)
    with closing(Lab()) as lab:
        check = _Check(site, Means(lab, login_at(site, lab, keys), progress), keys, live, services)
        check.run()
    return SiteReport(check.verdicts, _flows(site, live, services))

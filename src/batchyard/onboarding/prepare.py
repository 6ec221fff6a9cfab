"""Turns a site's plain hosts into hypervisors, by the role `hypervisor` alone."""

import secrets
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from batchyard.converge import stages
from batchyard.converge.compare import Change, compare
from batchyard.converge.derive import Identity
from batchyard.converge.ledger import Ledger
from batchyard.converge.probe import Seen, probe, system_of
from batchyard.converge.target import Target
from batchyard.lifecycle.outcome import Outcome
from batchyard.model.checks import Succeeds
from batchyard.model.errors import BatchyardError, InputError
from batchyard.model.resources import BAKED, Build, Phase
from batchyard.model.sites.hypervisors import Host, LibvirtSite
from batchyard.model.wanted import Wanted
from batchyard.progress import Progress
from batchyard.project.files import Project
from batchyard.project.lone import wanted_alone
from batchyard.recipes.hypervisor import PKI, SECRET, SEED
from batchyard.ssh.outsider import Door, Outsider
from batchyard.tasks import each

_AT_ONCE = 32
# Not all phases, so nothing is removed: the host may have other things of batchyard's.
_PHASES: tuple[Phase, ...] = (*BAKED, "configure")


@dataclass(frozen=True)
class _Reached:
    host: Host
    target: Target
    user: str
    seed: str
    has_own_certificates: bool


def _door(host: Host, site: LibvirtSite) -> Door:
    if not host.ssh:
        raise InputError(
            f"{site.source.at('hypervisors')}: site prepare logs in by SSH, so it needs a qemu+ssh URI for {host.name}"
        )
    uri = urlsplit(host.uri)
    return Door(host.name, uri.hostname or "", uri.username, uri.port)


def _reach(outsider: Outsider, host: Host, door: Door) -> _Reached:
    link = outsider.as_root(door)[0]
    seed, own = link.script(f"cat {SEED} 2>/dev/null || :; echo; ls {PKI}/ca-cert.pem 2>/dev/null || :", "look").split(
        "\n"
    )[:2]
    return _Reached(
        host, Target(link, system_of(link), own_sources=True), outsider.user_at(door), seed, bool(own and not seed)
    )


def _converge(
    reached: _Reached, wanted: Wanted, ledger: Ledger, outcome: Outcome, progress: Progress, dry: bool
) -> None:
    name, target = reached.host.name, reached.target
    seen = probe(target.link, wanted)
    if dry:
        outcome.changes[name] = compare(wanted, seen, ledger, _PHASES)
        return

    def announce(changes: Sequence[Change], _: Seen) -> None:
        progress.step(name, "installing" if any(change.kind == "package" for change in changes) else "configuring")
        outcome.changes[name] += changes

    def no_builds(build: Build) -> Path:
        raise InputError(f"the role hypervisor cannot have the build {build.name}")

    seen = stages.install(target, wanted, seen, announce, no_builds)
    if changes := compare(wanted, seen, ledger, _PHASES):
        announce(changes, seen)
        stages.configure(target, wanted, seen, ledger, changes, _PHASES)
    for check in wanted.checks_of(Succeeds):
        if (reply := target.link.run(check.command)).status:
            raise BatchyardError(f'on {name}, "{check.name}" fails:\n{reply.complaint()}')
    progress.step(name, "ready", last=True)


def prepare_site(project: Project, name: str, progress: Progress, *, dry: bool = False) -> Outcome:
    """A host that fails stops no other. With `dry`, nothing is changed."""
    if not isinstance(site := project.site(name), LibvirtSite):
        raise InputError(f'"{name}" is a site of {site.provider}, and only libvirt hosts need preparing')
    outcome, doors = Outcome(), {host: _door(host, site) for host in site.hosts}
    with closing(Outsider(None, site.key_file, progress, site.timeout)) as outsider:
        found: list[_Reached] = []

        def reach(host: Host) -> None:
            outcome.changes[host.name] = []
            with outcome.catching(host.name):
                found.append(_reach(outsider, host, doors[host]))

        each(site.hosts, reach, _AT_ONCE)
        # One authority for all, which each host keeps: any of them may read every guest's memory as it is.
        seed = min((reached.seed for reached in found if reached.seed), default=secrets.token_hex(64))
        has_own = any(reached.has_own_certificates for reached in found)
        if has_own:
            outcome.notes.append(f"A host has certificates of its own in {PKI}, so none were written.")

        def work(reached: _Reached) -> None:
            with outcome.catching(reached.host.name):
                own = {"operators": [reached.user] * (reached.user != "root"), "bridge": site.bridge}
                settings = {"hypervisor": own | ({"certificates": False} if has_own else {})}
                layers = [(settings, site.source), (site.attributes, site.source)]
                wanted = wanted_alone(project, site, "hypervisor", reached.host.name, reached.target.system, layers)
                ledger = Ledger(secrets={SECRET: seed}).read_by(Identity((reached.host.address,)))
                _converge(reached, wanted, ledger, outcome, progress, dry)

        each(found, work, _AT_ONCE)
    return outcome

"""A site's own repository, through real apt and real dnf. dnf is Debian's, on a node that is told it runs EL 9."""

import os
import subprocess

import pytest

from batchyard.converge import hostapt
from batchyard.model.system import SYSTEMS
from yard import BIN

pytestmark = pytest.mark.long

RECIPE = """
from batchyard import Attributes, Package, recipe
from batchyard.recipes.sources import repository

class Settings(Attributes):
    url: str = ""
    key: str | None = None
    packages: list[str] = []

@recipe("own", Settings)
def own(node, settings):
    yield from repository(node, "own", settings.url, settings.key) if settings.url else ()
    yield from map(Package, settings.packages)
"""


def shell(origin, script):
    subprocess.run(
        ["sh", "-ec", script], cwd=origin.folder, check=True, env=os.environ | {"GNUPGHOME": str(origin.folder)}
    )


@pytest.fixture(scope="module")
def site(shared_yard, origin):
    for name in ("one", "two"):
        origin.write(
            f"{name}/DEBIAN/control",
            f"Package: own-{name}\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n",
        )
    shell(
        origin,
        """mkdir apt
        measure() { sha256sum <$1 | cut -c-64; wc -c <$1; }
        for name in one two; do
            dpkg-deb -b $name apt/$name.deb
            cat $name/DEBIAN/control
            printf 'Filename: ./%s.deb\\nSHA256: %s\\nSize: %s\\n\\n' $name $(measure apt/$name.deb)
        done | grep -v ^dpkg-deb >apt/Packages
        printf 'Date: %s\\nSHA256:\\n %s %s Packages\\n' "$(date -uR)" $(measure apt/Packages) >Release
        for name in right wrong; do
            gpg -q --batch --passphrase '' --quick-generate-key $name ed25519 sign
            gpg --armor --export $name >$name.asc
        done
        gpg -u right --clearsign <Release >apt/InRelease
        gpgconf --kill gpg-agent""",
    )
    shared_yard.write("recipes/own.py", RECIPE)
    shared_yard.write("roles/own.yaml", "recipes: [own]")
    shared_yard.declare('Pool("node", roles=["own"])')
    shared_yard.batchyard("up")

    def up(status=0, **own):
        shared_yard.declare('Pool("node", roles=["own"])', own=own)
        return shared_yard.batchyard("up", status=status).all

    shared_yard.up = up
    return shared_yard


def test_a_repository_with_the_wrong_key_or_none_at_all_is_refused(site, origin):
    assert "is not signed" in site.up(1, url=f"{origin.url}/apt", key=f"{origin.url}/wrong.asc", packages=["own-one"])
    assert "404" in site.up(1, url=f"{origin.url}/apt", key=f"{origin.url}/missing.asc", packages=["own-one"])
    assert "give its key, or use https" in site.up(2, url=f"{origin.url}/apt", packages=["own-one"])


def test_a_signed_repository_serves_packages(site, origin):
    site.up(url=f"{origin.url}/apt", key=f"{origin.url}/right.asc", packages=["own-one"])
    assert site.host("node-1").package("own-one").is_installed
    assert site.changes() == set()


def test_a_dead_repository_is_named_and_blocks_nothing_once_it_is_dropped(site, origin):
    assert "does not have a Release file" in site.up(
        1, url=f"{origin.url}/gone", key=f"{origin.url}/right.asc", packages=["own-two"]
    )
    assert "remove file /etc/apt/sources.list.d/batchyard-own.list" in site.up(
        packages=["dnf", "rpm", "createrepo-c", "gpg", "gpg-agent"]
    )
    assert site.changes() == set()


SPEC = "Name: own\nVersion: 1\nRelease: 1\nSummary: test\nLicense: none\nBuildArch: noarch\n%description\n%files\n"
AS_EL = """
from batchyard.api import LiveCluster, read_inventory
from batchyard.converge.probe import probe
from batchyard.converge.stages import install
from batchyard.converge.target import Target
from batchyard.model.resources import Package
from batchyard.model.system import SYSTEMS
from batchyard.model.wanted import Wanted
from batchyard.recipes.sources import repository
from types import SimpleNamespace
import sys

el = SYSTEMS["el-9"]
with LiveCluster(read_inventory("inventories/demo.py")) as live:
    live.topology
    declared = [*repository(SimpleNamespace(os=el), "own", *sys.argv[1:3]), Package(sys.argv[3])]
    resources = {each.key: each for each in (live.renderer._resolved(el, resource) for resource in declared)}
    wanted = Wanted(el, resources, dict.fromkeys(resources, "own"), {}, is_whole=False)
    link = live.link("node-1")
    try:
        print(*install(Target(link, el), wanted, probe(link, wanted), lambda *_: None, None).packages)
    except Exception as error:
        print(error)
"""


def test_dnf_installs_a_signed_package_through_the_controller(site, origin):
    build = """cat >own.spec && rpmbuild -bb --quiet --define '_rpmdir /root/rpm' own.spec >&2 &&
        gpg -q --batch --passphrase '' --quick-generate-key own rsa2048 sign && gpg --armor --export own >rpm/key &&
        rpmsign -D '__gpg /usr/bin/gpg' -D '_gpg_name own' --addsign rpm/noarch/*.rpm >&2 && createrepo_c -q rpm &&
        printf 'ID=almalinux\\nVERSION_ID=9.6\\nPLATFORM_ID=platform:el9\\n' >>/etc/os-release &&
        mkdir -p /etc/dnf && printf '[main]\\nreposdir=/etc/yum.repos.d\\n' >/etc/dnf/dnf.conf &&
        tar -c rpm | base64"""
    origin.write("rpm.tar", site.on("node-1", build, stdin=SPEC))
    shell(origin, "base64 -d rpm.tar | tar -x")
    site.write("as_el.py", AS_EL)

    def install(package):
        return site.run(
            BIN / "python", "as_el.py", f"{origin.url}/rpm", f"{origin.url}/rpm/key", package
        ).stdout.strip()

    assert "Unable to find a match: other" in install("other")
    assert install("own") == "own"


def test_packages_come_from_the_sites_mirror(yard):
    yard.write("inventories/sites/naked.yaml", "provider: containers\nbake: false\n")
    yard.declare('Pool("node")', site="naked")
    yard.batchyard("up")
    rows = hostapt.sources(SYSTEMS["debian-12"]) or yard.on("node-1", "cat /etc/apt/sources.list").splitlines()
    mirror, *others = (row.split()[1] for row in rows)
    mirrors = {"debian": f"{mirror}nowhere", "debian_security": next(url for url in others if "security" in url)}
    pool = 'Pool("node", roles=["node_exporter"])'
    yard.declare(pool, site="naked", sources={"mirrors": mirrors})
    assert "nowhere" in yard.batchyard("up", status=1).stderr
    yard.declare(pool, site="naked", sources={"mirrors": mirrors | {"debian": mirror}})
    assert ("node-1", "install", "package prometheus-node-exporter") in yard.changes("up")

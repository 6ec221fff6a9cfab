"""What every provider must do. Subclass `ProviderContract`, and give it a fixture `bench`."""

import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from batchyard.lifecycle.scratch import clear, log_in, placed
from batchyard.model.schema import GIB
from batchyard.model.site import Site
from batchyard.project.files import shipped
from batchyard.providers.choose import provider_for
from batchyard.providers.lab.client import Lab
from batchyard.providers.protocol import Image, Machine, Means, Provider, Shape
from batchyard.providers.stored import Holder
from batchyard.ssh.keys import KeyPair, Login
from batchyard.ssh.link import Link
from batchyard.tasks import each, polls

NODE = "node-1"


class _OneKey(Login):
    def __init__(self, key: KeyPair) -> None:
        super().__init__(None)
        self._key = key

    def signer(self) -> Any:
        return self._key.signer()


class Bench:
    """A site with no cluster named `contract`, and an image that it can boot. Without `boots`, nobody logs in."""

    def __init__(self, site: Site, image: Image, *, boots: bool = True, lab: Lab | None = None) -> None:
        self.site, self.image, self.boots = site, image, boots
        self.admin = KeyPair.generate()
        self.means = Means(lab or Lab(), _OneKey(self.admin), head=NODE)
        self.shape = Shape(NODE, "", cpus=1, memory=GIB // 2, disk=10 * GIB, volumes={"data": GIB})
        self._made: list[Provider[Any]] = []
        self.provider = self.another()

    def another(self, cluster: str = "contract") -> Provider[Any]:
        """As a colleague's process would have it."""
        self._made.append(provider := provider_for(self.site, cluster, self.means))
        return provider

    def create(self, shape: Shape | None = None) -> Machine:
        record, shape = placed(self.provider, shape or self.shape)
        self.provider.open(self.means.progress)
        address = self.provider.claim(record, [shape]).addresses[shape.node]
        return self.provider.create(replace(shape, address=address), self.image, [self.admin.public])

    @contextmanager
    def inside(self, machine: Machine) -> Iterator[Link]:
        with closing(log_in(self.provider, machine, own_system=not self.image.layers)) as link:
            link.script(f"({(shipped('templates') / 'volumes/mount.sh.j2').read_text()})", "mount its volumes")
            yield link

    def await_state(self, state: str) -> None:
        assert any(self.provider.state(NODE) == state for _ in polls(120, 0.3)), f"it never became {state}"

    def close(self) -> None:
        try:
            clear(self.another())
        finally:
            for provider in self._made:
                provider.close()
            self.means.lab.close()


def _holder() -> Holder:
    token = str(uuid.uuid4())
    return Holder(cluster="contract", cluster_id=token, who="a", doing="b", since=time.time(), machine="", pid=1)


class ProviderContract:
    def test_looking_creates_nothing(self, bench: Bench) -> None:
        placed(bench.provider, bench.shape)
        seen = bench.another().observe()
        assert (seen.record, dict(seen.machines), dict(seen.unknown)) == (None, {}, {})
        assert bench.provider.locks.holder() is None

    def test_the_lock_has_one_holder(self, bench: Bench) -> None:
        contenders = [(bench.another().locks, _holder()) for _ in range(4)]
        won: list[bool] = []
        while not any(won):
            won = each(contenders, lambda pair: pair[0].take(pair[1]), 1 if won else None)  # all at once may all lose
        assert sum(won) == 1
        (locks, holder), (others, late) = contenders[won.index(True)], contenders[won.index(False)]
        others.drop(late)
        holder = holder.model_copy(update={"beat": 1})
        assert locks.renew(holder)
        assert others.holder() == holder and not others.take(late)
        others.drop(holder)  # as when it has expired
        assert not locks.renew(holder) and others.holder() is None

    def test_a_machines_whole_life(self, bench: Bench) -> None:
        provider, first = bench.provider, bench.create()
        seen = bench.another().observe()
        assert seen.record and seen.record.addresses[NODE] == first.tags.address
        assert {node: (each.tags, each.state) for node, each in seen.machines.items()} == {
            NODE: (first.tags, "running")
        }
        stranger = bench.another("other").observe()
        assert not (stranger.record or stranger.machines)
        if bench.boots:
            with bench.inside(first) as link:
                assert link.script("hostname", "say its name") == f"{NODE}\n"
                link.script("echo kept >/srv/data/file; echo lost >/root/file; sync", "write")
                link.script("systemctl --no-block start poweroff.target", "shut down")
        else:
            provider.shut_down(NODE)
        bench.await_state("stopped")
        first = provider.observe().machines[NODE]
        assert first.state == "stopped"
        provider.start(NODE)
        bench.await_state("running")
        if bench.boots:
            with bench.inside(first) as link:
                assert link.script("cat /root/file", "read") == "lost\n"

        provider.grow(replace(bench.shape, address=first.tags.address, disk=11 * GIB, volumes={"data": 2 * GIB}))
        assert bench.another().observe().machines[NODE].tags.disk == 11 * GIB

        for _ in range(2):
            provider.destroy([NODE])
        assert provider.state(NODE) == "absent"
        provider.release(delete_data=False)
        assert (record := bench.another().observe().record) and record.volumes and not record.disks

        second = bench.create()
        assert second.tags.host_key != first.tags.host_key
        if bench.boots:
            with bench.inside(second) as link:
                assert link.script("cat /srv/data/file; ls /root", "read") == "kept\n"
        provider.destroy([NODE])
        provider.release(delete_data=True)
        assert not bench.another().observe().record

    def test_machines_are_destroyed_one_by_one(self, bench: Bench) -> None:
        first, second = (bench.create(replace(bench.shape, node=f"node-{n}", volumes={})) for n in (1, 2))
        assert first.tags.address != second.tags.address
        bench.provider.destroy([second.tags.node])
        assert list(bench.another().observe().machines) == [first.tags.node]
        bench.provider.destroy([first.tags.node])
        bench.provider.release(delete_data=False)
        assert not bench.another().observe().record  # it has no data to keep

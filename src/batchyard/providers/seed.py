"""A new machine's identity: name, address, host key and administrators. It travels on a disk, never in a tag."""

import io
import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address

from batchyard.archive import archive
from batchyard.model.wiring import Card, WiredSite
from batchyard.providers.protocol import Image, Shape
from batchyard.providers.stored import Record, Tags
from batchyard.ssh.keys import KeyPair


@dataclass(frozen=True)
class Seed:
    record: Record
    shape: Shape
    admin_keys: Sequence[str]
    router: str | None = None
    site: WiredSite = field(default_factory=lambda: WiredSite(provider="any"))
    host_key: KeyPair = field(default_factory=KeyPair.generate)

    @property
    def cards(self) -> list[Card]:
        return self.site.cards(self.shape.address, self.record.subnet)

    @property
    def _routes(self) -> dict[str, str]:
        return ({"0.0.0.0/0": self.router} if self.router else {}) | self.site.ways(self.record.subnet)

    def _for_ip(self) -> Iterator[str]:
        """As `ip -batch` takes it."""
        for number, card in enumerate(self.cards):
            name = "host0" if self.site.has_containers else f"eth{number}"
            yield f"link set {name} address {card.mac} addrgenmode none" + f" mtu {card.mtu}" * bool(card.mtu)
            for leg in card.legs:
                if leg.vlan:
                    yield f"link add link {name} name {name}.{leg.vlan} mtu {leg.mtu or 1500} type vlan id {leg.vlan}"
                yield f"address replace {leg.address} dev {name}" + f".{leg.vlan}" * bool(leg.vlan)
            yield f"link set {name} up"
            yield from (f"link set {name}.{leg.vlan} up" for leg in card.legs if leg.vlan)
        yield from (f"route replace {network} via {via}" for network, via in self._routes.items())

    def _for_cloud_init(self) -> dict[str, object]:
        ethernets: dict[str, dict[str, object]] = {}
        vlans: dict[str, dict[str, object]] = {}
        for number, card in enumerate(self.cards):
            name = f"eth{number}"
            own = ethernets[name] = {"match": {"macaddress": card.mac}, "set-name": name}
            own |= {"mtu": card.mtu} if card.mtu else {}
            for leg in card.legs:
                tagged = {"id": leg.vlan, "link": name, "mtu": leg.mtu or 1500}
                holder = vlans.setdefault(f"{name}.{leg.vlan}", dict(tagged)) if leg.vlan else own
                holder["addresses"] = [str(leg.address)]
                ways = [(to, via) for to, via in self._routes.items() if IPv4Address(via) in leg.address.network]
                holder |= {"routes": [{"to": to, "via": via} for to, via in ways]} if ways else {}
        return {"version": 2, "ethernets": ethernets} | ({"vlans": vlans} if vlans else {})

    def tags(self, image: Image) -> Tags:
        return Tags(
            cluster=self.record.cluster,
            cluster_id=self.record.cluster_id,
            node=self.shape.node,
            address=self.shape.address,
            image=image.key,
            host_key=self.host_key.public,
            cpus=self.shape.cpus,
            memory=self.shape.memory,
            disk=self.shape.disk,
            gpus=self.shape.gpus,
            wiring=self.site.wiring,
            volumes=tuple(self.shape.volumes),
            system=image.system,
            made=time.time(),
            baked=image.baked,
        )

    def archive(self) -> bytes:
        """For a baked image, which unpacks it at its first boot. The host key is last: it marks the job as done."""
        members = [
            ("etc/hostname", f"{self.shape.node}\n", 0o644),
            ("etc/hosts", f"127.0.0.1 localhost\n{self.shape.address} {self.shape.node}\n", 0o644),
            ("etc/batchyard/network", "".join(f"{row}\n" for row in self._for_ip()), 0o644),
            ("etc/ssh/authorized_keys/root", "".join(f"{key}\n" for key in self.admin_keys), 0o644),
            ("etc/ssh/ssh_host_ed25519_key.pub", f"{self.host_key.public}\n", 0o644),
            ("etc/ssh/ssh_host_ed25519_key", self.host_key.private, 0o600),
        ]
        return b"".join(archive((name, text.encode(), mode) for name, text, mode in members))

    def user_data(self, files: Mapping[str, str] | None = None) -> str:
        """For cloud-init. JSON is YAML."""
        kind, keys = self.host_key.kind, "".join(f"{key}\n" for key in self.admin_keys)
        # sshd reads this file in place of root's own once the base role has configured it.
        files = {"/etc/ssh/authorized_keys/root": keys, **(files or {})}
        settings = {
            "users": [],
            "hostname": self.shape.node,
            "disable_root": False,
            "ssh_authorized_keys": list(self.admin_keys),
            "ssh_pwauth": False,
            "ssh_keys": {f"{kind}_private": self.host_key.private, f"{kind}_public": self.host_key.public},
            "ssh_genkeytypes": [],
            "manage_etc_hosts": False,
            "package_update": False,
            "apt": {"preserve_sources_list": True},
            "write_files": [{"path": path, "content": text} for path, text in files.items()],
        }
        return "#cloud-config\n" + json.dumps(settings, ensure_ascii=False)

    def nocloud(self) -> bytes:
        """For a vendor's image: an ISO for cloud-init's NoCloud source."""
        import pycdlib

        members = {
            "meta-data": json.dumps({"instance-id": str(uuid.uuid4()), "local-hostname": self.shape.node}),
            "user-data": self.user_data(),
            "network-config": json.dumps(self._for_cloud_init()),
        }
        iso = pycdlib.PyCdlib()
        iso.new(vol_ident="cidata", rock_ridge="1.09")
        for number, (name, text) in enumerate(members.items()):
            data = text.encode()
            iso.add_fp(io.BytesIO(data), len(data), f"/F{number}.;1", rr_name=name, file_mode=0o100400)
        disk = io.BytesIO()
        iso.write_fp(disk)
        return disk.getvalue()

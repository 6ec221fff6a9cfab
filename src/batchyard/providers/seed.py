"""A new machine's identity: name, address, host key and administrators. It travels on a disk, never in a tag."""

import io
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from batchyard.archive import archive
from batchyard.model import layout
from batchyard.providers.protocol import Image, Shape
from batchyard.providers.stored import Record, Tags
from batchyard.ssh.keys import KeyPair


@dataclass(frozen=True)
class Seed:
    record: Record
    shape: Shape
    admin_keys: Sequence[str]
    router: str | None = None
    host_key: KeyPair = field(default_factory=KeyPair.generate)

    @property
    def _interface(self) -> str:
        return f"{self.shape.address}/{self.record.subnet.prefixlen}"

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
            volumes=tuple(self.shape.volumes),
            system=image.system,
            made=time.time(),
            baked=image.baked,
        )

    def archive(self) -> bytes:
        """For a baked image, which unpacks it at its first boot. The host key is last: it marks the job as done."""
        network = f"{layout.mac_address(self.shape.address)} {self._interface} {self.router or ''}\n"
        members = [
            ("etc/hostname", f"{self.shape.node}\n", 0o644),
            ("etc/hosts", f"127.0.0.1 localhost\n{self.shape.address} {self.shape.node}\n", 0o644),
            ("etc/batchyard/network", network, 0o644),
            ("etc/ssh/authorized_keys/root", "".join(f"{key}\n" for key in self.admin_keys), 0o644),
            ("etc/ssh/ssh_host_ed25519_key.pub", f"{self.host_key.public}\n", 0o644),
            ("etc/ssh/ssh_host_ed25519_key", self.host_key.private, 0o600),
        ]
        return archive((name, text.encode(), mode) for name, text, mode in members)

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

        interface: dict[str, object] = {
            "match": {"macaddress": layout.mac_address(self.shape.address)},
            "set-name": "eth0",
            "addresses": [self._interface],
        }
        if self.router:
            interface["routes"] = [{"to": "0.0.0.0/0", "via": self.router}]
        members = {
            "meta-data": json.dumps({"instance-id": str(uuid.uuid4()), "local-hostname": self.shape.node}),
            "user-data": self.user_data(),
            "network-config": json.dumps({"version": 2, "ethernets": {"eth0": interface}}),
        }
        iso = pycdlib.PyCdlib()
        iso.new(vol_ident="cidata", rock_ridge="1.09")
        for number, (name, text) in enumerate(members.items()):
            data = text.encode()
            iso.add_fp(io.BytesIO(data), len(data), f"/F{number}.;1", rr_name=name, file_mode=0o100400)
        disk = io.BytesIO()
        iso.write_fp(disk)
        return disk.getvalue()

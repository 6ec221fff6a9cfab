"""The provider: Nova's and Glance's calls, on top of Neutron's and Cinder's."""

import base64
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from batchyard.model.errors import BatchyardError, InputError, listed
from batchyard.model.schema import GIB, MIB
from batchyard.model.sites.openstack import OpenStackSite
from batchyard.providers.cloud.provider import LAG_SECONDS, surely
from batchyard.providers.cloud.things import (
    IMAGE,
    NODE,
    OWNER,
    Flavour,
    Instance,
    Labels,
    Launch,
    LostReplyError,
    QuotaError,
    Room,
    Volume,
)
from batchyard.providers.openstack.api import Api, RefusalError, failure, waits
from batchyard.providers.openstack.discover import discover, usable_flavours
from batchyard.providers.openstack.metadata import labels_in, metadata_of
from batchyard.providers.openstack.network import NetworkCalls, mark
from batchyard.providers.openstack.notes import ImageNotes, set_properties
from batchyard.providers.openstack.storage import COPY_SECONDS, StorageCalls, gibs
from batchyard.providers.protocol import Entry, Means, Shape
from batchyard.tasks import each

_AT_ONCE = 8
_TASK, _POWER, _ATTACHED = "OS-EXT-STS:task_state", "OS-EXT-STS:power_state", "os-extended-volumes:volumes_attached"
_BUSY = "while it is in task_state|vm_state building"
_WAKING: dict[str, dict[str, Any]] = {
    "SHUTOFF": {"os-start": None},
    "PAUSED": {"unpause": None},
    "SUSPENDED": {"resume": None},
    "SHELVED": {"unshelve": None},
    "SHELVED_OFFLOADED": {"unshelve": None},
    "ERROR": {"reboot": {"type": "HARD"}},
}


def _instance(server: Any) -> Instance:
    status, task = server["status"], server.get(_TASK)
    is_off = status in _WAKING and not (status == "ERROR" and server.get(_POWER) == 1)
    is_waking = task in ("powering-on", "unpausing", "resuming", "unshelving", "spawning")
    is_ending = task in ("deleting", "soft-deleting", "powering-off", "shelving")
    return Instance(
        server["id"],
        labels_in(server["metadata"]),
        "changing" if is_ending else "stopped" if is_off and not is_waking else "running",
        server.get("OS-EXT-AZ:availability_zone") or "",
    )


class OpenStack(NetworkCalls, StorageCalls):
    def __init__(self, cluster: str, site: OpenStackSite, means: Means) -> None:
        self.api = Api(site.cloud, site.region, site.timeout)
        super().__init__(cluster, site, means, ImageNotes(self.api, cluster))

    @classmethod
    def discover(cls, given: Mapping[str, Any]) -> list[Entry]:
        return discover(given)

    def examinations(self) -> Mapping[str, Callable[[], str]]:
        outside = {"external network": lambda: str(self._networks[self._outside]["name"])}
        return {**super().examinations(), **(outside if self.site.is_public else {})}

    def identity(self) -> str:
        return self.api.identity()

    @cached_property
    def _sizes(self) -> dict[str, Any]:
        return {each["id"]: each for each in usable_flavours(self.api, self.site.flavours)}

    def flavours(self) -> list[Flavour]:
        return [Flavour(key, each["name"], each["vcpus"], each["ram"] * MIB) for key, each in self._sizes.items()]

    def room(self) -> Room:
        has = self.api("compute", "GET", "limits")["limits"]["absolute"]

        def left(most: str, used: str, unit: int = 1) -> int | None:
            return int(has[most] - has[used]) * unit if has.get(most, -1) >= 0 else None

        storage = self._storage_room().get("GiB")
        return Room(
            left("maxTotalInstances", "totalInstancesUsed"),
            left("maxTotalCores", "totalCoresUsed"),
            left("maxTotalRAMSize", "totalRAMUsed", MIB),
            None if storage is None else storage * GIB,
            self._network_room().get("floatingip"),
        )

    def _boots_from_volume(self, flavour: Flavour, disk: int) -> bool:
        return self.site.boot_from_volume or self._sizes[flavour.id]["disk"] < gibs(disk)

    def check(self, create: Sequence[Shape], start: Collection[str]) -> None:
        """With the limits that only OpenStack has."""
        super().check(create, start)
        if not (new := [shape for shape in create if shape.node not in self._instances]):
            return
        if self.site.is_public:
            _ = self._outside
        made = {f"{shape.node}.{name}" for shape in new for name in shape.volumes}
        made &= set(self._record.volumes if self._record else ())
        sizes = [size for shape in new for name, size in shape.volumes.items() if f"{shape.node}.{name}" not in made]
        sizes += [shape.disk for shape in new if self._boots_from_volume(self._flavour(shape), shape.disk)]
        if sizes and not self.api.has("block-storage"):
            raise InputError(f'"{self.site.name}" has no Cinder, so no volumes, and no disk larger than a flavour\'s')
        storage, network = self._storage_room(), self._network_room()
        for what, needed, left in (
            ("volumes", len(sizes), storage.get("count")),
            ("GiB of volumes", sum(map(gibs, sizes)), storage.get("GiB")),
            ("ports", sum(shape.node not in self._ports for shape in new), network.get("port")),
            ("security groups", int(not (self._record and self._record.disks)), network.get("security_group")),
        ):
            if needed and left is not None and needed > left:
                raise QuotaError(
                    f'the quota at "{self.site.name}" has {max(left, 0)} {what} left, and '
                    f"{listed((shape.node for shape in new), 4)} would need {needed}; free some or ask for more"
                )

    def _image(self, image: str) -> Any:
        return self.api.get("image", f"images/{image}")

    def image_name(self, image: str) -> str | None:
        found = self._image(image)
        return found["name"] or image if found and found["status"] == "active" else None

    def _server(self, name: str) -> Any:
        found = self.api.get("compute", f"servers/{name}", "server")
        return found if found and found["status"] != "DELETED" else None

    def _act(self, instance: Instance, action: Mapping[str, Any], **how: Any) -> Any:
        return self.api("compute", "POST", f"servers/{instance.id}/action", action, **how)

    def instances(self, owner: str) -> list[Instance]:
        found = self.api.all("compute", "servers/detail", tags=mark(owner))
        standing = [_instance(each) for each in found if each["status"] not in ("DELETED", "SOFT_DELETED")]
        return [each for each in standing if each.labels.get(OWNER) == owner and NODE in each.labels]

    def _system_disk(self, launch: Launch) -> dict[str, Any]:
        if not (image := self._image(launch.image)):
            raise InputError(f'{self.site.source.at("images")}: the cloud has no image "{launch.image}"')
        size = max(launch.disk, image["min_disk"] * GIB, image.get("virtual_size") or 0, image["size"] or 0)
        disk = {"uuid": launch.image, "source_type": "image", "boot_index": 0, "delete_on_termination": True}
        if not self._boots_from_volume(launch.flavour, size):
            return disk | {"destination_type": "local"}
        kind = {"volume_type": self.site.volume_type} if self.site.volume_type else {}
        return disk | {"destination_type": "volume", "volume_size": gibs(size)} | kind

    def launch(self, launch: Launch) -> Instance:
        system = self._system_disk(launch)
        for volume in launch.volumes:  # the machine before may not have let go of it yet
            self._await_volume(volume.id, "available")
        kept = {"source_type": "volume", "destination_type": "volume", "boot_index": -1, "delete_on_termination": False}
        server = {
            "name": launch.name,
            "flavorRef": launch.flavour.id,
            "imageRef": launch.image if system["destination_type"] == "local" else "",
            "block_device_mapping_v2": [system, *(kept | {"uuid": volume.id} for volume in launch.volumes)],
            "networks": [{"port": launch.port.id}],
            "metadata": metadata_of(launch.labels),
            "tags": [mark(launch.labels[OWNER])],
            "user_data": base64.b64encode(launch.user_data.encode()).decode(),
            # Without DHCP, a guest has no way to the metadata service.
            **({} if self._place["enable_dhcp"] else {"config_drive": True}),
            **({"availability_zone": self.site.zone} if self.site.zone else {}),
        }
        made = self.api("compute", "POST", "servers", {"server": server}, makes=True, wait_out="Port .* still in use")
        return Instance(made["server"]["id"], launch.labels, "running", self.site.zone or "")

    def complete(self, instance: Instance, volumes: Sequence[Volume]) -> None:
        node, found = instance.labels[NODE], None
        for seconds in (LAG_SECONDS, self.site.boot_timeout):
            for _ in waits(seconds):
                was_seen, found = bool(found), self._server(instance.id)
                if (was_seen and not found) or (found and found["status"] != "BUILD"):
                    break
            if not found:
                raise BatchyardError(f"Nova did not start {node}: its server {instance.id} is gone")
        assert found
        if found["status"] in ("BUILD", "ERROR"):
            cause = found.get("fault", {}).get("message", f"it is still in the state {found['status']}")
            raise failure(f"Nova did not start {node}: {cause}")
        for volume in volumes:
            if volume.id not in [each["id"] for each in found[_ATTACHED]]:
                body = {"volumeAttachment": {"volumeId": volume.id}}
                self.api("compute", "POST", f"servers/{instance.id}/os-volume_attachments", body, makes=True)
                self._await_volume(volume.id, "in-use")

    def relabel(self, instance: Instance, labels: Labels) -> None:
        body = {"metadata": metadata_of(labels)}
        self.api("compute", "POST", f"servers/{instance.id}/metadata", body, wait_out=_BUSY)

    def _standing(self, instance: Instance) -> Any:
        if not (found := self._server(instance.id)):
            raise BatchyardError(f"the server of {instance.labels[NODE]} is gone; run this again")
        return found

    def _root_volume(self, server: Any) -> str | None:
        """No other volume goes with its server."""
        roots = (each["id"] for each in server[_ATTACHED] if each["delete_on_termination"])
        return None if server["image"] else next(roots, None)

    def resize_disk(self, instance: Instance, size: int) -> None:
        if root := self._root_volume(server := self._standing(instance)):
            self._extend(root, size)
        elif (has := server["flavor"]["disk"]) < gibs(size):
            raise InputError(
                f"the disk of {(node := instance.labels[NODE])} is its flavour's, of {has} GiB, and cannot grow. "
                f"A new machine would boot from a volume: batchyard rebuild {node}"
            )

    def power(self, instance: Instance, *, on: bool) -> None:
        server = self._standing(instance)
        if on and server["status"] == "ERROR" and not server["OS-SRV-USG:launched_at"]:
            node, cause = instance.labels[NODE], server.get("fault", {}).get("message", "no cause is given")
            raise failure(f"Nova never started {node} ({cause}). Replace it with: batchyard rebuild {node}")
        if _instance(server).state == ("stopped" if on else "running"):
            self._act(instance, _WAKING[server["status"]] if on else {"os-stop": None}, wait_out=_BUSY)

    def terminate(self, instances: Sequence[Instance]) -> None:
        def await_end(instance: Instance) -> None:
            for _ in waits(self.site.boot_timeout):
                if not (found := self._server(instance.id)):
                    return
                if found["status"] == "SOFT_DELETED":  # it would keep its port and volumes for days
                    self._act(instance, {"forceDelete": None}, gone=[404, 409])
                elif found["status"] == "ERROR" and not found.get(_TASK):
                    break
            cause = found.get("fault", {}).get("message", f"it is in the state {found['status']}")
            raise failure(f"Nova has not deleted {instance.labels[NODE]}: {cause}")

        each(instances, lambda one: self.api("compute", "DELETE", f"servers/{one.id}", gone=[404]), _AT_ONCE)
        each(instances, await_end, _AT_ONCE)

    def console_of(self, instance: Instance) -> str:
        with suppress(RefusalError, LostReplyError):  # the latter stands for 501, from a hypervisor that keeps none
            return str(self._act(instance, {"os-getConsoleOutput": {}}, makes=True)["output"] or "")
        return ""

    def _own_images(self, **query: Any) -> list[Any]:
        return self.api.all("image", "images", owner=self.api.project, **query)

    def snapshot(self, instance: Instance, name: str, labels: Labels) -> str:
        name = f"{name}-{uuid.uuid4().hex[:8]}"  # by which it is found after a lost reply

        def ask() -> str:
            if root:
                return self._upload(clone, name)
            action = {"createImage": {"name": name, "metadata": dict(labels)}}
            return str(self._act(instance, action, makes=True, wait_out=_BUSY)["image_id"])

        with ExitStack() as stack:
            if root := self._root_volume(self._standing(instance)):
                clone = stack.enter_context(self._cloned(root, name, instance.labels[OWNER]))
            image = surely(ask, lambda: next((each["id"] for each in self._own_images(name=name)), None))
            with ExitStack() as undo:
                undo.callback(self.delete_snapshot, image)
                for _ in waits(COPY_SECONDS):
                    is_copying = root and self._show(clone)["status"] == "uploading"
                    status = (self._image(image) or {}).get("status", "gone")
                    if status not in ("queued", "saving", "uploading", "importing") or (root and not is_copying):
                        break
                if status != "active":
                    raise BatchyardError(f"the cloud did not make the image {name}: it is {status}")
                set_properties(self.api, image, {"visibility": "private", **labels})
                undo.pop_all()
        return image

    def snapshots(self) -> dict[str, Labels]:
        return {each["id"]: labels_in(each) for each in self._own_images(status="active") if IMAGE in each}

    def delete_snapshot(self, image: str) -> None:
        self.api("image", "DELETE", f"images/{image}", gone=[404])

    def close(self) -> None:
        super().close()
        self.api.close()

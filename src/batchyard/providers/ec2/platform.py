"""EC2's calls on instances, volumes and images."""

import gzip
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from batchyard.model.errors import BatchyardError, InputError
from batchyard.model.schema import GIB, MIB
from batchyard.providers.cloud.things import (
    IMAGE,
    NODE,
    VOLUME,
    Flavour,
    Instance,
    Labels,
    Launch,
    QuotaError,
    Room,
    Volume,
)
from batchyard.providers.ec2.api import RefusalError
from batchyard.providers.ec2.discover import discover
from batchyard.providers.ec2.network import NO_PORT, PAGE, Network
from batchyard.providers.ec2.tags import as_tags, filtering, labels_on, tagged
from batchyard.providers.protocol import Entry
from batchyard.tasks import polls

_IDS_PER_CALL = 200  # the most values that a filter takes
_SNAPSHOT_SECONDS = 3600
_STANDARD = re.compile(r"[acdhimrtz]\d")  # the families that share one quota of cores
_CORE_QUOTA = "L-1216C47A"  # on demand
_NO_INSTANCE, _NO_VOLUME = "InvalidInstanceID.NotFound", "InvalidVolume.NotFound"
_NO_IMAGE = ("InvalidAMIID.NotFound", "InvalidAMIID.Malformed", "InvalidAMIID.Unavailable")


def _instance(thing: Mapping[str, Any]) -> Instance:
    state = thing["State"]["Name"]
    return Instance(
        thing["InstanceId"],
        labels_on(thing),
        "running" if state in ("pending", "running") else "stopped" if state == "stopped" else "changing",
        thing["Placement"]["AvailabilityZone"],
    )


def _volume(thing: Mapping[str, Any]) -> Volume:
    labels, name = labels_on(thing), thing["VolumeId"]
    device = f"/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{name.replace('-', '')}"
    return Volume(name, labels.get(NODE, ""), labels.get(VOLUME, ""), thing["Size"] * GIB, (device,))


class Ec2(Network):
    @classmethod
    def discover(cls, given: Mapping[str, Any]) -> list[Entry]:
        return discover(given)

    def _described(self, **filters: str | Sequence[str]) -> list[Any]:
        return [
            each for group in self._all("describe_instances", "Reservations", **filters) for each in group["Instances"]
        ]

    def identity(self) -> str:
        return f"{self._api('sts', 'get_caller_identity')['Arn']} in {self.site.region}"

    def flavours(self) -> list[Flavour]:
        """Those on Nitro, whose guests find a volume by its id. With none named, plain ones."""
        zone = filtering(location=self._network["AvailabilityZone"])
        offers = self._api.all(
            "ec2",
            "describe_instance_type_offerings",
            "InstanceTypeOfferings",
            LocationType="availability-zone",
            Filters=zone,
        )
        offered, plain = {offer["InstanceType"] for offer in offers}, re.compile(r"[cmr][5-9][ai]?\.\d*x?large")
        names = [
            name for name in offered if name in self.site.flavours or (not self.site.flavours and plain.fullmatch(name))
        ]
        kinds = [
            kind
            for at in range(0, len(names), 100)
            for kind in self._api.all(
                "ec2", "describe_instance_types", "InstanceTypes", InstanceTypes=names[at : at + 100]
            )
            if "x86_64" in kind["ProcessorInfo"]["SupportedArchitectures"] and kind.get("Hypervisor") == "nitro"
        ]
        kinds.sort(key=lambda kind: kind["InstanceType"])
        return [
            Flavour(
                kind["InstanceType"],
                kind["InstanceType"],
                kind["VCpuInfo"]["DefaultVCpus"],
                kind["MemoryInfo"]["SizeInMiB"] * MIB,
            )
            for kind in kinds
        ]

    def room(self) -> Room:
        """With spot nodes there are two quotas of cores, and EC2 says itself which is full."""
        cpus = None
        with suppress(BatchyardError):  # many accounts may not read their quotas
            if not self.site.spot and all(map(_STANDARD.match, self.site.flavours)):
                quota = self._api("service-quotas", "get_service_quota", ServiceCode="ec2", QuotaCode=_CORE_QUOTA)
                running = self._described(instance_state_name=["pending", "running"])
                used = [
                    each.get("CpuOptions", {})
                    for each in running
                    if _STANDARD.match(each["InstanceType"]) and "InstanceLifecycle" not in each
                ]
                cpus = int(quota["Quota"]["Value"]) - sum(
                    cpu.get("CoreCount", 0) * cpu.get("ThreadsPerCore", 1) for cpu in used
                )
        return Room(cpus=cpus)

    def _image(self, image: str) -> Any:
        found = self._call("describe_images", gone=_NO_IMAGE, ImageIds=[image])
        return found["Images"][0] if found and found["Images"] else None

    def image_name(self, image: str) -> str | None:
        found = self._image(image)
        return (
            found.get("Name", image)
            if found and (found["State"], found["Architecture"]) == ("available", "x86_64")
            else None
        )

    def volumes(self, owner: str) -> list[Volume]:
        found = [each for each in self._all("describe_volumes", "Volumes", owner=owner) if VOLUME in labels_on(each)]
        standing = [each for each in found if each["State"] not in ("deleting", "deleted")]
        return [_volume(each) for each in sorted(standing, key=lambda each: each["CreateTime"])]

    def add_volume(self, name: str, size: int, labels: Labels) -> Volume:
        made = self._call(
            "create_volume",
            AvailabilityZone=self._network["AvailabilityZone"],
            Size=size // GIB,
            VolumeType="gp3",
            TagSpecifications=tagged({"Name": name, **labels}, "volume"),
        )
        return _volume(made | {"Tags": as_tags(labels)})

    def _resize(self, volume: str, size: int) -> None:
        self._call("modify_volume", VolumeId=volume, Size=-(-size // GIB))
        for _ in polls(self.site.boot_timeout, 2):
            changes = self._call("describe_volumes_modifications", VolumeIds=[volume])["VolumesModifications"]
            if (state := changes[-1]["ModificationState"]) != "modifying":
                break
        if state in ("modifying", "failed"):
            raise BatchyardError(f"EC2 has not grown {volume}: the change is {state}")

    def resize_volume(self, volume: Volume, size: int) -> None:
        self._resize(volume.id, size)

    def delete_volume(self, volume: Volume) -> None:
        self._call("delete_volume", gone=[_NO_VOLUME], wait_out=["VolumeInUse", "IncorrectState"], VolumeId=volume.id)

    def instances(self, owner: str) -> list[Instance]:
        return [_instance(each) for each in self._described(owner=owner) if each["State"]["Name"] != "terminated"]

    def launch(self, launch: Launch) -> Instance:
        if not (image := self._image(launch.image)):
            raise InputError(f'{self.site.source.at("images")}: {self.site.region} has no image "{launch.image}"')
        root = next(each for each in image["BlockDeviceMappings"] if each["DeviceName"] == image["RootDeviceName"])
        disk = {"VolumeSize": max(-(-launch.disk // GIB), root["Ebs"].get("VolumeSize", 0)), "VolumeType": "gp3"}
        is_spot = self.site.spot and not (launch.volumes or launch.port.public)
        made = self._call(
            "run_instances",
            wait_out=[NO_PORT, "InvalidNetworkInterface.InUse"],
            ClientToken=launch.token,
            ImageId=launch.image,
            InstanceType=launch.flavour.id,
            MinCount=1,
            MaxCount=1,
            UserData=gzip.compress(launch.user_data.encode()),  # EC2 takes 16 kB, and each key is in it twice
            NetworkInterfaces=[{"DeviceIndex": 0, "NetworkInterfaceId": launch.port.id, "DeleteOnTermination": False}],
            BlockDeviceMappings=[{"DeviceName": root["DeviceName"], "Ebs": disk | {"DeleteOnTermination": True}}],
            MetadataOptions={"HttpTokens": "required"},
            TagSpecifications=tagged({"Name": launch.name, **launch.labels}, "instance"),
            **({"InstanceMarketOptions": {"MarketType": "spot"}} if is_spot else {}),
        )
        return _instance(made["Instances"][0] | {"Tags": as_tags(launch.labels)})

    def _describe(self, instance: Instance) -> Any:
        found = self._call("describe_instances", wait_out=[_NO_INSTANCE], InstanceIds=[instance.id])
        return found["Reservations"][0]["Instances"][0] if found["Reservations"] else None

    def complete(self, instance: Instance, volumes: Sequence[Volume]) -> None:
        """A volume that is attached after the launch is not deleted with the instance."""
        for _ in polls(self.site.boot_timeout, 2):
            if (found := self._describe(instance)) and found["State"]["Name"] != "pending":
                break
        if not found or found["State"]["Name"] != "running":
            cause = (found or {}).get("StateReason", {}).get("Message", "it is still pending")
            kind = QuotaError if "LimitExceeded" in cause or "Insufficient" in cause else BatchyardError
            raise kind(f"EC2 did not start {instance.labels[NODE]}: {cause}")
        attached = {each["Ebs"]["VolumeId"]: each["DeviceName"] for each in found["BlockDeviceMappings"]}
        free = (name for letter in "fghijklmnopqrstuvwxyz" if (name := f"/dev/sd{letter}") not in attached.values())
        for volume in (volume for volume in volumes if volume.id not in attached):
            self._call(
                "attach_volume",
                wait_out=["IncorrectState", "VolumeInUse", _NO_VOLUME],
                Device=next(free),
                InstanceId=instance.id,
                VolumeId=volume.id,
            )

    def relabel(self, instance: Instance, labels: Labels) -> None:
        self._call("create_tags", wait_out=[_NO_INSTANCE], Resources=[instance.id], Tags=as_tags(labels))

    def resize_disk(self, instance: Instance, size: int) -> None:
        found = self._describe(instance)
        root = next(each for each in found["BlockDeviceMappings"] if each["DeviceName"] == found["RootDeviceName"])
        if self._call("describe_volumes", VolumeIds=[root["Ebs"]["VolumeId"]])["Volumes"][0]["Size"] * GIB < size:
            self._resize(root["Ebs"]["VolumeId"], size)

    def power(self, instance: Instance, *, on: bool) -> None:
        self._call("start_instances" if on else "stop_instances", InstanceIds=[instance.id])

    def terminate(self, instances: Sequence[Instance]) -> None:
        names = [instance.id for instance in instances]
        batches = [names[at : at + _IDS_PER_CALL] for at in range(0, len(names), _IDS_PER_CALL)]
        for batch in batches:
            self._call("terminate_instances", wait_out=[_NO_INSTANCE], InstanceIds=batch)
        for _ in polls(self.site.boot_timeout, 2):
            states = {each["State"]["Name"] for batch in batches for each in self._described(instance_id=batch)}
            if states <= {"terminated"}:
                return
        raise BatchyardError(f"EC2 has not ended {', '.join(names[:4])} in {self.site.boot_timeout:.0f} s")

    def console_of(self, instance: Instance) -> str:
        with suppress(RefusalError):
            return str(self._call("get_console_output", InstanceId=instance.id, Latest=True).get("Output", ""))
        return ""

    def snapshot(self, instance: Instance, name: str, labels: Labels) -> str:
        tagging = tagged(labels, "image", "snapshot")
        # A killed bake may have left one of this name that is not ready.
        unique = f"{name}-{uuid.uuid4().hex[:8]}"
        image = self._call("create_image", InstanceId=instance.id, Name=unique, TagSpecifications=tagging)["ImageId"]
        for _ in polls(_SNAPSHOT_SECONDS, 5):
            if (state := (self._image(image) or {}).get("State", "pending")) != "pending":
                break
        if state != "available":
            self.delete_snapshot(image)
            raise BatchyardError(f"EC2 did not make the image {name}: it is {state}")
        return str(image)

    def snapshots(self) -> dict[str, Labels]:
        wanted = filtering(tag_key=IMAGE, state="available")
        found = self._api.all("ec2", "describe_images", "Images", Owners=["self"], Filters=wanted, MaxResults=PAGE)
        return {image["ImageId"]: labels_on(image) for image in found}

    def delete_snapshot(self, image: str) -> None:
        if found := self._image(image):
            self._call("deregister_image", gone=_NO_IMAGE, ImageId=image)
            for disk in (each["Ebs"] for each in found["BlockDeviceMappings"] if "SnapshotId" in each.get("Ebs", {})):
                self._call(
                    "delete_snapshot",
                    gone=["InvalidSnapshot.NotFound"],
                    wait_out=["InvalidSnapshot.InUse"],
                    SnapshotId=disk["SnapshotId"],
                )

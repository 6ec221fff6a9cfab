"""libvirt's XML, written and read through ElementTree, so that every value stays text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import PurePosixPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from batchyard.model import layout
from batchyard.model.wiring import Card
from batchyard.providers.libvirt.names import IMAGE
from batchyard.providers.stored import Stored, Tags

_PCI = ("domain", "bus", "slot", "function")
NAMESPACE = "urn:batchyard"
ElementTree.register_namespace("batchyard", NAMESPACE)


@dataclass(frozen=True)
class Hardware:
    kvm: bool
    kernel_arguments: str = ""
    cpu: str = ""  # as XML. With none, the host's own model.
    uncached: bool = False  # libvirt refuses to migrate over shared storage otherwise
    cards: Sequence[Card] = ()  # beyond the first
    gpus: Sequence[str] = ()


@dataclass(frozen=True)
class Files:
    """A machine's files, by their paths on the hypervisor."""

    root: str
    seed: str
    console: str
    volumes: Mapping[str, str]
    kernel: str | None = None
    initrd: str | None = None


@dataclass(frozen=True)
class Definition:
    name: str
    cpus: int
    memory: int
    tags: str | None
    record: str | None
    lock: str | None
    devices: tuple[str, ...] = ()  # the PCI addresses of those that it takes from its host


def _element(tag: str, *content: Element | str | int, **attributes: object) -> Element:
    element = Element(tag, {key.rstrip("_"): str(value) for key, value in attributes.items()})
    for part in content:
        if isinstance(part, Element):
            element.append(part)
        else:
            element.text = str(part)
    return element


def _text(element: Element) -> str:
    return ElementTree.tostring(element, encoding="unicode")


def _disk(path: str, index: int, form: str, serial: str, *more: Element) -> Element:
    letters = "abcdefghijklmnopqrstuvwxyz"
    return _element(
        "disk",
        _element("driver", name="qemu", type=form, discard="unmap"),
        _element("source", file=path),
        _element("target", dev=f"vd{letters[index]}", bus="virtio"),
        _element("serial", serial),
        *more,
        type="file",
        device="disk",
    )


def _interface(mac: str, kind: str, name: str) -> Element:
    e = _element
    parts = e("mac", address=mac), e("source", **{kind: name}), e("model", type="virtio"), e("rom", enabled="no")
    return e("interface", *parts, type=kind)


def _passed_through(address: str) -> Element:
    """libvirt takes it from the host's driver, and gives it back."""
    parts = {key: f"0x{part}" for key, part in zip(_PCI, re.split("[:.]", address), strict=True)}
    return _element(
        "hostdev", _element("source", _element("address", **parts)), mode="subsystem", type="pci", managed="yes"
    )


def domain(name: str, tags: Tags, files: Files, plug: tuple[str, str], hardware: Hardware) -> str:
    """`plug` is "network" or "bridge", and its name."""
    e = _element
    system = e("os", e("type", "hvm", arch="x86_64", machine="pc"))
    firmware = []
    if files.kernel and files.initrd:
        # On a busy host with no KVM, the kernel's check of its timer may fail, and it then panics.
        arguments = f"root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 no_timer_check {hardware.kernel_arguments}"
        system.extend([e("kernel", files.kernel), e("initrd", files.initrd), e("cmdline", arguments.strip())])
    else:
        # This serial number pins cloud-init to the seed disk, so that it asks no metadata service.
        system.extend([e("boot", dev="hd"), e("smbios", mode="sysinfo")])
        firmware.append(e("sysinfo", e("system", e("entry", "ds=nocloud", name="serial")), type="smbios"))
    # Nehalem is the least that x86-64-v2 systems boot on; QEMU's default is less.
    cpu = e("cpu", mode="host-model") if hardware.kvm else e("cpu", e("model", "Nehalem"), mode="custom", check="none")
    if hardware.kvm and hardware.cpu:
        cpu = ElementTree.fromstring(hardware.cpu)
    devices = e(
        "devices",
        _disk(files.root, 0, "qcow2", "root"),
        _disk(files.seed, 1, "raw", "seed", e("readonly")),
        *(_disk(path, index, "qcow2", f"by-{volume}") for index, (volume, path) in enumerate(files.volumes.items(), 2)),
        _interface(layout.mac_address(tags.address), *plug),
        *(_interface(card.mac, "bridge", card.bridge) for card in hardware.cards),
        *map(_passed_through, hardware.gpus),
        e("serial", e("source", path=files.console, append="on"), type="file"),
        e("rng", e("backend", "/dev/urandom", model="random"), model="virtio"),
        e("controller", type="usb", model="none"),
        e("memballoon", model="none"),
    )
    for driver in devices.iterfind("disk/driver") if hardware.uncached else ():
        driver.set("cache", "none")
    return _text(
        e(
            "domain",
            e("name", name),
            e("metadata", e(f"{{{NAMESPACE}}}machine", tags.model_dump_json())),
            e("memory", tags.memory, unit="bytes"),
            e("vcpu", tags.cpus),
            *firmware,
            system,
            e("features", e("acpi"), e("apic")),
            cpu,
            devices,
            type="kvm" if hardware.kvm else "qemu",
        )
    )


def note(kind: str, stored: Stored) -> str:
    """For `setMetadata`, which adds the namespace."""
    return _text(_element(kind, stored.model_dump_json()))


def note_domain(name: str, kind: str, record: Stored) -> str:
    """A domain that never starts: libvirt has no other place for a few notes."""
    e = _element
    return _text(
        e(
            "domain",
            e("name", name),
            e("uuid", record.cluster_id),
            e("description", f"batchyard's notes on the cluster {record.cluster}. Do not start or delete it."),
            e("metadata", e(f"{{{NAMESPACE}}}{kind}", record.model_dump_json())),
            e("memory", 1, unit="MiB"),
            e("os", e("type", "hvm", arch="x86_64")),
            type="qemu",
        )
    )


def parse_domain(text: str) -> Definition:
    root = ElementTree.fromstring(text)
    return Definition(
        name=root.findtext("name", ""),
        cpus=int(root.findtext("vcpu", "1")),
        memory=int(root.findtext("memory", "0")) * 1024,  # libvirt always answers in KiB
        tags=root.findtext(f"metadata/{{{NAMESPACE}}}machine"),
        record=root.findtext(f"metadata/{{{NAMESPACE}}}cluster"),
        lock=root.findtext(f"metadata/{{{NAMESPACE}}}lock"),
        devices=tuple(
            "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(address.get(key, "0"), 0) for key in _PCI))
            for address in root.iterfind("devices/hostdev[@type='pci']/source/address")
        ),
    )


def _path_holders(root: Element) -> Iterator[tuple[Element, str | None]]:
    """Each element that names a file, with its attribute that does so, or None for its text."""
    yield from ((source, "file") for source in root.iterfind("devices/disk//source[@file]"))
    yield from ((source, "path") for source in root.iterfind("devices/*[@type='file']/source[@path]"))
    yield from ((part, None) for name in ("kernel", "initrd") for part in root.iterfind(f"os/{name}"))


def paths(text: str) -> list[str]:
    return [(part.get(key) if key else part.text) or "" for part, key in _path_holders(ElementTree.fromstring(text))]


def image_files(text: str) -> list[str]:
    """Of a running domain: the disk under its own, and then its kernel and initrd if it has them."""
    return [name for path in paths(text) if (name := PurePosixPath(path).name).startswith(IMAGE)]


def moved(text: str, folder: PurePosixPath) -> str:
    """The definition with all its files in another folder."""
    root = ElementTree.fromstring(text)
    for part, key in _path_holders(root):
        path = str(folder / PurePosixPath((part.get(key) if key else part.text) or "").name)
        if key:
            part.set(key, path)
        else:
            part.text = path
    return _text(root)


def guest_cpu(domain_capabilities: str) -> str | None:
    """The host's model, in the form that a baseline takes."""
    mode = ElementTree.fromstring(domain_capabilities).find("cpu/mode[@name='host-model'][@supported='yes']")
    parts = [] if mode is None else [part for part in mode if part.tag in ("model", "vendor", "feature")]
    return _text(_element("cpu", *parts, mode="custom", match="exact")) if parts else None


def cpu_name(cpu: str) -> str:
    return ElementTree.fromstring(cpu).findtext("model", "")


def kvm_host_cpu(capabilities: str) -> str | None:
    """The host's CPU, if libvirt offers KVM on it."""
    root = ElementTree.fromstring(capabilities)
    cpu, kvm = root.find("host/cpu"), root.find("guest/arch[@name='x86_64']/domain[@type='kvm']")
    return None if cpu is None or kvm is None else _text(cpu)


def can_virtualise(expanded_cpu: str) -> bool:
    return any(
        feature.get("name") in ("vmx", "svm") for feature in ElementTree.fromstring(expanded_cpu).iter("feature")
    )


def network(name: str, uuid: str, subnet: IPv4Network, forward: str | None, mtu: int | None = None) -> str:
    """Addresses are fixed, so there is no DHCP. Behind NAT, libvirt's dnsmasq answers for outside names.

    `forward` is libvirt's mode. With none, the network is isolated.
    """
    e = _element
    return _text(
        e(
            "network",
            e("name", name),
            e("uuid", uuid),
            *([e("forward", mode=forward)] if forward else []),
            *([e("dns", enable="no")] if forward != "nat" else []),
            *([e("mtu", size=mtu)] if mtu else []),
            e("bridge", stp="off", delay=0),
            e("ip", address=layout.router(subnet), prefix=subnet.prefixlen),
        )
    )


def pool(name: str, folder: str) -> str:
    return _text(_element("pool", _element("name", name), _element("target", _element("path", folder)), type="dir"))


def volume(name: str, size: int, form: str, owner: tuple[int, int] | None, backing: str | None = None) -> str:
    e = _element
    permissions = e("permissions", e("mode", "0600"), *([e("owner", owner[0]), e("group", owner[1])] if owner else []))
    return _text(
        e(
            "volume",
            e("name", name),
            e("capacity", size, unit="bytes"),
            e("allocation", 0),
            e("target", e("format", type=form), permissions, *([e("compat", "1.1")] if form == "qcow2" else [])),
            *([e("backingStore", e("path", backing), e("format", type="qcow2"))] if backing else []),
        )
    )

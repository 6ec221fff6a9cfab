"""What a project can use, and a new site file from that."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from batchyard.model.errors import listed
from batchyard.model.schema import MIB, shown_size
from batchyard.providers.cloud.things import SSH_FROM, NoCredentialsError
from batchyard.providers.openstack.api import Api
from batchyard.providers.protocol import Entry, undiscovered

_SPECIAL = ("pci_passthrough:", "resources", "accel:")  # GPUs and bare metal
_SYSTEMS = {
    "debian-12": r"debian\D{0,12}12(?!\d)|bookworm",
    "debian-13": r"debian\D{0,12}13(?!\d)|trixie",
    "el-9": r"(rocky|alma|rhel|centos)\D{0,16}9(?!\d)",
}


def usable_flavours(api: Api, named: Collection[str] = ()) -> list[Any]:
    """Those with special hardware only if they are named. Among equals, the largest disk is first."""
    found = [
        each
        for each in api.all("compute", "flavors/detail")
        if each["name"] in named or not any(key.startswith(_SPECIAL) for key in each.get("extra_specs", ()))
    ]
    return sorted(found, key=lambda each: (each["vcpus"], each["ram"], -each["disk"], each["name"]))


def _images(api: Api) -> dict[str, dict[str, str]]:
    def about(image: Any) -> str:
        return f"{image.get('os_distro', '')} {image.get('os_version', '')}; {image['name']}".lower()

    found, images = {}, api.all("image", "images", status="active")
    for system, pattern in _SYSTEMS.items():
        fitting = [
            each
            for each in images
            if re.search(pattern, about(each))
            and not re.search("arm64|aarch64|batchyard", f"{about(each)} {each.get('architecture')}")
        ]
        # One that is not public is likelier to be somebody's snapshot.
        if best := max(fitting, key=lambda each: (each["visibility"] == "public", each["created_at"]), default=None):
            found[system] = {"id": best["id"], "os": system}
    return found


def discover(given: Mapping[str, Any]) -> list[Entry]:
    api = Api(given.get("cloud"), given.get("region"), 10)
    networks, subnets, flavours, images = dict[str, Any](), list[Any](), list[Any](), None
    heading = []
    try:
        networks = {each["id"]: each for each in api.all("network", "networks")}
        subnets = [each for each in api.all("network", "subnets", ip_version=4) if each["network_id"] in networks]
        flavours, images = usable_flavours(api), _images(api)
    except NoCredentialsError as error:
        if given.get("cloud"):
            raise
        heading = [undiscovered(error)]
    finally:
        api.close()
    external = {key: each["name"] for key, each in networks.items() if each.get("router:external")}
    subnets.sort(key=lambda each: (each["network_id"] in external, each["project_id"] != api.project, each["cidr"]))
    names = [networks[each["network_id"]]["name"] for each in subnets]
    choices = {
        name if name and names.count(name) == 1 else each["id"]: each for name, each in zip(names, subnets, strict=True)
    }
    network = given.get("network") or next(iter(choices), None)
    servers = [each for each in choices.get(network, {}).get("dns_nameservers", ()) if "." in each]
    shown = listed((f"{name} ({each['cidr']})" for name, each in choices.items()), 8)
    sizes = listed(f"{each['name']} ({each['vcpus']}, {shown_size(each['ram'] * MIB)})" for each in flavours)
    return [
        *heading,
        Entry("cloud", api.cloud, "Its entry in clouds.yaml. With none, the OS_* variables count.", "mycloud"),
        Entry("network", network, f"A network or one of its subnets. Found: {shown or 'none'}", "private"),
        Entry(
            "external_network",
            None,
            f"For the head's floating address; else that of the router. Found: {listed(external.values()) or 'none'}",
            next(iter(external.values()), "public"),
        ),
        SSH_FROM,
        Entry("images", images or None, "Any that run cloud-init", {"debian-12": {"id": "its id", "os": "debian-12"}}),
        *([Entry("image", next(iter(images)))] if images and "debian-12" not in images else []),
        Entry(
            "flavours",
            None,
            f"Else the smallest that fits a pool. Found, with cores and memory: {sizes or 'none'}",
            [each["name"] for each in flavours[:2]] or ["m1.large"],
        ),
        Entry(
            "attributes",
            {"names": {"forwarders": servers}} if servers else None,
            "The DNS servers for names outside the cluster. With none, no such name resolves.",
            {"names": {"forwarders": ["192.0.2.53"]}},
        ),
    ]

"""A new site file for OpenNebula, from what the account may use."""

import re
from collections.abc import Mapping
from ipaddress import IPv4Network
from typing import Any
from xml.etree.ElementTree import Element

from batchyard.model.errors import listed
from batchyard.model.system import SYSTEMS
from batchyard.providers.cloud.things import SSH_FROM, NoCredentialsError
from batchyard.providers.opennebula import ranges
from batchyard.providers.opennebula.api import ALL, Api, pick
from batchyard.providers.opennebula.images import can_boot, image_datastores
from batchyard.providers.opennebula.templates import labels_on, number, text
from batchyard.providers.protocol import Entry, undiscovered

_FAMILIES = {"el": "alma|rocky|rhel"}
_INNER = [IPv4Network(block) for block in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")]


def _is_inner(network: Element) -> bool:
    return any(ranges.subnet_of(network).subnet_of(block) for block in _INNER)


def _found(things: list[Element]) -> str:
    def shown(thing: Element) -> str:
        subnet = f", {ranges.subnet_of(thing)}" if thing.tag == "VNET" else ""
        return f"{number(thing)} ({text(thing, 'NAME')}{subnet})"

    return f"Found: {listed(map(shown, things), 8) or 'none'}"


def _first(things: list[Element]) -> int | None:
    return number(things[0]) if things else None


def _by_system(images: list[Element]) -> dict[str, dict[str, object]]:
    """Only the name tells the system. The newest of each is taken."""
    found: dict[str, dict[str, object]] = {}
    for system in SYSTEMS:
        family, _, version = system.rpartition("-")
        form = re.compile(rf"\b({_FAMILIES.get(family, family)})(.?linux)?\W?{re.escape(version)}(?!\d)", re.IGNORECASE)
        if fitting := [image for image in images if form.search(text(image, "NAME").replace("_", "-"))]:
            found[system] = {"id": number(fitting[-1]), "os": system}
    return found


def discover(given: Mapping[str, Any]) -> list[Entry]:
    api, url = Api(given.get("url"), 10), None
    networks, datastores, images, trusted = list[Element](), list[Element](), list[Element](), list[Element]()
    heading = []
    try:
        url, user = api.url, number(api("user.info", -1))
        networks = [each for each in api.pool("vnpool.info", whose=ALL) if not ranges.unfit(each)]
        datastores = sorted(image_datastores(api), key=lambda each: -number(each, "FREE_MB"))
        images = [each for each in api.pool("imagepool.info", whose=ALL) if can_boot(each) and not labels_on(each)]
        trusted = [each for each in images if number(each, "UID") in (0, user)]  # any user may share an image
    except NoCredentialsError as error:
        if given:
            raise
        heading = [undiscovered(error)]
    networks.sort(key=lambda each: (bool(ranges.unfiltering_driver(each)), not _is_inner(each)))
    own = [pick(networks, "network", given["network"], "network")] if url and "network" in given else networks[:1]
    outer = [each for each in networks if not _is_inner(each) and each not in own]
    dns = [word for each in own for word in ranges.setting(each, "DNS").split() if re.fullmatch(r"[\d.]+", word)]
    systems, example = _by_system(trusted), {"debian-12": {"id": 0, "os": "debian-12"}}
    return [
        *heading,
        Entry("url", url, "Else ONE_XMLRPC. The login is in ONE_AUTH or ~/.one/one_auth", "https://one.example/RPC2"),
        Entry("network", _first(own), f"By id or name. Each node reserves an address in it. {_found(networks)}", 0),
        Entry("public_network", _first(outer), f"For a second address of the head's. {_found(outer)}", 1),
        Entry("dns", dns[0] if dns else None, "Answers for names outside the cluster", "192.0.2.53"),
        Entry("datastore", _first(datastores), f"For volumes. {_found(datastores)}", 1),
        SSH_FROM,
        Entry("images", systems or None, f"They must run cloud-init, not one-context. {_found(images)}", example),
        Entry("image", next(iter(systems), None), "For pools that name none", "debian-12"),
        Entry("template", None, "More attributes for each machine", {"CPU_MODEL": {"MODEL": "host-passthrough"}}),
    ]

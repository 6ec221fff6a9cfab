"""What a virtual network says of its addresses."""

from ipaddress import IPv4Network
from xml.etree.ElementTree import Element

from batchyard.providers.opennebula.templates import number, text

# The other drivers, such as bridge and ovswitch, accept security groups and ignore them.
_FILTERING = ("fw", "802.1Q", "vxlan", "elastic", "nodeport")
_CONTEXT = {"GATEWAY": "GATEWAY", "DNS": "DNS", "SEARCH_DOMAIN": "SEARCH_DOMAIN", "MTU": "GUEST_MTU"}


def ranges(network: Element) -> list[Element]:
    return [each for each in network.findall("AR_POOL/AR") if text(each, "IP")]


def setting(network: Element, key: str, span: Element | None = None) -> str:
    return text(ranges(network)[0] if span is None else span, key) or text(network, f"TEMPLATE/{key}")


def subnet_of(network: Element, span: Element | None = None) -> IPv4Network:
    """Of its first range, unless one is given. With no mask, cloud-init takes 24 bits."""
    address, mask = setting(network, "IP", span), setting(network, "NETWORK_MASK", span) or "24"
    return IPv4Network(f"{address}/{mask.lstrip('/')}", strict=False)


def free_in(network: Element, subnet: IPv4Network | None) -> dict[int, int]:
    """How many addresses each range has left. It needs the network's own info: a pool does not count them."""
    fitting = [each for each in ranges(network) if subnet in (None, subnet_of(network, each))]
    return {number(each, "AR_ID"): number(each, "SIZE") - number(each, "USED_LEASES") for each in fitting}


def unfiltering_driver(network: Element) -> str:
    drivers = (text(each, "VN_MAD") or text(network, "VN_MAD") for each in ranges(network))
    return next((driver for driver in drivers if driver not in _FILTERING), "")


def unfit(network: Element) -> str:
    """Why no addresses can be reserved from it, if so."""
    if text(network, "PARENT_NETWORK_ID"):
        return f"is a reservation, which cannot be divided; name its parent, {text(network, 'PARENT_NETWORK_ID')}"
    try:
        return "" if [subnet_of(network, each) for each in ranges(network)] else "has no IPv4 addresses"
    except ValueError:
        return "has a NETWORK_MASK that is not valid"


def context(reservation: Element, index: int, *, routes: bool) -> dict[str, str]:
    """For cloud-init. oned's own would give a machine with two interfaces two default routes."""
    values = {key: setting(reservation, key) for key in ("MAC", "IP")} | {"MASK": str(subnet_of(reservation).netmask)}
    values |= {key: setting(reservation, source) for key, source in _CONTEXT.items() if routes or key != "GATEWAY"}
    return {f"ETH{index}_{key}": value for key, value in values.items() if value}

"""What existing machines cost in round trips. Their record is kept in a dict here."""

from ipaddress import IPv4Network

from batchyard.model.sites.static import StaticSite
from batchyard.providers.protocol import Image, Means, Shape
from batchyard.providers.seed import Seed
from batchyard.providers.static.provider import Static
from batchyard.providers.stored import Record
from batchyard.ssh.keys import Login
from batchyard.tasks import each, pause

SUBNET = IPv4Network("127.0.9.0/24")
NODES = {f"node-{number}": str(SUBNET[number]) for number in range(1, 41)}


def test_machines_that_change_together_share_a_write_and_none_is_lost(monkeypatch):
    provider = Static("demo", StaticSite(provider="static", subnet=SUBNET, machines=NODES), Means(None, Login(None)))
    record, written = Record(cluster="demo", cluster_id="id", head="node-1", subnet=SUBNET), []
    tags = {node: Seed(record, Shape(node, at, 1, 1, 1), []).tags(Image("any", ())) for node, at in NODES.items()}

    def store(record):
        pause(0.01)
        written.append(record)
        return record

    monkeypatch.setattr(provider._notes, "store", store)
    monkeypatch.setattr(provider._notes, "record", lambda: record.model_copy(update={"borrowed": tags}))
    monkeypatch.setattr(provider, "_answers", lambda address: knocks.append(address) or True)
    knocks = []
    assert provider.observe() == provider.observe() and sorted(knocks) == sorted(NODES.values())

    def forget(node):
        provider.destroy([node])
        assert node not in written[-1].borrowed

    each(list(NODES)[1:], forget)
    assert len(written) == 2 and written[-1].borrowed.keys() == {"node-1"}

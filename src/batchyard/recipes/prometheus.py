"""Prometheus: an exporter on each node, their list on the head, and a server for a site that has none."""

import json

from pydantic import Field

from batchyard.model.checks import Listening, Page, Port, Succeeds
from batchyard.model.errors import InputError
from batchyard.model.layout import Networks, pool_of
from batchyard.model.recipe import Attributes, Yields, recipe
from batchyard.model.resources import Directory, File, Package, Service, Template
from batchyard.model.schema import MIB, Duration, Size
from batchyard.model.view import DATA, NodeView
from batchyard.recipes.volumes import needs_volume

EXPORTER_PORT, TARGETS_PORT, SERVER_PORT = 9100, 9099, 9090


class Settings(Attributes):
    scrapers: Networks = Field(default=(), description="The site's own Prometheus servers. They reach the exporters.")
    interval: Duration = Field(default="30s", ge=1, description="Between two scrapes by the role `prometheus`.")  # type: ignore[assignment]
    keep: Size = Field(default="2G", description="The most history that this role keeps.")  # type: ignore[assignment]


def _answers(port: int, path: str, text: str) -> str:
    ask = rf'exec 3<>/dev/tcp/127.0.0.1/{port}; printf "GET {path} HTTP/1.0\r\n\r\n" >&3; grep -c {text} <&3'
    return f"timeout 60 bash -c '{ask}'"


def _unit(name: str, description: str, command: str) -> Template:
    return Template(
        f"/etc/systemd/system/{name}.service", "prometheus/daemon.service.j2", description=description, command=command
    )


@recipe("prometheus.exporter", Settings)
def exporter(node: NodeView, settings: Settings) -> Yields:
    name = "prometheus-node-exporter"
    unit = _unit(name, "The node's metrics", f"{name} --web.listen-address=:{EXPORTER_PORT}")
    yield from (Package(debian=name, el="node-exporter"), unit, Service(name, restart_on=[unit]))
    yield from (Listening(EXPORTER_PORT), Port(EXPORTER_PORT, guests=settings.scrapers, purpose="Prometheus's scrapes"))
    yield Succeeds("its exporter gives metrics", _answers(EXPORTER_PORT, "/metrics", "^node_load1"))


@recipe("prometheus.targets", Settings)
def targets(node: NodeView, settings: Settings) -> Yields:
    """In the form that both `http_sd_configs` and `file_sd_configs` take."""
    if not (node.is_head and node.cluster.pools(recipe="prometheus.exporter")):
        return
    groups = [
        {
            "targets": [f"{peer.address}:{EXPORTER_PORT}"],
            "labels": {"cluster": node.cluster.name, "pool": pool_of(peer.name), "instance": peer.name},
        }
        for peer in node.cluster.all(recipe="prometheus.exporter")
    ]
    listing = File("/etc/batchyard/targets.json", json.dumps(groups, indent=1) + "\n", phase="join")
    socket = Template("/etc/systemd/system/batchyard-targets.socket", "prometheus/targets.socket.j2", port=TARGETS_PORT)
    yield Template("/etc/systemd/system/batchyard-targets@.service", "prometheus/targets.service.j2", file=listing.name)
    yield from (listing, socket, Service("batchyard-targets.socket", restart_on=[socket]), Listening(TARGETS_PORT))
    yield Port(TARGETS_PORT, guests=settings.scrapers, purpose="Prometheus's list of targets")


@recipe("prometheus.server", Settings)
def server(node: NodeView, settings: Settings) -> Yields:
    if not node.cluster.pools(recipe="prometheus.exporter"):
        raise InputError('no pool has the role "node_exporter", so there is nothing to scrape')
    folder = f"{DATA}/prometheus" if node.is_head else "/var/lib/prometheus/history"
    config = Template(
        "/etc/prometheus/batchyard.yml",
        "prometheus/prometheus.yml.j2",
        url=f"http://{node.cluster.head.address}:{TARGETS_PORT}/",
        seconds=round(settings.interval),
    )
    options = (
        f"--config.file={config.name} --web.listen-address=127.0.0.1:{SERVER_PORT} --storage.tsdb.path={folder} "
        f"--storage.tsdb.retention.size={settings.keep // MIB}MB --storage.tsdb.retention.time=1y"
    )
    unit = _unit("prometheus", "Collects the nodes' metrics", f"prometheus {options}")
    yield from (Package(debian="prometheus", el="golang-github-prometheus"), config, unit)
    yield Directory(folder, owner="prometheus", group="prometheus", recursive=True)
    if node.is_head:
        yield needs_volume("prometheus")
    yield from (Service("prometheus", restart_on=[config, unit]), Listening(SERVER_PORT, local=True))
    yield Page("Prometheus", SERVER_PORT, "/")
    yield Succeeds("Prometheus is ready", _answers(SERVER_PORT, "/-/ready", "Ready"))

"""Debian 12's Keystone, Placement, Glance, Neutron, Cinder and Nova on loopback, with the drivers of their own tests.

The packages are unpacked into a folder, not installed.
"""

import os
import socket
import sqlite3
import subprocess
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import requests

from batchyard.tasks import each, polls

KINDS = {"placement": "placement", "glance": "image", "neutron": "network", "cinder": "volumev3", "nova": "compute"}
PATHS = {"keystone": "/v3", "cinder": "/v3/%(project_id)s", "nova": "/v2.1"}
HOST = "host-ovs-filter-active"  # Neutron's test driver binds the ports of a host with this name


def unpack(folder):
    def run(*command):
        subprocess.run(command, cwd=folder / "debs", check=True, stdout=subprocess.DEVNULL)

    (folder / "debs/partial").mkdir(parents=True)
    (folder / "lists/partial").mkdir(parents=True)
    places = [f"Dir::State::lists={folder}/lists", f"Dir::Cache={folder}", f"Dir::Cache::archives={folder}/debs"]
    options = [*places, "Debug::NoLocking=1", "APT::Sandbox::User=root"]
    apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
    packages = [f"python3-{name}" for name in ("keystone", *KINDS)]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
    run(*apt, "download", *(f"{name}-common" for name in ("glance", "neutron", "cinder", "nova")))
    each(sorted(folder.glob("debs/*.deb")), lambda package: run("dpkg", "-x", package, folder / "root"), 2)
    return folder / "root"


def settings(name, folder, root, urls):
    def database(file):
        with closing(sqlite3.connect(folder / f"{file}.db")) as made:
            made.execute("pragma journal_mode=wal")
        return {"connection": f"sqlite:///{folder}/{file}.db", "sqlite_synchronous": False}

    admin = {"auth_type": "password", "auth_url": urls["keystone"], "username": "admin", "password": "admin"}
    admin |= {"project_name": "admin", "user_domain_id": "default", "project_domain_id": "default"}
    paste = f"{root}/usr/share/{name}-common/{'glance-' * (name == 'glance')}api-paste.ini"
    # The default address comes from a look at the route to the internet.
    plain = {"transport_url": "fake:/", "state_path": folder, "my_ip": "127.0.0.1", "api_paste_config": paste}
    shared = {
        "DEFAULT": plain,
        "database": database(name),
        "keystone_authtoken": admin | {"www_authenticate_uri": urls["keystone"]},
        "oslo_concurrency": {"lock_path": folder},
    }
    own = {
        "keystone": {
            "fernet_tokens": {"key_repository": folder / "keys"},
            "fernet_receipts": {"key_repository": folder / "keys"},
            "cache": {"enabled": True, "backend": "oslo_cache.dict"},
            "identity": {"password_hash_rounds": 4},
        },
        "placement": {"placement_database": shared["database"] | {"sync_on_startup": True}},
        "glance": {
            "DEFAULT": plain | {"api_limit_max": 2},
            "paste_deploy": {"flavor": "keystone", "config_file": paste},
            "glance_store": {"stores": "file", "filesystem_store_datadir": folder / "images"},
        },
        "neutron": {
            "DEFAULT": plain
            | {"core_plugin": "ml2", "service_plugins": "router", "pagination_max_limit": 2}
            | {"notify_nova_on_port_status_changes": False, "notify_nova_on_port_data_changes": False},
            "ml2": {"mechanism_drivers": "test", "extension_drivers": "port_security", "type_drivers": "local"}
            | {"tenant_network_types": "local"},
        },
        "cinder": {
            "DEFAULT": plain
            | {"osapi_max_limit": 2, "enabled_backends": "fake", "glance_api_servers": urls["glance"]}
            | {
                "image_conversion_dir": folder,
                "verify_glance_signatures": "disabled",
                "scheduler_driver_init_wait_time": 1,
            },
            "fake": {"volume_driver": "cinder.tests.fake_driver.FakeLoggingVolumeDriver", "target_helper": "fake"},
            "nova": admin,
        },
        "nova": {
            "DEFAULT": plain
            | {"host": HOST, "compute_driver": "fake.FakeDriver", "block_device_allocate_retries_interval": 1},
            "api": {"max_limit": 2},
            "api_database": database("nova-api"),
            "wsgi": {"api_paste_config": paste},
            "placement": admin,
            "neutron": admin,
            "cinder": admin,
            "service_user": admin | {"send_service_user_token": True},
        },
    }
    return "".join(
        f"[{section}]\n" + "".join(f"{key} = {value}\n" for key, value in values.items())
        for section, values in (shared | own[name]).items()
    )


class Debian:
    """It has what `openstack_standin.StandIn` has at first, and a user with no more than the role of a member."""

    def __init__(self, folder, root):
        self.folder, self.root, self._daemons = folder, root, {}
        with ExitStack() as stack:
            taken = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in ("keystone", *KINDS)}
            self._ports = {name: each.getsockname()[1] for name, each in taken.items()}
        self.urls = {name: f"http://127.0.0.1:{port}{PATHS.get(name, '')}" for name, port in self._ports.items()}
        self.auth_url, self._token = self.urls["keystone"], ""

    def _start(self, name):
        (self.folder / f"{name}.conf").write_text(settings(name, self.folder, self.root, self.urls))
        packages = self.root / "usr/lib/python3/dist-packages"
        script = Path(__file__).with_name("openstack_daemon.py")
        with (self.folder / f"{name}.log").open("w") as log:
            self._daemons[name] = subprocess.Popen(
                ["/usr/bin/python3", script, name, str(self._ports[name]), self.folder, packages],
                env={"PATH": os.defpath, "HOME": str(self.folder), "EVENTLET_NO_GREENDNS": "yes"}
                | {"LD_LIBRARY_PATH": ":".join(map(str, self.root.glob("usr/lib/*-linux-gnu")))},
                stdout=log,
                stderr=log,
            )

    def _await(self, name):
        for _ in polls(180, 0.3):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._ports[name])) == 0:
                    return
            if self._daemons[name].poll() is not None:
                break
        raise AssertionError(f"{name} did not start:\n{(self.folder / f'{name}.log').read_text()[-3000:]}")

    def admin(self, name, method, path, body=None, **more):
        headers = {"X-Auth-Token": self._token, "Content-Type": "application/octet-stream" if more else None}
        url = self.urls[name].replace("%(project_id)s", getattr(self, "_admins", ""))
        reply = requests.request(method, f"{url}/{path}", json=body, headers=headers, timeout=60, **more)
        assert reply.ok, reply.text
        self._token = reply.headers.get("X-Subject-Token", self._token)
        return reply.json() if reply.content else None

    def _add(self, name, kind, /, **fields):
        path = f"{'v2.0/' * (name == 'neutron')}{kind}s"
        return self.admin(name, "POST", path, {kind: fields})[kind]["id"]

    def _enrol(self):
        admin = {"name": "admin", "domain": {"id": "default"}}
        identity = {"methods": ["password"], "password": {"user": admin | {"password": "admin"}}}
        token = self.admin(
            "keystone", "POST", "auth/tokens", {"auth": {"identity": identity, "scope": {"project": admin}}}
        )
        self._admins = token["token"]["project"]["id"]
        for name, kind in KINDS.items():
            service = self._add("keystone", "service", type=kind, name=f"{name}v3" if name == "cinder" else name)
            for interface in ("public", "internal"):
                self._add(
                    "keystone",
                    "endpoint",
                    service_id=service,
                    interface=interface,
                    url=self.urls[name],
                    region_id="one",
                )
        self.project = self._add("keystone", "project", name="physics", domain_id="default")
        user = self._add("keystone", "user", name="ada", password="secret", domain_id="default")
        member = self.admin("keystone", "GET", "roles?name=member")["roles"][0]["id"]
        self.admin("keystone", "PUT", f"projects/{self.project}/users/{user}/roles/{member}")
        # Cinder lets only a service end an attachment.
        service = self._add("keystone", "role", name="service")
        self.admin("keystone", "PUT", f"projects/{self._admins}/users/{token['token']['user']['id']}/roles/{service}")

    def _furnish(self):
        ours = {"project_id": self.project}
        outside = self._add("neutron", "network", name="outside", **{"router:external": True})
        self._add("neutron", "subnet", network_id=outside, cidr="203.0.113.0/24", ip_version=4)
        inside = self._add("neutron", "network", name="inside", **ours)
        subnet = self._add(
            "neutron",
            "subnet",
            name="inside-4",
            network_id=inside,
            cidr="10.7.0.0/24",
            dns_nameservers=["10.7.0.53"],
            ip_version=4,
            **ours,
        )
        router = self._add("neutron", "router", external_gateway_info={"network_id": outside}, **ours)
        self.admin("neutron", "PUT", f"v2.0/routers/{router}/add_router_interface", {"subnet_id": subnet})
        for name, cpus, memory, disk in (("small", 1, 1024, 20), ("diskless", 2, 4096, 0), ("large", 8, 16384, 5)):
            self._add("nova", "flavor", name=name, vcpus=cpus, ram=memory, disk=disk)
        image = {"name": "Debian 12", "visibility": "public", "disk_format": "raw", "container_format": "bare"}
        self.image = self.admin("glance", "POST", "v2/images", image)["id"]
        self.admin("glance", "PUT", f"v2/images/{self.image}/file", data=bytes(1024))

    def limit(self, what, most):
        if what in ("port", "floatingip"):
            self.admin("neutron", "PUT", f"v2.0/quotas/{self.project}", {"quota": {what: most}})
        else:
            service = "cinder" if what == "gigabytes" else "nova"
            self.admin(service, "PUT", f"os-quota-sets/{self.project}", {"quota_set": {what: most}})

    def close_hosts(self, closed):
        for host in self.admin("nova", "GET", "os-services?binary=nova-compute")["services"]:
            body = {"host": host["host"], "binary": host["binary"]}
            self.admin("nova", "PUT", f"os-services/{'disable' if closed else 'enable'}", body)

    @contextmanager
    def running(self):
        try:
            for name in ("keystone", "placement", "glance", "neutron", "cinder"):
                self._start(name)
            self._await("keystone")
            self._enrol()
            self._await("placement")
            self._start("nova")
            for name in KINDS:
                self._await(name)
            self._furnish()
            yield self
        finally:
            for daemon in self._daemons.values():
                daemon.kill()
                daemon.wait()

"""One of Debian's OpenStack services, with all its parts in one process, so that it needs no message broker.

Debian's Python runs this, as: openstack_daemon.py SERVICE PORT FOLDER PACKAGES
"""

import os
import site
import sqlite3
import sys
from importlib import import_module

SERVICE, PORT, FOLDER, PACKAGES = sys.argv[1:]
sys.path[0] = PACKAGES
site.addsitedir(PACKAGES)
sys.argv[1:] = ["--config-file", f"{FOLDER}/{SERVICE}.conf"]


def manage(module, *words):
    """A service's own command for its database. Each parses the global options, so each needs a process."""
    if not (child := os.fork()):
        sys.argv += words
        sys.exit(import_module(module).main())
    assert os.waitpid(child, 0)[1] == 0, words


def in_turn(app):
    """SQLite has one writer at a time."""
    from eventlet.semaphore import Semaphore

    turn = Semaphore()

    def serve(environ, start):
        with turn:
            return list(app(environ, start))

    return serve


def keystone():
    from keystone.server import wsgi

    url, owner = f"http://127.0.0.1:{PORT}/v3", ["--keystone-user", "0", "--keystone-group", "0"]
    manage("keystone.cmd.manage", "db_sync")
    manage("keystone.cmd.manage", "fernet_setup", *owner)
    first = ["--bootstrap-password", "admin", "--bootstrap-region-id", "one", "--bootstrap-public-url", url]
    manage("keystone.cmd.manage", "bootstrap", *first, "--bootstrap-internal-url", url)
    return in_turn(wsgi.initialize_public_application())


def placement():
    from placement import wsgi

    os.environ["OS_PLACEMENT_CONFIG_DIR"] = FOLDER
    return in_turn(wsgi.init_application())


def glance():
    import glance_store
    from glance.cmd import api
    from glance.db.sqlalchemy import api as database
    from glance.db.sqlalchemy import models

    api.config.parse_args()
    api.logging.setup(api.CONF, "glance")
    models.register_models(database.get_engine())
    api.glance.async_.set_threadpool_model("eventlet")
    api.wsgi.initialize_glance_store()
    glance_store.verify_default_store()
    return in_turn(api.config.load_paste_app("glance-api"))


def neutron():
    from neutron import server
    from neutron.common import config, eventlet_utils

    eventlet_utils.monkey_patch()
    server._init_configuration()
    from neutron.db.migration.models import head
    from neutron.tests.unit.plugins.ml2.drivers.mechanism_test import TestMechanismDriver as Driver
    from neutron_lib.db import api

    Driver._check_port_context = lambda *_: None  # it expects the calls of Neutron's unit tests, not Nova's
    head.get_metadata().create_all(api.get_context_manager().writer.get_engine())
    return in_turn(config.load_paste_app("neutron"))


def cinder():
    import eventlet

    eventlet.monkey_patch()
    from cinder import objects

    objects.register_all()
    from cinder import service
    from cinder.cmd import volume
    from cinder.db import migration
    from cinder.tests.fake_driver import FakeLoggingVolumeDriver as Driver
    from cinder.wsgi import wsgi

    def upload(self, context, volume, images, image):
        images.update(context, image["id"], {}, open(__file__, "rb"))  # noqa: PTH123, SIM115

    # The fake driver would go to LVM or qemu-img for these.
    Driver.clone_image = lambda *_, **__: (None, True)
    Driver.extend_volume = lambda *_, **__: None
    Driver.copy_volume_to_image = upload
    Driver.get_volume_stats = lambda *_, **__: {
        **{"volume_backend_name": "fake", "vendor_name": "none", "driver_version": "1", "storage_protocol": "iSCSI"},
        **{"total_capacity_gb": "infinite", "free_capacity_gb": "infinite", "reserved_percentage": 0},
    }
    volume.CONF(sys.argv[1:], project="cinder")
    migration.db_sync()
    app = wsgi.initialize_application()
    service.Service.create(binary="cinder-scheduler").start()
    service.Service.create(host="store@fake", service_name="fake", binary="cinder-volume", coordination=True).start()
    return app


def nova():
    import nova.monkey_patch  # noqa: F401
    from nova import config, context, objects, service
    from nova.api import wsgi
    from nova.cmd import manage as commands
    from nova.db import migration
    from nova.image import glance
    from nova.virt.fake import FakeDriver

    def snapshot(self, context, instance, image, update_task_state):
        """The fake driver's own leaves the image without data."""
        update_task_state(task_state="image_uploading")
        with open(__file__, "rb") as data:  # noqa: PTH123
            glance.API().update(context, image, {"disk_format": "raw", "container_format": "bare"}, data)

    FakeDriver.snapshot = snapshot
    config.parse_args(sys.argv)
    commands.logging.setup(config.CONF, "nova")
    objects.register_all()
    migration.db_sync(database="api")
    migration.db_sync()
    cells = commands.CellV2Commands()
    sqlite3.connect(f"{FOLDER}/nova.db").backup(sqlite3.connect(f"{FOLDER}/cell0.db"))
    cells.map_cell0(f"sqlite:///{FOLDER}/cell0.db")
    cells.create_cell(name="one")
    for part in ("conductor", "scheduler", "compute"):
        service.Service.create(binary=f"nova-{part}", topic=part).start()
    objects.host_mapping.discover_hosts(context.get_admin_context())
    return wsgi.Loader().load_app("osapi_compute")


if __name__ == "__main__":
    application = globals()[SERVICE]()
    import eventlet.wsgi

    eventlet.wsgi.server(eventlet.listen(("127.0.0.1", int(PORT))), application)

"""From what is wanted and what was seen to changes."""

from dataclasses import replace

import pytest

from batchyard import Command, Directory, File, Package, Secret, Service, User
from batchyard.converge.compare import compare, harmless, sha256, stamp
from batchyard.converge.ledger import Ledger
from batchyard.converge.probe import Seen, SeenEntry, SeenService
from batchyard.model.system import SYSTEMS
from batchyard.model.wanted import Wanted

LEDGER = Ledger({"ann": 10000}, {"s": "value"})
CONF, KEY = File("/etc/app", "x"), File("/etc/key", Secret("s"), mode=0o600)
RESOURCES = [Package("app"), CONF, KEY, Directory("/home/ann", once=True), User("ann"), Service("app")]
RESOURCES += [Command("c", run="true", unless="true"), Service("m.mount", disruptive=True)]
WANTED = Wanted(
    SYSTEMS["debian-12"],
    {resource.key: resource for resource in RESOURCES},
    {},
    {"service app": (CONF.key, "package app"), "service m.mount": (KEY.key,)},
)
UP = SeenService("active", "enabled")
SOUND = Seen(
    stamps=frozenset(stamp(WANTED, key, LEDGER) for key in WANTED.watches),
    entries={
        "/etc/app": SeenEntry("f", 0o644, "root", "root"),
        "/etc/key": SeenEntry("f", 0o600, "root", "root"),
        "/home/ann": SeenEntry("d", 0o750, "ann", "ann"),
    },
    sha256={file.name: sha256(file, LEDGER) for file in (CONF, KEY)},
    packages=frozenset({"app"}),
    services={"app": UP, "m.mount": UP},
    users={"ann": (10000, 10000, "/bin/bash")},
    groups={"ann": (10000, "")},
)


def words(changes):
    return [f"{change.action} {change.resource}" for change in changes]


@pytest.mark.parametrize(
    ("difference", "changes"),
    [
        ({}, []),
        ({"sha256": {**SOUND.sha256, "/etc/app": "other"}}, ["update file /etc/app", "restart service app"]),
        ({"packages": frozenset()}, ["install package app", "restart service app"]),
        ({"stamps": frozenset()}, ["restart service app", "restart service m.mount"]),
        ({"services": {"app": SeenService("failed", "enabled"), "m.mount": UP}}, ["start service app"]),
        ({"services": {"app": SeenService("activating", "enabled"), "m.mount": UP}}, ["start service app"]),
        ({"services": {"app": SeenService("active", "disabled"), "m.mount": UP}}, ["enable service app"]),
        ({"services": {"app": SeenService("active", "static"), "m.mount": UP}}, []),
        ({"users": {"ann": (10000, 10000, "/bin/sh")}}, ["update user ann"]),
        ({"groups": {}}, ["update user ann"]),
        ({"manifest": {"command old": "undo rm x"}}, ["undo command old"]),
        ({"unmet": frozenset({"c"})}, ["run command c"]),
        (
            {
                "manifest": dict.fromkeys(
                    ["user bob", "file /etc/old", "service old", "file /srv/x", "command old", CONF.key], ""
                )
            },
            ["stop service old", "remove file /etc/old", "remove user bob"],
        ),
    ],
)
def test_differences(difference, changes):
    assert words(compare(WANTED, replace(SOUND, **difference), LEDGER)) == changes


def test_a_new_secret_restarts_what_holds_it():
    assert words(compare(WANTED, SOUND, Ledger(LEDGER.uids, {"s": "new"}))) == [
        "update file /etc/key",
        "restart service m.mount",
    ]


def test_a_comparison_of_some_phases_removes_nothing():
    assert compare(WANTED, replace(SOUND, manifest={"user bob": ""}), LEDGER, ["install"]) == []


def test_what_waits_for_a_drain():
    owned = dict.fromkeys(["user bob", "file /etc/ssh/authorized_keys/bob", "file /etc/old", "service old"], "")
    changes = compare(WANTED, replace(SOUND, sha256={}, manifest=owned), LEDGER)
    assert words(harmless(changes, WANTED)) == [
        "remove file /etc/ssh/authorized_keys/bob",
        "remove user bob",
        "update file /etc/app",
        "restart service app",
    ]

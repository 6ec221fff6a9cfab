from gevent import monkey

monkey.patch_all()

import os

import pytest
from hypothesis import settings

from batchyard import folders
from origin import Origin
from yard import Yard

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["BATCHYARD_CACHE"] = str(folders.cache())
os.environ.pop("BATCHYARD_INVENTORY", None)


@pytest.fixture
def yard(tmp_path, monkeypatch):
    """A project with a lab of its own, for one test."""
    with Yard(tmp_path) as made:
        monkeypatch.setenv("BATCHYARD_HOME", str(made.home))
        monkeypatch.chdir(made.folder)
        yield made


@pytest.fixture(scope="module")
def shared_yard(tmp_path_factory):
    """The same, for the tests of one file. Each leaves the cluster as it found it."""
    with Yard(tmp_path_factory.mktemp("shared")) as made:
        yield made


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    with Origin(tmp_path_factory.mktemp("origin")) as made:
        yield made

"""Two operators: the lock, in a file and in libvirt's test driver, and the revision, with real git."""

import shutil
import subprocess
import uuid

import gevent
import pytest

from batchyard import InputError
from batchyard.lifecycle import lock, revision
from batchyard.lifecycle.lock import Lock, LockLostError
from batchyard.progress import Progress
from batchyard.project.files import read_inventory
from batchyard.project.resolve import resolve
from batchyard.providers.lab.locks import LockFile
from batchyard.providers.libvirt import xml
from batchyard.providers.libvirt.connection import Connection
from batchyard.providers.libvirt.locks import LockDomain
from batchyard.tasks import Task, each


@pytest.fixture(params=["file", "domain"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.6)
    if request.param == "file":
        return LockFile(tmp_path / "lock")
    real = xml.note_domain  # the test driver has its own type, and offers only 32-bit guests
    monkeypatch.setattr(
        xml, "note_domain", lambda *given: real(*given).replace("qemu", "test").replace("x86_64", "i686")
    )
    return LockDomain(Connection("test:///default", "test"), f"lock-{uuid.uuid4()}")


def test_a_second_writer_is_told_who_and_since_when_and_waits_past_the_expiry(store, capsys):
    first, second = (Lock(store, "demo", Progress()) for _ in range(2))
    first.take("upgrade")
    waiting = Task(lambda: second.take("up"))
    gevent.sleep(1.5)
    assert not second.holder
    assert f"demo is locked by {lock.operator()} (upgrade, process " in (said := capsys.readouterr().err)
    assert " since 20" in said and said.count("\n") == 1
    first.release()
    waiting.result()
    second.release()
    assert store.holder() is None


def test_a_silent_holder_expires_and_then_may_do_nothing(store):
    first, second = (Lock(store, "demo", Progress()) for _ in range(2))
    first.take("up")
    first._renewing.cancel()
    second.take("up")
    with pytest.raises(LockLostError):
        first.renew()
    first.release()
    second.renew()
    second.release()


def test_a_holder_that_died_here_is_replaced_at_once(store, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", float("inf"))
    monkeypatch.setattr(Lock, "_keep", lambda _: None)
    (first := Lock(store, "demo", Progress())).take("up")
    (dead := subprocess.Popen(["true"])).wait()
    store.renew(first.holder.model_copy(update={"pid": dead.pid}))
    (second := Lock(store, "demo", Progress())).take("up")
    assert store.holder() == second.holder


def test_one_writer_at_a_time(store):
    inside = []

    def write(_):
        (own := Lock(store, "demo", Progress())).take("up")
        inside.append(own)
        gevent.sleep(0.01)
        assert inside.pop() is own and not inside
        own.release()

    each(range(4), write)


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "-C", folder, *identity, *words], check=True, capture_output=True)


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "--allow-empty", "-m", "change")


class Record:
    applied = None

    def apply(self, folder):
        blueprint = resolve(read_inventory(folder / "inventories/demo.py"))
        revision.refuse_if_behind(blueprint.folder, self.applied, here := revision.read_revision(blueprint))
        self.applied = revision.successor(self.applied, here)

    def refuses(self, folder, why):
        with pytest.raises(InputError, match=f"(?s)behind the revision.*{why}"):
            self.apply(folder)


@pytest.fixture
def mine(yard):
    yard.declare()
    yard.write("keys/a b.pub", yard.key("revoked")[1])
    return yard.folder


@pytest.fixture
def theirs(mine, tmp_path):
    git(mine, "init")
    commit(mine)
    git(tmp_path, "clone", mine, "theirs")
    return tmp_path / "theirs"


def test_a_clone_that_lacks_the_applied_commit_is_refused_until_it_pulls(mine, theirs, monkeypatch):
    (record := Record()).apply(theirs)
    (mine / "keys/a b.pub").unlink()
    commit(mine)
    record.apply(mine)
    record.refuses(theirs, "git pull")
    commit(theirs)
    git(theirs, "fetch")
    record.refuses(theirs, "git pull")
    git(theirs, "pull", "--no-rebase", "--no-edit")
    record.apply(theirs)
    record.refuses(mine, "git pull")
    monkeypatch.setenv(revision.OVERRIDE, record.applied.digest)
    record.apply(mine)


def test_changes_that_were_applied_but_not_committed_count(mine, theirs):
    (mine / "keys/a b.pub").unlink()
    (mine / "roles").mkdir()
    (mine / "roles/new.yaml").write_text("description: new")
    (record := Record()).apply(mine)
    record.refuses(theirs, "not committed keys/a b.pub, roles/new.yaml")
    commit(mine)
    (mine / "roles/new.yaml").write_text("description: newer")
    commit(mine)
    git(theirs, "pull")
    record.apply(theirs)


def test_an_amended_commit_is_not_behind_but_an_older_one_is(mine, theirs):
    commit(mine)
    (record := Record()).apply(mine)
    git(mine, "commit", "--amend", "--allow-empty", "-m", "better words")
    record.apply(mine)
    git(mine, "reset", "--hard", "HEAD~")
    record.refuses(mine, "lacks the commit")
    shutil.rmtree(theirs / ".git")
    record.refuses(theirs, "no clone here")


def test_without_git_a_copy_of_an_earlier_state_is_refused(mine, tmp_path):
    copy = shutil.copytree(mine, tmp_path / "copy")
    (record := Record()).apply(mine)
    record.apply(copy)
    key = (mine / "keys/a b.pub").rename(mine / "a b.pub")
    record.apply(mine)
    record.refuses(copy, "earlier state")
    key.rename(mine / "keys/a b.pub")
    record.apply(mine)

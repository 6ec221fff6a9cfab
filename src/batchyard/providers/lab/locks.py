"""A cluster's lock in the lab: a file, since a lab may be stopped and only its own host reaches it."""

from pathlib import Path

from batchyard.folders import store
from batchyard.providers.stored import Holder
from batchyard.tasks import file_lock


class LockFile:
    def __init__(self, file: Path) -> None:
        self._file = file

    def holder(self) -> Holder | None:
        try:
            text = self._file.read_text()
        except FileNotFoundError:
            return None
        return Holder.read(text, str(self._file))

    def _swap(self, expected: Holder | None, new: Holder | None) -> bool:
        with file_lock(self._file.with_name("turn")):
            found = self.holder()
            if (found and found.cluster_id) != (expected and expected.cluster_id):
                return False
            if new:
                store(self._file, new.model_dump_json())
            else:
                self._file.unlink()
            return True

    def take(self, holder: Holder) -> bool:
        return self._swap(None, holder)

    def renew(self, holder: Holder) -> bool:
        return self._swap(holder, holder)

    def drop(self, holder: Holder) -> None:
        self._swap(holder, None)

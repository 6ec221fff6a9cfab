"""A cluster's record and lock, at a site that offers only a list of texts."""

import random
from abc import ABC, abstractmethod
from typing import Literal

from batchyard.providers.stored import Holder, Record
from batchyard.tasks import pause

Kind = Literal["record", "lock"]


class Notes(ABC):
    """Texts of one cluster. A list must show every write that has ended before it began."""

    place: str  # for messages

    @abstractmethod
    def read(self, kind: Kind) -> dict[str, str]:
        """The texts by their tokens."""

    @abstractmethod
    def add(self, kind: Kind, token: str, text: str) -> None: ...

    @abstractmethod
    def rewrite(self, kind: Kind, token: str, text: str) -> bool:
        """False if the note is gone. It must not come back by this."""

    @abstractmethod
    def delete(self, kind: Kind, token: str) -> None:
        """One that is gone already is no error."""

    def record(self) -> Record | None:
        return next((Record.read(text, self.place) for _, text in sorted(self.read("record").items())), None)

    def store(self, record: Record) -> Record:
        if not self.rewrite("record", record.cluster_id, text := record.model_dump_json()):
            self.add("record", record.cluster_id, text)
        return record


class NoteLock:
    """Each contender writes before it reads, so two can never both find themselves alone."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def holder(self) -> Holder | None:
        holders = [Holder.read(text, self._notes.place) for text in self._notes.read("lock").values()]
        return min(holders, key=lambda holder: (holder.since, holder.cluster_id), default=None)

    def take(self, holder: Holder) -> bool:
        self._notes.add("lock", holder.cluster_id, holder.model_dump_json())
        if list(self._notes.read("lock")) == [holder.cluster_id]:
            return True
        self.drop(holder)
        pause(random.random() / 2)  # or both would try again at the same moment
        return False

    def renew(self, holder: Holder) -> bool:
        return self._notes.rewrite("lock", holder.cluster_id, holder.model_dump_json())

    def drop(self, holder: Holder) -> None:
        self._notes.delete("lock", holder.cluster_id)

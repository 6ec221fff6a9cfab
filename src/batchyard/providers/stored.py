"""What batchyard stores at a provider: tags on each machine, and one record per cluster. Neither holds a secret."""

import json
from collections.abc import Iterable
from ipaddress import IPv4Network
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from batchyard.model.errors import BatchyardError

FORMAT = 1


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    cluster: str
    cluster_id: str

    @classmethod
    def read(cls, text: str, place: str) -> Self:
        try:
            if (version := json.loads(text)["format"]) != FORMAT:
                raise BatchyardError(f"{place} is from a newer batchyard (format {version}), and was left untouched")
            return cls.model_validate_json(text)
        except (ValueError, KeyError, TypeError, ValidationError):
            raise BatchyardError(f"what batchyard stored in {place} is damaged") from None


class Tags(Stored):
    node: str
    address: str
    image: str
    host_key: str
    cpus: int
    memory: int
    disk: int
    volumes: tuple[str, ...] = ()


class Record(Stored):
    head: str
    subnet: IPv4Network
    addresses: dict[str, str] = {}
    disks: tuple[str, ...] = ()  # the provider's names for what goes with a machine
    volumes: tuple[str, ...] = ()  # and for what outlives it

    def owning(self, disks: Iterable[str], volumes: Iterable[str]) -> Self:
        more = {"disks": (*self.disks, *disks), "volumes": (*self.volumes, *volumes)}
        return self.model_copy(update={key: tuple(dict.fromkeys(names)) for key, names in more.items()})

    def without(self, names: Iterable[str]) -> Self:
        gone = set(names)
        kept = {key: tuple(name for name in getattr(self, key) if name not in gone) for key in ("disks", "volumes")}
        return self.model_copy(update=kept)

"""Labels as Nova's metadata, whose values have at most 255 characters.

A full value goes on under the next key, so what a longer one has left behind is never read.
"""

from collections.abc import Mapping
from itertools import count

from batchyard.providers.cloud.things import PREFIX, Labels

_LONGEST = 255


def _key(label: str, piece: int) -> str:
    return f"{label}.{piece}" if piece else label


def metadata_of(labels: Labels) -> dict[str, str]:
    return {
        _key(label, at // _LONGEST): value[at : at + _LONGEST]
        for label, value in labels.items()
        for at in range(0, len(value) + 1, _LONGEST)
    }


def labels_in(metadata: Mapping[str, str]) -> dict[str, str]:
    labels = {key: "" for key in metadata if key.startswith(PREFIX) and "." not in key}
    for label in labels:
        for piece in count():
            labels[label] += (text := metadata.get(_key(label, piece), ""))
            if len(text) < _LONGEST:
                break
    return labels

"""The nodes as one table: for the page, and as CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from batchyard.model.errors import printable
from batchyard.survey.compare import as_text
from batchyard.survey.gather import Row

MOST_PROPERTIES = 1000


def properties(rows: Sequence[Row]) -> tuple[list[str], int]:
    """The names of those that most nodes have, and how many are left out."""
    counts = Counter(name for row in rows for name in row.properties)
    return sorted(name for name, _ in counts.most_common(MOST_PROPERTIES)), max(len(counts) - MOST_PROPERTIES, 0)


def columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    fields = [row.fields for row in rows]
    own = {key: [each[key] for each in fields] for key in (fields[0] if fields else ())}
    return own | {name: [row.properties.get(name) for row in rows] for name in properties(rows)[0]}


def _cell(value: object) -> object:
    """A spreadsheet would run text that begins like a formula, also after a separator of its own."""
    if not isinstance(value, str | tuple):
        return "" if value is None else as_text(value)
    text = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", lambda found: printable(found[0]), as_text(value))
    text = re.sub(r"(?<=[;\t\r\n])(?=[\s\"]*[=+@-])", "'", text)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text.startswith(tuple("\t\r\n")) else text


def as_csv(rows: Sequence[Row]) -> str:
    table, text = columns(rows), io.StringIO()
    spelt = lru_cache(None, typed=True)(_cell)
    csv.writer(text).writerows(map(spelt, cells) for cells in (table, *zip(*table.values(), strict=True)))
    return text.getvalue()

"""A query over a catalogue's columns. A cell that could be read in two ways is refused, never guessed."""

import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from batchyard.model.errors import InputError, unknown
from batchyard.model.query import Query, natural

_TRUTHS = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_OTHER_DATE = re.compile(r"\d{1,2}[./-]\d{1,2}[./-]\d{2,4}( |$)")


class Cell:
    """It is text, a number or a truth, as the query compares it. So a run is both `123` and `"0123"`."""

    def __init__(self, text: str, delimiter: str) -> None:
        self._text, self._has_decimal_comma = text, delimiter == ";"

    def _number(self) -> float:
        if re.fullmatch(r"[+-]?[0-9]{1,100}", text := self._text):
            return int(text)
        if self._has_decimal_comma and re.fullmatch(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}", text):
            raise ValueError(
                f"between semicolons, {text} may be a fraction or thousands; write it with a comma, or no sign"
            )
        text = text.replace(",", ".") if self._has_decimal_comma else text
        if not re.fullmatch(r"[+-]?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?", text):
            raise ValueError(
                f"{self._text!r:.40} is compared with a number, and is none; write it plainly, or leave it empty"
            )
        return float(text)

    def __bool__(self) -> bool:
        if self._text.lower() not in _TRUTHS:
            raise ValueError(f"{self._text!r:.40} is neither yes nor no; compare its column with a value")
        return _TRUTHS[self._text.lower()]

    def __contains__(self, part: str) -> bool:
        return part in self._text

    def _sides(self, other: object) -> tuple[Any, Any]:
        if isinstance(other, bool):
            return bool(self), other
        if isinstance(other, Cell):
            return self._number(), other._number()
        if not isinstance(other, str):
            return self._number(), other
        if _ISO_DATE.match(other) and not _ISO_DATE.match(self._text):
            raise ValueError(f"{self._text!r:.40} is compared with a date; write dates as 2024-03-31")
        return self._text, other

    def __eq__(self, other: object) -> bool:
        return other is not None and bool(operator.eq(*self._sides(other)))

    def _is_in_order(self, compare: Callable[[Any, Any], Any], other: object) -> bool:
        if isinstance(other, str) and re.fullmatch(r"[+-]?[0-9]+[.,][0-9]+", other):
            raise ValueError(f'"{other}" may be a number or a version; write a number with a point and no quotes')
        own, other = self._sides(other)
        if isinstance(other, str):
            if _OTHER_DATE.match(other):
                raise ValueError("dates can be put in order only if they are written as 2024-03-31")
            own, other = natural(own), natural(other)
        return bool(compare(own, other))

    def __lt__(self, other: object) -> bool:
        return self._is_in_order(operator.lt, other)

    def __le__(self, other: object) -> bool:
        return self._is_in_order(operator.le, other)

    def __gt__(self, other: object) -> bool:
        return self._is_in_order(operator.gt, other)

    def __ge__(self, other: object) -> bool:
        return self._is_in_order(operator.ge, other)


def chooser(where: str, titles: list[str], delimiter: str) -> Callable[[list[str]], bool]:
    try:
        query, places = Query(f"({where})"), {}
    except InputError:
        raise InputError(
            f"cannot read --where {where!r:.200}. It takes comparisons, with == and a decimal point, joined by "
            'and, or and not: energy > 5.02 and period == "2018A"'
        ) from None
    if re.search(r"[<>=] *[0-9]+,[0-9]", where):
        raise InputError("--where takes numbers with a decimal point, as 5.02")
    for name in query.names:
        if name.lower() not in titles:
            raise InputError(f"--where: {unknown('column', name, filter(None, titles))}; text needs quotes")
        places[name] = titles.index(name.lower())

    @lru_cache(1 << 16)
    def holds(cells: tuple[str, ...]) -> bool:
        named = zip(places, cells, strict=True)
        return query.holds({name: Cell(cell, delimiter) if cell else None for name, cell in named})

    return lambda row: holds(tuple(row[place] for place in places.values()))

"""Reads a dataset as people save it: a list of paths or URLs, or a CSV catalogue with a query over its columns."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from urllib.parse import urlsplit

from batchyard.campaigns.cells import chooser
from batchyard.campaigns.onsite.folder import Dataset
from batchyard.campaigns.onsite.intake import MOST_FILES
from batchyard.model.errors import InputError, listed, unknown

MOST_BYTES, MOST_CHARACTERS = 2 << 30, 1 << 16  # of the file, and of a line
_SCHEMES = ("http", "https", "root", "roots", "xroot", "xroots")
_SOURCES = ("path", "url", "pfn", "file", "filename", "file_name", "files", "input", "lfn", "name")
_DIGITS = {"adler32": 8, "md5": 32, "sha1": 40, "sha256": 64}
_LOOKS_LIKE_A_SOURCE = re.compile(r"~?/|\w+://")


def _looks_like_a_file(cell: str) -> bool:
    return bool(_LOOKS_LIKE_A_SOURCE.match(cell) or re.search(r"\w\.[A-Za-z]\w*(\.\d+)?$", cell))


def _source(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a zero byte; save the file as UTF-8")
    if text.startswith("/") or not (found := re.match(r"(\w+)://", text)):
        return text
    scheme, rest = found[1].lower(), text[found.end() :]
    if scheme == "file" and rest.startswith("/"):
        return rest
    if scheme not in _SCHEMES:
        raise ValueError(f"{unknown('kind of URL', scheme, _SCHEMES)}")
    if not ((parts := urlsplit(text)).hostname and parts.path.strip("/") and parts.port != 0):
        raise ValueError(f"{text} names no server, or no file")
    return f"{scheme}://{rest}"


def _checksum(column: str, cell: str) -> str:
    """Spreadsheets drop the zeros before an Adler-32."""
    kind, _, digits = cell.lower().rpartition(":")
    kind = {"ad": "adler32"}.get(kind, kind) or (column if column in _DIGITS else "")
    kind = kind or next((name for name, count in _DIGITS.items() if len(digits) <= count), "")
    if kind == "adler32":
        digits = digits.removeprefix("0x").zfill(8)
    if not re.fullmatch(f"[0-9a-f]{{{_DIGITS.get(kind, 0)}}}", digits):
        raise ValueError(f"{cell!r:.80} is no checksum ({listed(_DIGITS)})")
    return f"{kind}:{digits}"


def _key(title: str) -> str:
    return re.sub(r"\W+", "_", title.strip().lstrip("#").strip()).strip("_").lower()


class _Reader:
    def __init__(self, file: Path, where: str, column: str) -> None:
        self._file, self._where, self._column = file, where, _key(column)
        self.dataset, self.line, self.rows = Dataset([], [], []), 0, 0

    def _lines(self) -> Iterator[str]:
        with self._file.open(encoding="utf-8-sig") as opened:
            for self.line, text in enumerate(iter(lambda: opened.readline(MOST_CHARACTERS), ""), 1):
                if len(text) == MOST_CHARACTERS:
                    raise ValueError(f"the line is past the limit of {MOST_CHARACTERS} characters")
                yield text

    def _add(self, source: str, size: int = -1, checksum: str = "") -> None:
        if len(self.dataset.sources) == MOST_FILES:
            raise ValueError(f"the dataset is past the limit of {MOST_FILES:,} files")
        self.dataset.sources.append(_source(source))
        self.dataset.sizes.append(size)
        self.dataset.sums.append(checksum)

    def read(self) -> None:
        lines = (text for text in self._lines() if text.strip(" \t\n,;"))
        is_table = bool(self._where or self._column) or self._file.suffix.lower() in (".csv", ".tsv")
        for first in lines:
            if told := re.fullmatch(r'"?sep=(.)"?\s*', first):  # Excel's
                return self._table(lines, told[1])
            delimiter = max(",;\t", key=lambda sign: len(next(csv.reader([first], delimiter=sign))))
            cells = next(csv.reader([first], delimiter=delimiter))
            has_titles = not {*_SOURCES, self._column or None}.isdisjoint(map(_key, cells)) and "/" not in cells[0]
            if first.startswith("#") and not (has_titles and len(cells) > 1):
                continue
            if is_table or has_titles:
                return self._table(chain([first], lines), delimiter)
            return self._list(chain([first], lines))
        return None

    def _list(self, lines: Iterator[str]) -> None:
        for text in map(str.strip, lines):
            if text[0] == text[-1] == '"' and len(text) > 2:
                self._add(text[1:-1].replace('""', '"'))
            elif text[0] != "#":
                self._add(text)

    def _source_column(self, titles: list[str], row: Sequence[str]) -> int:
        if self._column:
            if self._column not in titles:
                raise InputError(f"--column: {unknown('column', self._column, filter(None, titles))}")
            return titles.index(self._column)
        likely = [place for place, cell in enumerate(row) if _LOOKS_LIKE_A_SOURCE.match(cell)]
        likely = likely or [place for place, cell in enumerate(row) if _looks_like_a_file(cell)]
        named = [titles.index(name) for name in _SOURCES if name in titles]
        for found in (likely, [place for place in named if place in likely], [] if likely else named):
            if len(found) == 1:
                return found[0]
        choice = f"Choose with --column among {listed(filter(None, titles))}; or if those are no titles, add"
        raise ValueError(
            f'which column names the files? {choice if any(titles) else "Add"} a first row that calls it "path"'
        )

    def _table(self, lines: Iterator[str], delimiter: str) -> None:
        cells = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = ([cell.strip() for cell in row] for row in cells)
        if not (first := next(rows, None)):
            return
        is_named = not {*_SOURCES}.isdisjoint(map(_key, first)) and not any(map(_LOOKS_LIKE_A_SOURCE.match, first))
        has_titles = is_named or not any(map(_looks_like_a_file, first))
        titles = list(map(_key, first)) if has_titles else [""] * len(first)
        if twice := [title for title in titles if title and titles.count(title) > 1]:
            raise ValueError(f'two columns are called "{twice[0]}"')
        if self._where and not has_titles:
            raise ValueError("--where needs a catalogue, whose first row names its columns")
        is_chosen = chooser(self._where, titles, delimiter) if self._where else lambda _: True
        size = next((titles.index(name) for name in ("bytes", "size_bytes") if name in titles), None)
        checksum = next((name for name in (*reversed(_DIGITS), "checksum") if name in titles), None)
        source = None
        for row in rows if has_titles else chain([first], rows):
            if not any(row) or re.match(r"#+( |$|~?/|\w+://)", row[0]):
                continue
            if row[0].startswith("#"):
                raise ValueError(f"is {row[0]!r:.40} a value, or a comment? A comment needs a space after its #")
            if any(row[len(titles) :]):
                raise ValueError(f"it has more cells than the first row; put a name that holds {delimiter!r} in quotes")
            row += [""] * (len(titles) - len(row))
            self.rows, source = self.rows + 1, self._source_column(titles, row) if source is None else source
            try:
                if not is_chosen(row):
                    continue
            except InputError as error:
                raise ValueError(str(error).replace(f"({self._where})", self._where)) from None
            if not row[source]:
                raise ValueError("it names no file")
            if size is not None and not re.fullmatch(r"([0-9]{1,18}(\.0)?)?", row[size]):
                raise ValueError(f"{row[size]!r:.40} is no number of bytes")
            stated = _checksum(checksum, cell) if checksum and (cell := row[titles.index(checksum)]) else ""
            self._add(row[source], int(row[size].removesuffix(".0")) if size is not None and row[size] else -1, stated)


def is_pattern(files: str) -> bool:
    with suppress(OSError):
        if Path(files).exists():
            return False
    return any(sign in files for sign in "*?[")


def read_dataset(file: Path, where: str = "", column: str = "") -> Dataset:
    if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{file} is a spreadsheet; save it as CSV in UTF-8")
    reader = _Reader(file, where, column)
    try:
        if file.stat().st_size > MOST_BYTES:
            raise InputError(f"{file} is past the limit of {MOST_BYTES >> 30} GiB for a list of files")
        reader.read()
    except OSError as error:
        hint = "--files takes a list on this machine, or a pattern such as '/data/*.root' on the cluster"
        raise InputError(f"cannot read {file}: {error.strerror}. {hint}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not text in UTF-8. --files takes a list of files, saved as that.") from None
    except (ValueError, csv.Error) as error:
        raise InputError(f"{file}:{reader.line}: {error}") from None
    if not reader.dataset.sources:
        why = f"none of its {reader.rows:,} rows matches {where}" if reader.rows else "it names no file"
        raise InputError(f"{file}: the dataset is empty, as {why}")
    return reader.dataset

"""Packs the user's programs and files once, and spells their commands as a job sees them."""

import hashlib
import io
import os
import re
import shlex
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import IO, cast

from batchyard.model.errors import InputError

MOST_BYTES, MOST_FILES = 1 << 30, 100_000
_PLACEHOLDERS = ("input", "inputs", "output")
_OF_THE_CLUSTER = ("/bin/", "/sbin/", "/usr/", "/opt/", "/cvmfs/")


def words_of(text: str, option: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
    if not words:
        raise InputError(f"{option} needs a command")
    return words


def require_plain(words: Sequence[str]) -> None:
    """Refuse what would lose the output: a misspelt placeholder, or words that only a shell understands."""
    for name in re.findall(r"(?<!\$)\{( *[A-Za-z_]+ *)\}", " ".join(words)):
        if name not in _PLACEHOLDERS and (near := get_close_matches(name.strip().lower(), _PLACEHOLDERS, 1, 0.65)):
            raise InputError(f"unknown placeholder {{{name}}} (did you mean {{{near[0]}}}?)")
    if not {">", ">>", "2>", "2>&1", "<", "|", "&&"}.isdisjoint(words) or "{input" in words[0].partition(" ")[2]:
        raise InputError("no shell reads the command. For one, write: sh -c 'PROGRAM {input} | MORE > {output}'")


def merge_command(text: str) -> list[str]:
    """With no placeholders, it is called as hadd is."""
    require_plain(words := words_of(text, "--merge"))
    if "{inputs}" in words:
        return words
    if any("{input" in word for word in words):
        raise InputError("--merge takes {inputs} as a word of its own, since it stands for many")
    has_output = words == ["cat"] or any("{output}" in word for word in words)
    return [*words, *["{output}"] * (not has_output), "{inputs}"]


def _is_file(word: str) -> bool:
    with suppress(OSError, ValueError):
        return Path(word).is_file()
    return False


class Sandbox:
    def __init__(self) -> None:
        self._files: dict[str, Path] = {}
        self._programs: set[str] = set()
        self._bytes = 0

    def _put(self, name: str, path: Path) -> None:
        if (other := self._files.get(name)) and not other.samefile(path):
            raise InputError(f"{other} and {path} would both be {name} in the job's folder")
        self._files[name] = path
        self._bytes += 0 if other else path.stat().st_size
        if self._bytes > MOST_BYTES or len(self._files) > MOST_FILES:
            limit = f"{MOST_BYTES >> 30} GiB or {MOST_FILES:,} files"
            raise InputError(
                f"with {path}, the program's files are past the limit of {limit}; keep those on the cluster"
            )

    def add(self, path: Path) -> str:
        """A file or a folder keeps its path below the current folder. One from elsewhere keeps its name."""
        whole = Path(os.path.abspath(path))  # noqa: PTH100
        name = whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else Path(whole.name)
        try:
            for file in _below(path) if path.is_dir() else [path]:
                self._put(str(name / file.relative_to(path)), file)
        except OSError as error:
            raise InputError(f"cannot pack {error.filename}: {error.strerror}") from None
        return str(name)

    def command(self, words: Sequence[str]) -> list[str]:
        """Its program comes along if it is a file here, and so does each argument that is one below this folder."""
        program, *arguments = words
        if _is_file(program) and not program.startswith(_OF_THE_CLUSTER):
            self._programs.add(name := self.add(Path(program)))
            _require_runnable(Path(program))
            program = f"./{name}"
        elif "/" in program and not program.startswith("/"):
            raise InputError(f"there is no program {program} here")
        for at, word in enumerate(arguments):
            for part in {word, word.partition("=")[2], word.partition("(")[0].rstrip("+")}:  # also `ana.C+(...)`
                if _is_file(part) and Path(os.path.abspath(part)).is_relative_to(Path.cwd()):  # noqa: PTH100
                    name = self.add(Path(part))
                    arguments[at] = word.replace(part, name) if part.startswith(("/", "..")) else word
        return [program, *arguments]

    def pack(self, target: IO[bytes]) -> str:
        """Gives the digest, which is the same for the same files."""
        with tarfile.open(fileobj=target, mode="w") as tar:
            for name, path in sorted(self._files.items()):
                try:
                    info, found = tarfile.TarInfo(name), path.stat()
                    info.size, info.mode = (
                        found.st_size,
                        0o755 if name in self._programs or found.st_mode & 0o100 else 0o644,
                    )
                    with path.open("rb") as file:
                        tar.addfile(info, file)
                except OSError as error:
                    raise InputError(f"cannot pack {path}: {error.strerror or error}") from None
        target.seek(0)
        return hashlib.file_digest(cast(io.BufferedIOBase, target), "sha256").hexdigest()[:16]


def _below(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(set(folders) - {".git", "__pycache__"})
        yield from filter(Path.is_file, (Path(parent, name) for name in names))


def _require_runnable(program: Path) -> None:
    with program.open("rb") as file:
        first = file.readline(256)
    if first.startswith(b"\xef\xbb\xbf#!") or (first.startswith(b"#!") and first.endswith(b"\r\n")):
        raise InputError(
            f"{program} was saved for Windows, and Linux cannot start it; mend it with: dos2unix {program}"
        )
    if not first.startswith((b"#!", b"\x7fELF")):
        raise InputError(f"{program} is no program for Linux. A script needs a first line such as #!/bin/sh")

"""One job: it takes its steps in order, and tells the steward of each through a file."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress
from itertools import groupby
from pathlib import Path

from batchyard.batch.replies import node_of
from batchyard.campaigns.onsite import groups
from batchyard.campaigns.onsite.folder import GROUPS, OUTPUTS, Folder, Row, append, is_there
from batchyard.campaigns.onsite.openings import openings
from batchyard.campaigns.onsite.tally import Kind
from batchyard.campaigns.onsite.transfer import WrongContentError, check_in_place, fetch, publish, remove
from batchyard.streams import UnavailableError

BEAT_SECONDS = 5
_FAILURES_IN_A_ROW = 10  # after which it leaves its other steps to other jobs
_LOG_BYTES, _SHOWN_BYTES = 1 << 20, 2000
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGBUS)
_PLACES = re.compile(r"\{(input|output)\}")


class StepError(Exception):
    def __init__(self, kind: Kind, why: str) -> None:
        super().__init__(why)
        self.kind = kind


def plain(name: str) -> str:
    """A name that means nothing to a shell or to ROOT."""
    return re.sub(r"[^A-Za-z0-9_.+-]", "_", name)[-200:]


def spelt(command: list[str], inputs: list[Path], aliases: list[Path], output: Path) -> list[str]:
    """Inside a longer word, which may be a script, an input goes by its plain alias."""
    words: list[str] = []
    for word in command:
        if word == "{inputs}":
            words += map(str, aliases)
        else:
            is_alone = re.fullmatch(r"([\w-]+=)?\{input\}", word)
            values = {"input": str((inputs if is_alone else aliases)[0]), "output": str(output)}
            words.append(_PLACES.sub(lambda found: values[found[1]], word))  # noqa: B023
    return words


def _end_of(file: Path, count: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(max(0, file.stat().st_size - count))
        return opened.read()


class Job:
    def __init__(self, path: Path, task: Row, scratch: Path) -> None:
        self._path, self._task, self._scratch = path, task, scratch
        self._work = path.parent.parent
        self._folder, self._most = Folder(self._work.parent.parent), task["transfers"]
        self._log, self._failures, self._has_stopped = scratch / "log", 0, False
        self._coming: dict[int, Future[list[Path]]] = {}  # inputs, by file
        self._together = groups.MOST_FILES

    def _say(self, event: str, steps: Sequence[Row], **facts: object) -> None:
        row = {"event": event, "at": round(time.time(), 3), **facts}
        append(self._path.with_suffix(".events"), ({**row, "key": step["key"]} for step in steps))

    def run(self) -> None:
        (self._scratch / "sandbox").mkdir()
        with tarfile.open(self._work / f"{self._task['sandbox']}.tar") as tar:
            tar.extraction_filter = lambda member, _: member  # the user's own
            tar.extractall(self._scratch / "sandbox")
        files = [list(steps) for _, steps in groupby(self._task["steps"], self._file_of)]
        most = groups.MOST_FILES if any("groups" in step for step in self._task["steps"]) else 1
        lots = list(groups.grouped(files, lambda steps: self._about(steps[0]), most))
        self._fetch(lots[0])
        for at, lot in enumerate(lots, 1):
            if at < len(lots):
                self._fetch(lots[at])
            for analysis in range(len(self._task["commands"])):
                if own := [step for steps in lot for step in steps if step["analysis"] == analysis]:
                    self._take_all(own, self._together if "groups" in own[0] else 1)
            if self._has_stopped:
                return
            for file in (self._file_of(steps[0]) for steps in lot):
                wait([self._coming.pop(file)])
                shutil.rmtree(self._scratch / f"in{file}", ignore_errors=True)

    def _file_of(self, step: Row) -> int:
        return int(step["key"]) // (1 if self._task["merging"] else len(self._task["commands"]))

    def _about(self, step: Row) -> tuple[int, int]:
        return self._file_of(step), step.get("size", -1)

    def _should_stop(self) -> bool:
        if self._failures >= _FAILURES_IN_A_ROW or self._folder.halt in ("cancel", "now"):
            self._has_stopped = True
        return self._has_stopped

    def _fetch(self, lot: Sequence[list[Row]]) -> None:
        """In the background, after those that are under way."""
        earlier, futures = list(self._coming.values()), [Future[list[Path]]() for _ in lot]
        self._coming.update(zip((self._file_of(steps[0]) for steps in lot), futures))

        def run() -> None:
            wait(earlier)
            for steps, future in zip(lot, futures):
                try:
                    future.set_result(self._inputs(steps[0], copy=self._task["copy"] or len(lot) > 1))
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # an executor's would hold up the exit

    def _inputs(self, step: Row, *, copy: bool) -> list[Path]:
        """A group's are read-only copies, since a program that is made for one file would write over the second."""
        (folder := self._scratch / f"in{self._file_of(step)}").mkdir()
        if self._task["merging"]:
            if lost := [path for path in step["inputs"] if not is_there(Path(path))]:
                raise FileNotFoundError(f"{lost[0]} is gone")
            return list(map(Path, step["inputs"]))
        (source,) = step["inputs"]
        if source.startswith("/") and not copy:
            return [check_in_place(source, step["size"], step["sum"], self._most)]
        return [fetch(source, step["size"], step["sum"], folder / step["name"], self._most)]

    def _take_all(self, steps: Sequence[Row], most: int) -> bool:
        """Whether all are done. A group that fails is halved, until the file at fault stands alone."""
        is_done = True
        for group in groups.grouped(steps, self._about, most):
            if self._should_stop():
                return False
            if len(self._task["commands"]) > 1:  # they take turns, so the order of the steps does not tell
                self._say("taking", group[:1])
            if self._take(group):
                continue
            if len(group) > 1 and self._take_all(group, len(group) // 2):
                self._together = min(self._together, len(group) // 2)  # no file was at fault, so they were too many
            else:
                is_done = False
        return is_done

    def _take(self, steps: Sequence[Row]) -> bool:
        step, name, start = steps[0], steps[0]["output"], time.monotonic()
        if len(steps) > 1:
            name = step["groups"] + groups.name_of(self._file_of(step), len(steps), Path(name).suffix)
        output = self._folder.top / name
        draft, here = self._work / "drafts" / f"{self._path.name}.{step['key']}", self._scratch / f"out{step['key']}"
        self._log.write_bytes(b"")
        try:
            if is_there(output):
                self._say("found", steps, output=name)
                return True
            try:
                paths = [path for each in steps for path in self._coming[self._file_of(each)].result()]
            except OSError as error:
                is_lasting = isinstance(
                    error, (UnavailableError, FileNotFoundError, PermissionError, WrongContentError)
                )
                why = f"cannot read the input: {error.strerror or error}"
                raise StepError("input" if is_lasting else "transfer", why) from None
            here.mkdir()
            if self._task["merging"]:  # its output may be larger than the scratch folder
                draft.mkdir()
                (here / "output").symlink_to(draft)
            else:
                (here / "output").mkdir()
            with _all_read(paths) if len(steps) > 1 else nullcontext():
                made = self._make(steps, paths, here)
            size = publish(made, draft / made.name if self._task["merging"] else draft, output, self._most)
            if name.startswith((OUTPUTS, GROUPS)) and output.is_file():  # no merge writes over it by mistake
                output.chmod(output.stat().st_mode & 0o555)
            self._failures = 0
            self._say("made", steps, output=name, bytes=size, seconds=round(time.monotonic() - start, 3))
            return True
        except StepError as error:
            self._fail(steps, error.kind, str(error))
        except OSError as error:
            self._fail(steps, "node", f"cannot store the output: {error}")
        finally:
            shutil.rmtree(here, ignore_errors=True)
            remove(draft)
        return False

    def _fail(self, steps: Sequence[Row], kind: Kind, why: str) -> None:
        if len(steps) > 1:  # its halves will tell
            return
        self._failures += 1
        kept = self._folder.hidden / "logs" / f"{self._path.name}.{steps[0]['key']}.log"
        if log := _end_of(self._log, _LOG_BYTES):
            with suppress(OSError):
                kept.write_bytes(log)
        shown = log[-_SHOWN_BYTES:].decode(errors="replace")
        self._say("failed", steps, kind=kind, error=why, log=shown, log_file=str(kept) if log else "")

    def _make(self, steps: Sequence[Row], inputs: list[Path], here: Path) -> Path:
        step = steps[0]
        command, output = self._task["commands"][step["analysis"]], here / "output" / plain(Path(step["output"]).name)
        aliases = [here / f"input{number}" / plain(path.name) for number, path in enumerate(inputs)]
        for alias, path in zip(aliases, inputs):
            alias.parent.mkdir()
            alias.symlink_to(path)
        prints_it, before = not any("{output}" in word for word in command), set((self._scratch / "sandbox").iterdir())
        with self._log.open("ab") as log, output.open("wb") if prints_it else self._log.open("ab") as printed:
            try:
                status = subprocess.call(
                    spelt(command, inputs, aliases, output),
                    cwd=self._scratch / "sandbox",
                    env={**os.environ, "BATCHYARD_INPUT": "\n".join(each["inputs"][0] for each in steps)},
                    stdin=subprocess.DEVNULL,
                    stdout=printed,
                    stderr=log,
                )
            except OSError as error:
                what = "its interpreter" if (self._scratch / "sandbox" / command[0]).exists() else "it"
                why = f"{what} is not found" if isinstance(error, FileNotFoundError) else error.strerror
                raise StepError("program", f"cannot start {command[0]}: {why}") from None
        if status and prints_it and not self._log.stat().st_size:  # its complaint may be among what it printed
            self._log.write_bytes(_end_of(output, _SHOWN_BYTES))
        _judge(command[0], status, output)
        if prints_it and not output.stat().st_size:
            new = {file.name for file in set((self._scratch / "sandbox").iterdir()) - before} - {"__pycache__"}
            for name in new:  # or the next file would not be found out
                remove(self._scratch / "sandbox" / name)
            if new or (self._task["merging"] and any(path.stat().st_size for path in inputs)):
                wrote = f", and wrote {min(new)}" if new else ""
                raise StepError("program", f"{command[0]} printed nothing{wrote}; name its output as {{output}}")
        return output


@contextmanager
def _all_read(copies: list[Path]) -> Iterator[None]:
    """A program that is made for one file passes over the others."""
    with openings(copies := [copy for copy in copies if copy.stat().st_size]) as opened:
        yield
    if 0 < len(opened) < len(copies):
        raise StepError("program", "it read only some of its inputs")


def _judge(program: str, status: int, output: Path) -> None:
    if (disk := shutil.disk_usage(output.parent)).total and disk.free < 1 << 20:  # ROOT would exit 0 all the same
        raise StepError("node", f"the disk was full when {program} wrote to {output.parent.resolve()}")
    if status:
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        is_killed = -status in _FROM_OUTSIDE or status - 128 in _FROM_OUTSIDE
        raise StepError("lost" if is_killed else "node" if status == os.EX_TEMPFAIL else "program", f"{program} {how}")
    if not output.exists():
        raise StepError("program", f"{program} exited with status 0, but wrote nothing to {{output}}")
    if output.with_name(f"{output.stem}_1{output.suffix}").exists():
        raise StepError("program", f"{program} went on in a second file; raise ROOT's TTree::SetMaxTreeSize")


@contextmanager
def _scratch() -> Iterator[Path]:
    """By a plain path. Torque names an array job's TMPDIR with brackets, which TChain and shells take for a pattern."""
    folders = [scratch := Path(tempfile.mkdtemp(prefix="batchyard."))]
    try:
        if any(plain(part) != part for part in scratch.parts[1:]):
            folders.append(Path(tempfile.mkdtemp(prefix="batchyard.", dir="/tmp")))
            (scratch := folders[1] / "scratch").symlink_to(folders[0])
        yield scratch
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def _beat(events: Path) -> None:
    while True:
        time.sleep(BEAT_SECONDS)
        with suppress(OSError):
            events.with_suffix(".beat").write_text(str(time.time()))


def main(name: str, host: str) -> None:
    """Whoever makes the file of events has the task: this job, or else the steward, which has taken it back."""
    path, node = Path(name), node_of(host)
    events = path.with_suffix(".events")
    try:
        task = json.loads(path.with_suffix(".task").read_text())
        events.touch(exist_ok=False)
    except (FileNotFoundError, FileExistsError):
        return
    append(events, [{"event": "began", "node": node}])
    # A program may end well when it is told to stop, with half of its output.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=_beat, args=[events], daemon=True).start()
    if task["only"] is None or node in task["only"]:
        with _scratch() as scratch:
            Job(path, task, scratch).run()
    append(events, [{"event": "ended"}])

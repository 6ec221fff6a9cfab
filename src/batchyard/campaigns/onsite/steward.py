"""Sees a run through, on the submit node, whether or not anybody waits for it. A new one goes on where it stopped."""

from __future__ import annotations

import shutil
import time
from collections.abc import Collection, Sequence
from itertools import islice

from batchyard.campaigns.onsite.dispatch import Dispatch, Job, RefusedError
from batchyard.campaigns.onsite.folder import Dataset, Folder, Plan, Row, append, is_there, missing
from batchyard.campaigns.onsite.stages import Files, Level, Stage, merged_file, suffix_of
from batchyard.campaigns.onsite.status import Status
from batchyard.campaigns.onsite.tally import AVOID_SECONDS, Tally
from batchyard.model.errors import BatchyardError, listed

_SHOWN_FAILURES = 100
_LOOKS = 3


class CancelledError(Exception):
    pass


class Steward:
    def __init__(self, folder: Folder, launcher: Sequence[str]) -> None:
        self._folder, self._plan = folder, Plan(**folder.load("plan"))
        self._dataset, self._names = Dataset(**folder.load("dataset")), list(self._plan.analyses)
        self._files, self._dispatch = Files(self._plan, self._dataset), Dispatch(folder, self._plan, launcher)
        self._status = Status(str(folder.top), total=len(self._dataset.sources) * len(self._names))
        self._told: Row = {}
        self._rows: list[Row] = []
        self._recorded: set[str] = set()  # outputs
        self._makers: dict[str, str] = {}  # of merges
        self._has_failed_before = False

    def run(self) -> None:
        status = self._status
        try:
            self._merge(self._analyse())
            status.state = "done" if status.done == status.total and not status.failed else "failed"
        except CancelledError:
            status.state = "cancelled"
        except (BatchyardError, OSError) as error:
            status.state, status.error = "failed", str(error)
        for job in list(self._dispatch.jobs.values()):
            self._dispatch.forget(job)
        self._dispatch.ask(now=True)
        for name in ("drafts", "jobs", *(["merging"] * (status.state == "done"))):
            shutil.rmtree(self._folder.work(self._plan) / name, ignore_errors=True)
        status.queued, status.running, status.seconds_left, status.note = 0, 0, None, ""
        self._tell()

    def _is_merged(self, analysis: str) -> bool:
        return bool(self._plan.merge) and is_there(merged_file(self._folder, self._dataset, analysis))

    def _undone(self) -> list[int]:
        merged = [self._is_merged(name) for name in self._names]
        keys = self._folder.undone(self._plan, self._dataset)
        return [key for key in keys if not merged[key % len(merged)]] if any(merged) else keys

    def _analyse(self) -> list[int]:
        """Gives the steps whose outputs are missing in the end. Jobs' words count only until then."""
        for row in self._folder.recorded():
            self._has_failed_before |= "error" in row
            self._recorded |= {row["output"]} if "output" in row else set()
        keys, given_up = self._undone(), set[int]()
        if self._recorded:
            self._recorded.difference_update(self._files.step(key)["output"] for key in keys)
        self._status.done = self._status.total - len(keys)
        for _ in range(_LOOKS):
            tally = self._work(self._files, [key for key in keys if key not in given_up])
            keys, hopeless = self._undone(), tally.hopeless
            self._status.done = self._status.total - len(keys)
            given_up |= {key for key in keys if key in tally.failed or self._files.analysis_of(key) in hopeless}
            if hopeless:
                names = listed(filter(None, (self._names[analysis] for analysis in sorted(hopeless))))
                self._status.error = f"{names or 'the program'} failed on all of its first files, so no more were tried"
            if given_up.issuperset(keys):
                return keys
        raise BatchyardError(f"outputs keep vanishing, such as {self._files.step(min(set(keys) - given_up))['output']}")

    def _merge(self, undone: list[int]) -> None:
        if not self._plan.merge:
            return
        files, absent, count = self._files, set(undone), len(self._names)
        lacking = {at: [key for key in undone if key % count == at] for at in range(count)}
        parts = {
            at: [files.step(key)["output"] for key in range(at, self._status.total, count) if key not in absent]
            for at, name in enumerate(self._names)
            if (self._plan.partial or not lacking[at]) and not self._is_merged(name)
        }
        self._status.unmerged = bool(undone) and not self._plan.partial
        while parts := {at: own for at, own in parts.items() if own}:
            level = Level(self._folder, self._plan, parts, suffix_of(self._dataset))
            self._status.state, self._status.merges = "merging", self._status.merges + len(level.outputs)
            tally = self._work(level, keys := list(missing(self._folder.top, level.outputs)))
            self._status.merges_done += len(level.outputs) - len(keys)
            failed = {level.analysis_of(key) for key in tally.failed}
            parts = {at: [] for at in parts if at not in failed}
            for key, output in enumerate(level.outputs):
                parts.get(level.analysis_of(key), []).append(output)
            for at in [at for at, own in parts.items() if len(own) == 1]:
                self._publish(self._names[at], parts.pop(at)[0], lacking[at])
        places = (merged_file(self._folder, self._dataset, n, partial=p) for n in self._names for p in (False, True))
        self._status.merged = [str(place) for place in places if place.exists()]

    def _publish(self, analysis: str, root: str, lacking: list[int]) -> None:
        whole, partial = (merged_file(self._folder, self._dataset, analysis, partial=p) for p in (False, True))
        (place := partial if lacking else whole).parent.mkdir(exist_ok=True)
        shutil.rmtree(partial, ignore_errors=True) if partial.is_dir() else partial.unlink(missing_ok=True)
        is_there(self._folder.top / root)
        row = {"analysis": analysis, "merged": str(place.relative_to(self._folder.top))}
        left_out = [self._dataset.sources[self._files.file_of(key)] for key in lacking]
        facts = {"inputs": len(self._dataset.sources) - len(lacking), "left_out": left_out}
        append(self._folder.record, [{**row, **facts, "node": self._makers.get(root, ""), "at": round(time.time(), 3)}])
        (self._folder.top / root).replace(place)

    def _work(self, stage: Stage, keys: list[int]) -> Tally:
        """Until each of these steps is done or has failed."""
        dispatch, open_keys = self._dispatch, set(keys)
        taken = {key for job in dispatch.jobs.values() if job.stage == stage.name for key in job.keys}
        is_new = not (stage.merging or self._has_failed_before)
        each = self._status.total // len(self._names)
        untried = [
            at for at in range(len(self._names)) if is_new and sum(k % len(self._names) == at for k in keys) == each
        ]
        tally = Tally((key for key in keys if key not in taken), stage.analysis_of, untried)
        self._pace, sizing, reported = Pace(sum(map(stage.size_of, keys))), None, 0
        while True:
            began = time.monotonic()
            if (halt := self._folder.halt) == "leave":
                raise SystemExit
            dispatch.ask()
            ended = [
                job for job, event in dispatch.events(stage.name) if self._hear(stage, tally, open_keys, job, event)
            ]
            for key, trouble in islice(tally.failed.items(), reported, None):
                self._report(stage, key, trouble.last, trouble.tries)
            reported = len(tally.failed)
            if self._rows:
                append(self._folder.record, self._rows)
                self._rows.clear()
            for job in ended:
                dispatch.forget(job)
            self._take_back(stage, tally, open_keys, halt)
            if not halt and dispatch.room:
                sizing = sizing or stage.sizing(keys, dispatch.cores, self._plan.job_size)
                self._submit(stage, tally, sizing)
            jobs = [job for job in dispatch.jobs.values() if job.stage == stage.name]
            if halt == "now" or (halt and not jobs):
                raise CancelledError
            self._describe(tally, jobs, is_halted=bool(halt))
            if not (jobs or tally.has_work):
                return tally
            time.sleep(min(2, max(0.1, 4 * (time.monotonic() - began))))

    def _hear(self, stage: Stage, tally: Tally, open_keys: set[int], job: Job, event: Row) -> bool:
        """Whether the job is over."""
        word, now = event["event"], time.monotonic()
        self._pace.begin(now)
        if word in ("made", "found"):
            self._count(stage, tally, open_keys, job, event)
        elif word == "failed" and job.keys.pop(event["key"], 0) is None and event["key"] in open_keys:
            if job.plan == self._dispatch.digest:
                self._charge(tally, job, event["key"], event)
            else:  # the program may have been mended since
                tally.ended("", [event["key"]], (), now)
        elif word == "lost":
            for key in list(job.keys):
                if not is_there(output := self._folder.top / stage.step(key)["output"]):
                    break
                self._count(stage, tally, open_keys, job, {"event": "made", "key": key, "at": output.stat().st_mtime})
            if (key_in_hand := next((key for key in job.keys if key in open_keys), None)) is not None:
                del job.keys[key_in_hand]
                self._charge(tally, job, key_in_hand, event)
        if is_over := word in ("ended", "lost"):
            tally.ended(job.name, open_keys.intersection(job.keys), self._dispatch.usable, now)
        return is_over

    def _charge(self, tally: Tally, job: Job, key: int, event: Row) -> None:
        tally.fail(job.name, job.node, key, event, time.monotonic())
        if event["kind"] != "program" and key not in tally.failed:
            self._status.setback = f"{job.node}: " * bool(job.node) + event["error"]

    def _count(self, stage: Stage, tally: Tally, open_keys: set[int], job: Job, event: Row) -> None:
        """An output that a job only found was made by one that had been given up, on a node that we do not know."""
        step, is_own = stage.step(key := event["key"]), event["event"] == "made"
        job.keys.pop(key, None)
        if is_own:
            tally.made(job.name, job.node, key)
        if key in open_keys:
            open_keys.remove(key)
            self._pace.add(stage.size_of(key))
            self._status.done += not stage.merging
            self._status.merges_done += stage.merging
        if stage.merging:
            self._makers[step["output"]] = job.node * is_own
        elif step["output"] not in self._recorded:
            self._recorded.add(step["output"])
            row = {"input": step["inputs"][0], "analysis": self._names[step["analysis"]], "output": step["output"]}
            where = {"node": job.node, "job": job.name, "program": job.program} if is_own else {}
            self._rows.append({**row, **where, **{k: event[k] for k in ("at", "seconds", "bytes") if k in event}})

    def _report(self, stage: Stage, key: int, last: Row, tries: int) -> None:
        step = stage.step(key)
        what = f"the merge of {len(step['inputs'])} outputs from {step['inputs'][0]}"
        row = {"input": what if stage.merging else step["inputs"][0], "analysis": self._names[step["analysis"]]}
        row |= {name: last[name] for name in ("node", "error", "log", "log_file")}
        self._rows.append({**row, "tries": tries, "at": round(time.time(), 3)})
        self._status.failed += 1
        self._status.failures += [{**row, "tries": tries}] * (len(self._status.failures) < _SHOWN_FAILURES)

    def _take_back(self, stage: Stage, tally: Tally, open_keys: set[int], halt: str) -> None:
        """Jobs that have not begun, and should not as they are."""
        dispatch, now = self._dispatch, time.monotonic()
        usable, hopeless, count = dispatch.usable, tally.hopeless, len(dispatch.jobs)
        avoided, is_idle = tally.avoided(usable, now), not any(job.has_begun for job in dispatch.jobs.values())
        for job in [job for job in dispatch.jobs.values() if job.stage == stage.name and not job.has_begun]:
            is_stuck = bool(job.shuns) and (usable <= job.shuns or (is_idle and now - job.since > AVOID_SECONDS))
            is_misplaced = job.pinned not in usable - avoided if job.pinned else not avoided <= job.shuns
            is_futile = bool(hopeless) and hopeless.issuperset(map(stage.analysis_of, job.keys))
            is_unwanted = halt or is_futile or job.plan != dispatch.digest
            if (is_stuck or is_misplaced or is_unwanted) and dispatch.withdraw(job):
                if is_stuck:
                    tally.anywhere(job.keys)
                tally.ended(job.name, open_keys.intersection(job.keys), usable, now)
        if len(dispatch.jobs) < count:
            dispatch.ask(now=True)

    def _submit(self, stage: Stage, tally: Tally, sizing: tuple[int, int]) -> None:
        dispatch, now = self._dispatch, time.monotonic()
        # With many queued, it waits for room for a whole array.
        if dispatch.room < sum(not job.has_begun for job in dispatch.jobs.values()) // 4:
            return
        for shuns, keys in tally.due(dispatch.usable, now):
            lots = list(islice(iter(lambda: stage.cut(keys, *sizing), []), dispatch.room))  # noqa: B023
            try:
                lots = lots and dispatch.submit(stage, lots, shuns)
            except RefusedError:
                if not shuns:
                    raise
                tally.anywhere(key for lot in lots for key in lot)
            keys.extendleft(reversed([key for lot in lots for key in lot]))

    def _describe(self, tally: Tally, jobs: Collection[Job], *, is_halted: bool) -> None:
        status, dispatch, now = self._status, self._dispatch, time.monotonic()
        status.running = sum(job.has_begun for job in jobs)
        status.queued, status.seconds_left = len(jobs) - status.running, self._pace.seconds_left(now)
        status.avoided, status.is_cancelled = sorted(tally.avoided(dispatch.usable, now)), is_halted
        status.retries, tally.retries = status.retries + tally.retries, 0
        status.waits_for_room = bool(dispatch.silent or (dispatch.full and not dispatch.refusals))
        waits = next((job.listed.why for job in jobs if job.listed and now - job.since > 15), "")
        if dispatch.silent:
            status.note = f"the scheduler does not answer; jobs go on ({' '.join(dispatch.silent.split())})"
        elif dispatch.full and not status.queued:
            status.note = f"no more jobs can be submitted for now: {' '.join(dispatch.full.split())}"
        else:
            status.note = f"the jobs wait: {waits}" if waits and not status.running else ""
        self._tell()

    def _tell(self) -> None:
        if (document := {**vars(self._status), "failures": list(self._status.failures)}) != self._told:
            self._folder.store("status", document, sync=self._status.is_over)
            self._told = document


class Pace:
    """Estimates the time left from the bytes done since the first job began."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._began = total, 0, 0.0

    def begin(self, now: float) -> None:
        self._began = self._began or now

    def add(self, size: int) -> None:
        self._done += size

    def seconds_left(self, now: float) -> int | None:
        return round((now - self._began) * (self._total - self._done) / self._done) if self._done else None

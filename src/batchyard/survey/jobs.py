"""Runs the probes as ordinary jobs, one for each worker. They come and go through a folder in the user's home."""

import base64
import io
import tarfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import ceil

from batchyard.batch.monitor import Monitor
from batchyard.batch.protocol import Queue, Submission, Worker
from batchyard.model.errors import BatchyardError, last_line
from batchyard.model.schema import shown_duration
from batchyard.probing.run import Answers, Bundle
from batchyard.progress import Progress
from batchyard.shell import line
from batchyard.survey.account import FOLDER, Account
from batchyard.tasks import each, polls

MOST_QUEUED = 100  # at once, as sites limit each user's jobs
_ASK_SECONDS = 5
_LAG_SECONDS = 60  # after which a shared file system shows what a job wrote
_JOB = """#!/bin/sh
cd {folder} || exit
sh run <probes >{number}.part 2>{number}.log && mv {number}.part {number}.done || mv {number}.log {number}.failed
"""
_COLLECT = """cd {folder}; : >touched
set -- $(find . -name '*.done' -o -name '*.failed')
[ $# = 0 ] || {{ tar -czf - "$@" | base64; rm "$@"; }}"""


class ProbeJobs:
    """With no `user`, the jobs are those of whoever is logged in."""

    def __init__(self, batch: Queue, account: Account, user: str, options: Sequence[str], progress: Progress) -> None:
        self._batch, self._account, self._user, self._options = batch, account, user, tuple(options)
        self._monitor, self._progress = Monitor(lambda: batch), progress
        self._jobs: dict[str, str] = {}  # by node, while they are awaited
        self._gone: dict[str, float] = {}
        self.answers: dict[str, Answers] = {}
        self.failures: dict[str, BatchyardError] = {}

    def run(self, nodes: Sequence[str], states: Mapping[str, Worker], bundle: Bundle, seconds: float) -> None:
        """Idle workers first. A job that has not run after so many seconds is cancelled."""
        self._nodes, self._bundle, self._sent = list(nodes), bundle, time.time()
        self._numbers = {node: number for number, node in enumerate(nodes)}
        for node in nodes:
            if node not in states or not states[node].takes_jobs:
                why = f"is {states[node].state}" if node in states else "has not joined"
                self._fail(node, f"takes no jobs: it {why}")
        left = deque(sorted((node for node in nodes if node not in self.failures), key=lambda n: states[n].has_jobs))
        make = f'mkdir -p -m 700 {FOLDER}; mktemp -d "$PWD/{FOLDER}/probe.XXXXXX"'
        self._folder, asked = line(self._account.script(make, "make a folder in the home").removesuffix("\n")), 0.0
        try:
            packed = base64.encodebytes(bundle.archive).decode()
            steps = (
                f"cd {self._folder}\n{line('printf', '%s', bundle.script)} >run\nbase64 -d >probes <<END\n{packed}END"
            )
            self._account.script(steps, "take the probes")
            for waited in polls(seconds, 0.5):
                each([left.popleft() for _ in range(min(len(left), MOST_QUEUED - len(self._jobs)))], self._submit, 4)
                if waited - asked > _ASK_SECONDS:
                    asked = waited
                    self._notice_ends()
                self._collect()
                if not (left or self._jobs):
                    break
            for node in (*left, *self._jobs):
                self._fail(node, f"did not run the job in {shown_duration(seconds)}; allow more with --wait")
        finally:
            with suppress(BatchyardError):
                self._batch.cancel(self._jobs.values())
            with suppress(BatchyardError):
                self._account.run(f"rm -rf {self._folder}; rmdir {FOLDER}")

    def _fail(self, node: str, why: str) -> None:
        self.failures[node] = BatchyardError(f"{node} {why}")
        self._progress.step(node, "failed", last=True)

    def _submit(self, node: str) -> None:
        script = _JOB.format(folder=self._folder, number=self._numbers[node])
        minutes = 1 + ceil(self._bundle.seconds / 60)
        try:
            job = Submission(self._user, node, script, options=self._options, minutes=minutes)
            (self._jobs[node],) = self._monitor.submit([job])
            self._progress.step(node, "waiting for its job")
        except BatchyardError as error:
            self._fail(node, f"got no job: {error}")

    def _notice_ends(self) -> None:
        with suppress(BatchyardError):
            listed, now = {job.id for job in self._monitor.look().fresh().jobs}, time.monotonic()
            for node, job in list(self._jobs.items()):
                if job not in listed and now - self._gone.setdefault(node, now) > _LAG_SECONDS:
                    del self._jobs[node]
                    self._fail(node, "left no answer in the home. Is that shared with it?")

    def _collect(self) -> None:
        if not (text := self._account.script(_COLLECT.format(folder=self._folder), "read the jobs' answers")):
            return
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(text))) as tar:
            said = {each.name.removeprefix("./"): file.read() for each in tar if (file := tar.extractfile(each))}
        for name, data in said.items():
            number, _, ending = name.partition(".")
            self._monitor.has_ended(self._jobs.pop(node := self._nodes[int(number)], ""))
            self.failures.pop(node, None)
            try:
                if ending == "failed":
                    raise BatchyardError(last_line(data))
                self.answers[node] = self._bundle.read(data, node, self._sent, time.time())
                self._progress.step(node, "probed", last=True)
            except BatchyardError as error:
                self._fail(node, f"could not run the probes: {error}")

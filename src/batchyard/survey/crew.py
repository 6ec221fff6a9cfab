"""Agents on many machines. All are ready before any gets an order, so they begin at the same moment."""

import json
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO, Any, Self

from batchyard.batch.protocol import as_user
from batchyard.model.errors import BatchyardError, InputError, last_line, printable
from batchyard.probing.run import WORKSPACE
from batchyard.progress import Progress
from batchyard.shell import line
from batchyard.ssh.link import Link, Pipes
from batchyard.survey.interpreter import packed
from batchyard.tasks import Task, deadline, each

MOST_MACHINES = 800  # each keeps a connection, and a process usually has 1,024 files
_READY_SECONDS = 600
_HELLO = b"batchyard's agent\n"

Way = Callable[[str], AbstractContextManager[Pipes]]  # to run a command on a machine


def over(link: Link, user: str = "") -> Way:
    become = f"{as_user(user)} --reset-env " if user else ""
    return lambda command: link.talking(f"exec {become}{command}")


def through(words: list[str]) -> Way:
    """A program of this machine, which takes the command as its last argument."""

    @contextmanager
    def talking(command: str) -> Iterator[Pipes]:
        with subprocess.Popen([*words, command], stdin=-1, stdout=-1, stderr=-1) as process:
            assert process.stdin and process.stdout and process.stderr
            yield Pipes(process.stdin, process.stdout, process.stderr)

    return talking


class Crew:
    """A machine that fails leaves it, and stops no other."""

    def __init__(self, ways: Mapping[str, Way], progress: Progress) -> None:
        if len(ways) > MOST_MACHINES:
            raise InputError(f"{len(ways)} machines are past the limit of {MOST_MACHINES} for one benchmark")
        self._ways, self._progress, self._stack = ways, progress, ExitStack()
        self._pipes: dict[str, Pipes] = {}
        self._complaints: dict[str, Task[bytes]] = {}
        self.ready: dict[str, dict[str, Any]] = {}  # with each one's model, cores and Python
        self.failures: dict[str, BatchyardError] = {}

    def __enter__(self) -> Self:
        packed()
        try:
            each(self._ways, self._start, 32)
        except BaseException:
            self.__exit__()
            raise
        self.ready = {name: self.ready[name] for name in self._ways if name in self.ready}
        return self

    def __exit__(self, *_: object) -> None:
        """An agent ends with its input, and its shell then removes its files."""
        for pipes in self._pipes.values():
            with suppress(OSError, EOFError):
                pipes.stdin.close()
        each([self._complaints[name] for name in self.ready], lambda task: task.wait(10))
        with suppress(OSError):
            self._stack.close()

    @contextmanager
    def _catching(self, name: str, seconds: float) -> Iterator[None]:
        try:
            with deadline(seconds, BatchyardError(f"it gave no answer in {seconds:.0f} s")):
                yield
            return
        except BatchyardError as error:
            why = str(error)
        except (OSError, EOFError, ValueError):
            said = self._complaints[name].result() if self._complaints[name].wait(5) else b""
            why = last_line(said) or "its agent has ended"
        self.ready.pop(name, None)
        self.failures[name] = BatchyardError(f"{name}: {printable(why)}")
        self._progress.step(name, "failed", last=True)

    def _start(self, name: str) -> None:
        agent = packed()
        steps = [
            "{ . /etc/profile; } </dev/null >/dev/null 2>&1",
            WORKSPACE,
            f"head -c {len(agent.archive)} | tar -xzmf - || exit",
            line("printf", "\\n%s", _HELLO.decode()),
            agent.command,
        ]
        self._progress.step(name, "getting ready")
        with self._catching(name, _READY_SECONDS):
            pipes = self._pipes[name] = self._stack.enter_context(self._ways[name](line("sh", "-c", "\n".join(steps))))
            self._complaints[name] = Task(pipes.stderr.read)
            for at in range(0, len(agent.archive), 1 << 16):
                pipes.stdin.write(agent.archive[at : at + (1 << 16)])
            pipes.stdin.flush()
            while pipes.stdout.readline(1 << 16) not in (_HELLO, b""):  # whatever a login prints
                pass
            self.ready[name] = _answer(pipes.stdout)

    def order(self, orders: Mapping[str, Mapping[str, object]], seconds: float) -> dict[str, dict[str, Any]]:
        """The answers of those that gave one."""
        answers = {}

        def one(name: str) -> None:
            with self._catching(name, seconds):
                (pipes := self._pipes[name]).stdin.write(json.dumps(orders[name]).encode() + b"\n")
                pipes.stdin.flush()
                answers[name] = _answer(pipes.stdout)

        each(orders, one)
        return {name: answers[name] for name in orders if name in answers}


def _answer(stream: IO[bytes]) -> dict[str, Any]:
    answer: dict[str, Any] = json.loads(stream.readline(1 << 20))
    if "error" in answer:
        raise BatchyardError(answer["error"])
    return answer

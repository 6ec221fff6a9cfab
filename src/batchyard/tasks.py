"""Concurrency. All knowledge of gevent is here, since pyinfra means to leave it."""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from gevent.monkey import get_original

__all__ = [
    "Event",
    "Once",
    "Semaphore",
    "Task",
    "blocking",
    "deadline",
    "each",
    "exit_on_interrupt",
    "file_lock",
    "forever",
    "pause",
    "polls",
    "unwinding_on_interrupt",
]

_TIDY_SECONDS = 3
_THREADS = 512  # a host that never answers keeps one

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


def _attempt(work: Callable[[], R]) -> Callable[[], R]:
    """Do the work now. The function that comes back gives its result or raises its error."""
    try:
        result = work()
    except Exception as caught:
        error = caught

        def fail() -> R:
            raise error

        return fail
    return lambda: result


class Task(Generic[R]):
    """Work in the background. Its error goes to whoever asks for the result, and is never printed."""

    def __init__(self, work: Callable[[], R]) -> None:
        self._greenlet = gevent.spawn(_attempt, work)

    def result(self) -> R:
        return self._greenlet.get()()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has ended."""
        self._greenlet.join(seconds)
        return bool(self._greenlet.ready())

    def cancel(self) -> None:
        self._greenlet.kill()


def each(items: Iterable[T], work: Callable[[T], R], at_once: int | None = None) -> list[R]:
    """Work on all items side by side. An error is raised only after every item had its turn."""
    turns = Semaphore(at_once or 1 << 30)

    def start(item: T) -> Task[R]:
        def in_turn() -> R:
            with turns:
                return work(item)

        return Task(in_turn)

    tasks = [start(item) for item in items]
    try:
        for task in tasks:
            task.wait()
    except BaseException:
        for task in tasks:
            task.cancel()
        raise
    return [task.result() for task in tasks]


class Once:
    """Does each keyed piece of work once, however many tasks ask for it."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, Task[Any]] = {}

    def __call__(self, key: Hashable, work: Callable[[], R]) -> R:
        if key not in self._tasks:
            self._tasks[key] = Task(work)
        task: Task[R] = self._tasks[key]
        return task.result()


def blocking(call: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Make a call that blocks in C, such as libvirt's, without stopping other tasks."""
    (threads := gevent.get_hub().threadpool).maxsize = _THREADS
    outcome: Callable[[], R] = threads.apply(_attempt, (lambda: call(*args, **kwargs),))
    return outcome()


def unwinding_on_interrupt(work: Callable[[], R], message: str) -> R:
    """On a signal to stop, the work's `finally` blocks run to their ends before the process exits."""
    greenlet, caught = gevent.spawn(_attempt, work), list[int]()

    def stop(number: int) -> None:
        if not caught:
            caught.append(number)
            with suppress(OSError):  # the terminal may be gone
                print(f"\n{message}", file=sys.stderr)
            greenlet.kill(block=False)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
        gevent.signal_handler(number, stop, number)
    result: Callable[[], R] = greenlet.get()
    if caught:
        if callable(result):
            result()  # the tidying may have failed
        raise SystemExit(128 + caught[0])
    return result()


def exit_on_interrupt(message: str = "Interrupted. The same command finishes the work.", status: int = 130) -> None:
    """gevent would print a traceback on Ctrl-C, and pyinfra would exit 0."""
    main = (hub := gevent.get_hub()).parent
    assert main is not None

    def leave(*_: object) -> None:
        os.write(2, f"\n{message}\n".encode())
        signal.signal(signal.SIGALRM, lambda *_: os._exit(status))
        signal.alarm(_TIDY_SECONDS)
        if gevent.getcurrent() is main:
            raise SystemExit(status)
        # In a task it would be raised again in all that wait for that one, also while the process exits.
        hub.loop.run_callback_threadsafe(main.throw, SystemExit(status))

    signal.signal(signal.SIGINT, leave)


def forever(call: Callable[[], object]) -> None:
    """Repeat a call that blocks in C, in a thread that ends with the process."""

    def repeat() -> None:
        while True:
            call()

    get_original("_thread", "start_new_thread")(repeat, ())


def pause(seconds: float) -> None:
    gevent.sleep(seconds)


def polls(seconds: float, every: float) -> Iterator[float]:
    """Yield the time waited so far: at once, then at intervals until `seconds` have passed."""
    start = time.monotonic()
    yield 0.0
    while time.monotonic() - start < seconds:
        gevent.sleep(every)
        yield time.monotonic() - start


@contextmanager
def deadline(seconds: float | None, error: Exception) -> Iterator[None]:
    with gevent.Timeout(seconds, error):
        yield


@contextmanager
def file_lock(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Exclude other processes. The kernel frees the lock of a holder that died."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        for waited in polls(float("inf"), 0.1):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not waited:
                    on_wait()
        yield

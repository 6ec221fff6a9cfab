"""Settings for the whole process, which only a command may make."""

import atexit
import gc
import os
import signal
import sys
from importlib import import_module

_TIDY_SECONDS = 3


def collect_garbage_rarely() -> None:
    """Imports make many objects and no garbage, and at exit none is worth finding. Together that is 0.15 s."""
    gc.set_threshold(250_000)
    atexit.register(gc.freeze)


def import_paramiko_alone() -> None:
    """It would spend 30 ms on `invoke`, to read SSH settings. OpenSSH reads those for us."""
    if "invoke" not in sys.modules:
        sys.modules["invoke"] = None  # type: ignore[assignment]
        import_module("paramiko")
        del sys.modules["invoke"]


def exit_on_interrupt(message: str = "Interrupted. The same command finishes the work.", status: int = 130) -> None:
    """gevent would print a traceback on Ctrl-C, and pyinfra would exit 0."""

    def leave(*_: object) -> None:
        os.write(2, f"\n{message}\n".encode())
        # The exit is raised in whichever task runs, and a thread of paramiko's would swallow it.
        signal.signal(signal.SIGALRM, lambda *_: os._exit(status))
        signal.alarm(_TIDY_SECONDS)
        raise SystemExit(status)

    signal.signal(signal.SIGINT, leave)

"""Settings for the whole process, which only a command may make."""

import atexit
import gc
import sys
from importlib import import_module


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

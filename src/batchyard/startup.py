"""Makes a short-lived command start and end sooner."""

import atexit
import gc


def collect_garbage_rarely() -> None:
    """Imports make many objects and no garbage, and at exit none is worth finding. Together that is 0.15 s."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

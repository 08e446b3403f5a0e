"""What kind of process this is, and how it will end."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable

# These releases refuse to start a thread once the main one has ended.
NO_LATE_THREADS = (3, 12) <= sys.version_info < (3, 12, 3)

_FIRST_PID = os.getpid()


def is_starting_worker() -> bool:
    """Whether `multiprocessing` is still setting this process up as a copy of its parent."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and getattr(module.current_process(), "_inheriting", False))


def is_worker() -> bool:
    """Whether `multiprocessing` started this process."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and module.parent_process()) or is_starting_worker()


def is_child() -> bool:
    return os.getpid() != _FIRST_PID or is_worker()


def at_exit(call: Callable[[], None]) -> None:
    """`atexit`, also for a child of `multiprocessing`, which leaves by `os._exit`."""
    atexit.unregister(call)  # a forked child inherits its parent's
    atexit.register(call)
    util = sys.modules.get("multiprocessing.util")
    if util and util.process.parent_process() is not None:
        util.Finalize(None, call, exitpriority=-100)

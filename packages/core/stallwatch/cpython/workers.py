"""Who a thread is, who started it, and how threads and tasks have died.

A dead thread, or a task that nobody holds, leaves no trace but its report, and a thread doesn't
know who started it. So both are noted as they happen.
"""

from __future__ import annotations

import functools
import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from stallwatch.cpython.patches import replaced
from stallwatch.model.guard import guarded


def thread_with(ident: object) -> threading.Thread | None:
    thread: threading.Thread | None = threading._active.get(ident)  # type: ignore[attr-defined]
    return thread


def all_threads() -> list[threading.Thread]:
    """`threading.enumerate` without its lock, which may be gevent's, or held by a stuck thread."""
    return list(threading._active.values())  # type: ignore[attr-defined]


def is_pool_worker(thread: threading.Thread) -> bool:
    target = vars(thread).get("_target")
    return type(target) is FunctionType and target.__module__ == "concurrent.futures.thread"


def owner_of(lock: Any) -> int | None:
    """The thread that holds an RLock."""
    found = re.search(r"owner=(\d+)", repr(lock))
    return (int(found[1]) or None) if found else None


@contextmanager
def noting_deaths(
    note: Callable[[threading.Thread | None, BaseException], object],
) -> Iterator[None]:
    """Call `note` for each thread, or with None for each task, that dies of an exception."""
    previous, logger = threading.excepthook, logging.getLogger("asyncio")

    def excepthook(report: threading.ExceptHookArgs) -> None:
        with guarded("noting a thread's death"):
            if report.exc_value is not None and report.thread is not None:
                note(report.thread, report.exc_value)
        previous(report)

    def note_task(record: logging.LogRecord) -> bool:
        with guarded("noting a task's death"):
            if record.exc_info and record.exc_info[1] and "never retrieved" in str(record.msg):
                note(None, record.exc_info[1])
        return True

    logger.addFilter(note_task)
    with replaced(threading, "excepthook", excepthook):
        yield
    logger.removeFilter(note_task)


@contextmanager
def noting_starts(note: Callable[[threading.Thread], object]) -> Iterator[None]:
    """Call `note`, on the starter's thread, for each new thread that could hold up the exit."""
    original = threading.Thread.start

    @functools.wraps(original)
    def start(self: threading.Thread) -> None:
        if not getattr(self, "_daemonic", True):
            with guarded("noting a thread's start"):
                note(self)
        original(self)

    with replaced(threading.Thread, "start", start):
        yield

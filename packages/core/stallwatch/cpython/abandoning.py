"""Makes a thread that can't be interrupted count as ended, for its pool, for `join` and at exit."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stallwatch.cpython.patches import Patch
from stallwatch.cpython.threads import abandoned, holding_exit, start_thread
from stallwatch.model.guard import guarded


class _Retired(BaseException):
    """Ends a pool's thread, whose place another has taken."""


class _Nobody:
    """Stands for the future of an abandoned job. A late result is dropped, and its thread ends."""

    def set_result(self, outcome: object) -> None:
        raise _Retired

    set_exception = set_result


def _is_no_retirement(record: logging.LogRecord) -> bool:
    return not record.exc_info or record.exc_info[0] is not _Retired


@contextmanager
def _dropping_the_filter() -> Iterator[None]:
    yield
    if not abandoned_count() and "concurrent.futures" in logging.root.manager.loggerDict:
        logging.getLogger("concurrent.futures").removeFilter(_is_no_retirement)


log_filter = Patch(_dropping_the_filter)  # which `take_job` adds when it is first needed


def take_job(item: Any) -> Any:
    """Take a running job's future away from it, for us to complete."""
    logging.getLogger("concurrent.futures").addFilter(_is_no_retirement)
    future, item.future = item.future, _Nobody()
    return future


def replace(thread: threading.Thread, pool: Any) -> None:
    """Give the thread's place in its pool, if it has one, to a new thread. Then release it."""
    successors: set[threading.Thread] = set()
    if pool is not None:
        with guarded("replacing a pool's thread"), pool._shutdown_lock:
            others = pool._threads - {thread}
            pool._threads = set(others)  # a new set, since `shutdown` may be going through the old
            # The pool may count the thread as idle from an earlier job, and then start no other.
            while pool._idle_semaphore.acquire(timeout=0):
                pass
            if pool._work_queue.qsize() > pool._shutdown:  # which has queued an end marker
                pool._adjust_thread_count()
            if pool._shutdown:
                successors = pool._threads - others
    if successors:  # `shutdown` knows only the old thread, and has to wait for the queued jobs
        start_thread(_release_after, thread, successors.pop())
    else:
        release(thread)


def _release_after(thread: threading.Thread, successor: threading.Thread) -> None:
    successor.join()
    release(thread)


def abandoned_count() -> int:
    """How many abandoned threads are still there."""
    return sum(thread in abandoned for thread in threading.enumerate())


def readmit(ident: int | None) -> None:
    """A thread of the user's own has come round after all."""
    abandoned.difference_update(t for t in threading.enumerate() if t.ident == ident)


def release(thread: Any) -> None:
    """Whoever joins the thread goes on, and so does the interpreter's exit."""
    with guarded("letting go of a thread"), suppress(RuntimeError):
        if handle := getattr(thread, "_os_thread_handle", None) or getattr(thread, "_handle", None):
            handle._set_done()
            # From 3.13 on, exit waits on a list in C that a thread leaves only by really ending.
            threading._thread_shutdown = _join_the_rest  # type: ignore[attr-defined]
        elif (lock := thread._tstate_lock) is not None:
            lock.release()


def _join_the_rest() -> None:
    while holding := holding_exit():
        holding[0].join()


def release_abandoned() -> None:
    for thread in list(abandoned):
        release(thread)


def count_waiters(future: Any) -> int:
    """How many threads and callbacks wait for a pool's future."""
    return len(future._condition._waiters) + len(future._waiters) + len(future._done_callbacks)

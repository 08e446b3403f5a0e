"""Keeps the garbage collector from running in the middle of a look."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stallwatch.cpython.threads import RLock

ROOM_FOR_A_LOOK = 199_999  # objects

_usual_thresholds: list[int] = []
_collector = RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_collector.acquire,
        after_in_parent=_collector.release,
        after_in_child=_collector.release,
    )
    os.register_at_fork(after_in_child=lambda: end_deferral())


@contextmanager
def collector_paused() -> Iterator[None]:
    """For reading other threads' frames, amid which the collector can run before 3.12.

    `sys._current_frames` holds the lock that threads need to start and end, so a finaliser can
    freeze the process. And in `f_back` one can let the thread free the frame, which is a crash.
    """
    if sys.version_info >= (3, 12):
        yield
        return
    with _collector:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


@contextmanager
def collector_deferred() -> Iterator[None]:
    """For work that makes many short-lived objects. They would set off collections that the program
    had no need of, and a full one holds the GIL for as long as the heap is large."""
    if not 0 < (usual := gc.get_threshold()[0]) < ROOM_FOR_A_LOOK:
        yield
        return
    _usual_thresholds.append(usual)
    gc.set_threshold(ROOM_FOR_A_LOOK)
    try:
        yield
    finally:
        end_deferral()


def end_deferral() -> None:
    """Also for work that will never finish, since it is stuck or was left behind by a fork."""
    if _usual_thresholds:
        usual = _usual_thresholds.pop()
        if gc.get_threshold()[0] == ROOM_FOR_A_LOOK:  # or else the program has set its own
            gc.set_threshold(usual)

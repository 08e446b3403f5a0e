"""Finds the thread or task that should have ended a wait, and died instead.

A dead worker is tied to a wait only if it could reach the very object that is waited on.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import FrameType, ModuleType, TracebackType
from typing import Any, NamedTuple

from stallwatch.cpython.frames import is_a, is_users, line_of
from stallwatch.cpython.patches import Patch, replaced
from stallwatch.model.guard import guarded
from stallwatch.model.names import plain

REMEMBERED = 64
MAX_REACH = 500


class Death(NamedTuple):
    what: str
    reach: frozenset[tuple[int, type]]


_deaths: deque[Death] = deque(maxlen=REMEMBERED)


@contextmanager
def _recording() -> Iterator[None]:
    """A dead thread, or a task that nobody holds, leaves no trace but its report."""
    previous = threading.excepthook

    def excepthook(report: threading.ExceptHookArgs) -> None:
        with guarded("noting a thread's death"):
            if report.exc_value is not None and report.thread is not None:
                _deaths.append(_death(f'the thread "{report.thread.name}"', report.exc_value))
        previous(report)

    def note_task(record: logging.LogRecord) -> bool:
        with guarded("noting a task's death"):
            if record.exc_info and record.exc_info[1] and "never retrieved" in str(record.msg):
                _deaths.append(_death("a task", record.exc_info[1]))
        return True

    logging.getLogger("asyncio").addFilter(note_task)
    with replaced(threading, "excepthook", excepthook):
        yield
    logging.getLogger("asyncio").removeFilter(note_task)


recording = Patch(_recording)


def dead_producer(subject: object, frames: list[FrameType]) -> str | None:
    """Say who died and of what, if a dead worker had to do with what these frames wait on."""
    held = [
        _death("a task" if is_a(value, asyncio.Future) else "a pool job", error)
        for value in _within_reach([frame for frame in frames if is_users(frame)])
        if (error := _error_of(value)) is not None
    ]
    key = (id(subject), type(subject))
    return next((death.what for death in (*held, *reversed(_deaths)) if key in death.reach), None)


def _error_of(value: Any) -> BaseException | None:
    # Not `exception()`, which would silence asyncio's own report.
    for kind in (asyncio.Task, concurrent.futures.Future):
        if type(value) is kind:
            error: BaseException | None = value._exception
            return error
    return None


def _death(who: str, error: BaseException) -> Death:
    trace: TracebackType | None = error.__traceback__
    frames = []
    while trace is not None:
        frames.append(trace.tb_frame)
        trace = trace.tb_next
    own = [frame for frame in frames if is_users(frame)]
    place = f" at {line_of(own[-1])} in {own[-1].f_code.co_name}" if own else ""
    reach = frozenset((id(value), type(value)) for value in _within_reach(own))
    return Death(
        f"{plain(who)} that could end the wait died of {type(error).__name__}{place}", reach
    )


def _within_reach(frames: list[FrameType]) -> Iterator[Any]:
    """The frames' variables, what those hold, and what those hold."""
    level = [value for frame in frames for value in list(frame.f_locals.values())]
    level += [f.f_globals[n] for f in frames for n in f.f_code.co_names if n in f.f_globals]
    for _ in range(3):
        yield from level
        level = list(islice((part for value in level for part in _parts(value)), MAX_REACH))


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple, set, deque):
        return list(islice(value, MAX_REACH))
    if type(value) is dict:
        return list(islice(value.values(), MAX_REACH))
    if is_a(value, type) or is_a(value, ModuleType):
        return []
    descriptor = next(
        (vars(k)["__dict__"] for k in type(value).__mro__ if "__dict__" in vars(k)), None
    )
    if inspect.isgetsetdescriptor(descriptor):
        return list(descriptor.__get__(value).values())
    return []

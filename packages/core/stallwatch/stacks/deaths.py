"""Finds the thread or task that should have ended a wait, and died instead.

A dead worker is tied to a wait only if it could reach the very object that is waited on. What is
remembered of it is text and ids, so it keeps nothing alive.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
import traceback
from collections import deque
from types import FrameType
from typing import NamedTuple

from stallwatch.cpython.coroutines import error_of
from stallwatch.cpython.frames import is_users, line_of
from stallwatch.cpython.patches import Patch
from stallwatch.cpython.variables import used_by, within_reach
from stallwatch.cpython.workers import noting_deaths

REMEMBERED = 64


class Death(NamedTuple):
    worker: type  # `Thread`, `Task`, or a pool's `Future`
    name: str | None  # a thread's
    error: str  # the exception's class
    place: str | None
    reach: frozenset[tuple[int, int]]  # the id of each object, and of its class


_deaths: deque[Death] = deque(maxlen=REMEMBERED)


def _note(thread: threading.Thread | None, error: BaseException) -> None:
    worker = asyncio.Task if thread is None else threading.Thread
    _deaths.append(_death(worker, thread.name if thread else None, error))


recording = Patch(lambda: noting_deaths(_note))


def dead_producer(subject: object, frames: list[FrameType]) -> Death | None:
    """The dead worker, if any, that had to do with what these frames wait on."""
    held = [
        _death(type(value), None, error)
        for value in within_reach(used_by(filter(is_users, frames)))
        if type(value) is asyncio.Task or type(value) is concurrent.futures.Future
        if (error := error_of(value)) is not None
    ]
    key = (id(subject), id(type(subject)))
    return next((death for death in (*held, *reversed(_deaths)) if key in death.reach), None)


def _death(worker: type, name: str | None, error: BaseException) -> Death:
    own = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    place = f"{line_of(own[-1])} in {own[-1].f_code.co_name}" if own else None
    reach = frozenset((id(value), id(type(value))) for value in within_reach(used_by(own)))
    return Death(worker, name, type(error).__name__, place, reach)

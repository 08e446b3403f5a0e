"""The user's line for a step that is finishing: its function's, or else the one that called it."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from stallwatch.cpython.frames import defined_at, is_users, line_of, module_of


def place_of(step: Any) -> str | None:
    """To be called on the step's own thread."""
    return _defined(step) or _calling() or next(filter(None, map(_around, step.lineage())), None)


def _defined(step: Any) -> str | None:
    origin, job = step.origin, step.job
    return defined_at(origin.function() if origin is not None else job and job[0])


def _calling() -> str | None:
    frame = sys._getframe()
    while module_of(frame) != "asyncio.events":  # beyond the event loop is only `asyncio.run`
        if is_users(frame):
            return line_of(frame)
        if frame.f_back is None:
            break
        frame = frame.f_back
    return None


def _around(step: Any) -> str | None:
    """The line of a step that waits for this one in another task or thread."""
    found = _defined(step) or (step.origin and step.origin.called_at)
    waiting = None if found or step.task is None else step.task.get_coro()
    while inspect.iscoroutine(waiting) and (frame := waiting.cr_frame) is not None:
        found = line_of(frame) if is_users(frame) else found
        waiting = waiting.cr_await
    return found or None

"""Finds who holds a lock. Only an RLock knows; for the rest, the `with` blocks tell."""

from __future__ import annotations

import asyncio
import re
import threading
from collections.abc import Iterator
from contextlib import _GeneratorContextManagerBase
from types import FrameType
from typing import Any

from stallwatch.cpython.frames import function_of, is_a, is_users, local
from stallwatch.stacks.source import attribute, held_by
from stallwatch.stacks.tasks import entered_by
from stallwatch.stacks.threads import RLOCK

_CONDITION_WAITS = ("threading.Condition.wait", "asyncio.locks.Condition.wait")
_ENTERING = "asyncio.locks._ContextManagerMixin.__aenter__"


def owner_of(lock: Any) -> int | None:
    """The thread that holds an RLock."""
    found = re.search(r"owner=(\d+)", RLOCK.__repr__(lock))
    return (int(found[1]) or None) if found else None


def locks_of(frames: list[FrameType], coroutines: list[Any], also: set[str]) -> list[Any]:
    """What an actor holds. Of library code, only the files in `also` are read."""
    held = [
        lock for each in coroutines for manager in entered_by(each) for lock in _behind(manager)
    ]
    for frame in frames[-2:]:
        if function_of(frame) == _ENTERING:  # it has `__aexit__` at hand, but not the lock yet
            _remove_once(held, _lock_of(local(frame, "self")))
    for frame in frames:
        if is_users(frame) or frame.f_code.co_filename in also:
            held += map(_lock_of, held_by(frame))
    if frames and function_of(frames[-1]) in _CONDITION_WAITS:  # lets go of its lock meanwhile
        released = _lock_of(local(frames[-1], "self"))
        held = [lock for lock in held if lock is not released]
    return held


def _behind(manager: Any) -> Iterator[Any]:
    """A lock, or the locks that a `@contextmanager` function holds at its `yield`."""
    if is_a(manager, _GeneratorContextManagerBase):
        generator: Any = manager.gen
        if getattr(generator, "ag_await", None) is None:
            for inner in entered_by(generator):
                yield from _behind(inner)
    else:
        yield _lock_of(manager)


def _lock_of(manager: Any) -> Any:
    is_condition = is_a(manager, threading.Condition) or is_a(manager, asyncio.Condition)
    return attribute(manager, "_lock") if is_condition else manager


def _remove_once(held: list[Any], lock: Any) -> None:
    for index in reversed(range(len(held))):
        if held[index] is lock:
            del held[index]
            return

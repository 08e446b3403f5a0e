"""Finds who holds a lock. Only an RLock knows; for the rest, the `with` blocks tell.

A semaphore's holders are known only if there are as many as it has permits. One more may be in a
paused generator or a callback, where no stack shows it.
"""

from __future__ import annotations

import linecache
import re
import tokenize  # noqa: F401  # or else `linecache` imports it, on our thread
from functools import lru_cache
from types import FrameType
from typing import Any

from stallwatch.cpython import sites
from stallwatch.cpython.coroutines import lock_of, managers_of
from stallwatch.cpython.frames import function_of, is_users, package_of
from stallwatch.cpython.variables import MISSING, attribute, local

_CONDITION_WAITS = ("threading.Condition.wait", "asyncio.locks.Condition.wait")
_LOCK_PACKAGES = ("asyncio", "threading", "contextlib", "anyio")


def taker_in(frames: list[FrameType]) -> FrameType | None:
    """The frame that asks for the lock which these frames wait for."""
    return next((f for f in reversed(frames) if package_of(f) not in _LOCK_PACKAGES), None)


def locks_of(frames: list[FrameType], coroutines: list[Any], package: str) -> list[Any]:
    """What an actor holds. Of the libraries that it runs, only `package` has its bytecode read."""
    held = [lock_of(manager) for each in coroutines for manager in managers_of(each)]
    for frame in frames[-3:] if coroutines else ():
        if frame.f_code.co_name == "__aenter__":  # it has `__aexit__` at hand, but no lock yet
            _remove_once(held, lock_of(local(frame, "self")))
    for frame in frames:
        if is_users(frame) or package_of(frame) == package:
            held += map(lock_of, sites.acquired_by(frame))
            held += () if coroutines else map(lock_of, sites.entered_by(frame))
    if frames and function_of(frames[-1]) in _CONDITION_WAITS:  # lets go of its lock meanwhile
        released = lock_of(local(frames[-1], "self"))
        held = [lock for lock in held if lock is not released]
    return held


def _remove_once(held: list[Any], lock: Any) -> None:
    for index in reversed(range(len(held))):
        if held[index] is lock:
            del held[index]
            return


def permits_of(semaphore: Any, taker: FrameType) -> int | None:
    """How many permits a semaphore was made with, if that can be told and stays so.

    A plain one doesn't remember. Its size is taken from the line that assigns it, in the file and
    under a name that the taker has for it.
    """
    source = _source(taker.f_code.co_filename)
    if ".release" in source:  # by hand, and so perhaps by somebody who holds none
        return None
    for name in ("_bound_value", "_initial_value"):
        if type(bound := attribute(semaphore, name)) is int:
            return bound
    code, owner = taker.f_code, local(taker, "self", MISSING)
    sizes = [
        int(size) if size.isdecimal() else local(taker, size, taker.f_globals.get(size))
        for name, size in _semaphores_in(code.co_filename)
        if local(taker, name, taker.f_globals.get(name)) is semaphore
        or attribute(owner, name) is semaphore
    ]
    return max(sizes) if sizes and all(type(size) is int for size in sizes) else None


@lru_cache(maxsize=32)
def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


@lru_cache(maxsize=32)
def _semaphores_in(file: str) -> list[tuple[str, str]]:
    """The name and the argument of each `name = Semaphore(argument)`."""
    pattern = r"(\w+)(?:: [\w.]+)? = [\w.]*Semaphore\((?:value=)?(.*)\)"
    lines = (line for line in _source(file).splitlines() if "Semaphore(" in line)
    return [(found[1], found[2] or "1") for line in lines if (found := re.search(pattern, line))]

"""Finds the futures and tasks that a timer may cancel or complete. Their wait is no deadlock.

A timer counts for whatever its callback can reach. One that wakes a task also counts for what that
task can reach, if the task's code cancels something. But a timeout around a whole run doesn't make
a deadlock in it any less of one, so a timer from outside counts only for tasks that steps started.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stallwatch.cpython import coroutines as inside
from stallwatch.cpython.coroutines import Timer
from stallwatch.cpython.variables import attribute, is_a, used_by, within_reach
from stallwatch.cpython.workers import all_threads
from stallwatch.tracking.steps import CURRENT


def is_in_step(timer: Timer) -> bool:
    step = timer.context.get(CURRENT) if timer.context is not None else None
    return step is not None and not step.closed


def timers(loops: Iterable[Any]) -> Iterator[Timer]:
    for loop in loops:
        yield from inside.timers_of(loop)
    for thread in all_threads():
        if any(kind.__name__ == "Timer" for kind in type(thread).__mro__):
            yield Timer([attribute(thread, name) for name in ("function", "args", "kwargs")], None)


def ended_by(timer: Timer, is_runs_own: Callable[[Any], bool]) -> list[Any]:
    """`is_runs_own` says whether a task has opened a run, or is outside all runs."""
    futures = _futures_in(timer.held, depth=4)
    woken = [
        t for each in futures if is_a(each, asyncio.Future) for t in inside.tasks_awaiting(each)
    ]
    for task in woken:
        frames = inside.frames_of(inside.coroutines_of(task))
        futures += _futures_in(used_by(f for f in frames if "cancel" in f.f_code.co_names), depth=3)
    if is_in_step(timer):
        return futures + woken
    return [each for each in futures if not (is_a(each, asyncio.Task) and is_runs_own(each))]


def is_future(value: object) -> bool:
    return is_a(value, asyncio.Future) or is_a(value, concurrent.futures.Future)


def _futures_in(values: list[Any], depth: int) -> list[Any]:
    # Through a future or a loop, everything can be reached.
    reached = within_reach(values, depth, stop=(asyncio.Future, asyncio.AbstractEventLoop))
    return list(filter(is_future, reached))

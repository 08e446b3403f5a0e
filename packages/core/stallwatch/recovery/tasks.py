"""Interrupts a stopped step that is suspended: an asyncio task, or a greenlet under gevent.

Either is suspended only where it waits, so any moment is safe. A task is cancelled, since that is
what async libraries clean up for. The first time, the user's code gets a `CancelledError` that is
a `TimeoutError` too, so that `except Exception` runs.
"""

from __future__ import annotations

import asyncio
from contextlib import ExitStack, suppress
from itertools import dropwhile
from types import FrameType
from typing import Any

from stallwatch.cpython import cancelling
from stallwatch.cpython.frames import function_of, is_users, module_of
from stallwatch.cpython.greenlets import call_on_hub, is_greenlet
from stallwatch.cpython.variables import is_a
from stallwatch.model.errors import StepTimeout
from stallwatch.model.guard import guarded
from stallwatch.recovery import resending, waking
from stallwatch.recovery.interrupts import Interrupts, error_of
from stallwatch.recovery.stops import Stage
from stallwatch.recovery.workers import is_shared
from stallwatch.stacks.blocks import Reason, Sighting, library_tail
from stallwatch.stacks.look import Look

_WAIT = "asyncio.tasks._wait"


class CancelledByTimeout(StepTimeout, asyncio.CancelledError):
    pass


class CancelledByError(Exception, asyncio.CancelledError):
    """For where a `TimeoutError`, being an `OSError`, would pass for a broken connection."""


def is_suspended(sighting: Sighting) -> bool:
    actor = sighting.actor
    return sighting.thread is None and (is_a(actor, asyncio.Task) or is_greenlet(actor))


def cancel(interrupts: Interrupts, sighting: Sighting, workers: list[Sighting], look: Look) -> None:
    step, stage = interrupts.step, interrupts.stage
    task: Any = sighting.actor
    tasks: list[Any] = [each for each in workers if is_a(each.actor, asyncio.Task)]
    # A task that the cancellation isn't passed on to, as behind `asyncio.wait`, needs its own.
    reached = {task, *(on for each in workers if _passes_on(each) for on in each.block.on)}
    own = [
        t.actor for t in tasks if t.actor not in reached and look.stacks.step_of(t.actor) is step
    ]
    softened = [each for each in tasks if stage is Stage.SOFT and _may_soften(each)]
    children = (waking.waker(step, each.block) for each in tasks if each.block.kind == "subprocess")
    kills = [kill for kill in children if kill is not None]
    for each in softened:
        resending.forbid(interrupts, each.frames)
    soft = {each.actor: _soft_error(each) for each in softened}
    direct = (t for t in tasks if t.block.reason is Reason.FUTURE)
    sharing = [t.actor for t in direct if is_shared(t.block.subject, step, look.stacks)]

    def on_its_loop() -> None:  # where it can't be running at the same time
        if not interrupts.applies or task.done():
            return
        interrupts.arrive(error_of(stage)())
        with ExitStack() as steered:
            for each in {*soft, *sharing}:
                spare = each in sharing
                steered.enter_context(cancelling.steering(each, soft.get(each), spare=spare))
            cancelling.cancel(task)
            for each in own:
                each.cancel()
        for kill in kills:
            with guarded("killing a child process"):
                kill()

    interrupts.count(look.now)
    with suppress(RuntimeError):  # its loop is closed
        task.get_loop().call_soon_threadsafe(on_its_loop)


def _passes_on(waiter: Sighting) -> bool:
    return waiter.block.relation == "works" and _WAIT not in map(function_of, waiter.frames[-1:])


def _may_soften(task: Sighting) -> bool:
    """An ordinary error in the task that reads an HTTP/2 connection fails all of its streams."""
    shares = any(module_of(frame).endswith(".http2") for frame in task.frames)
    return not shares and any(map(is_users, task.frames))


def _soft_error(task: Sighting) -> type[BaseException]:
    """A library that cleans up for a cancellation must get to see it. psycopg, for one, then ends
    the query on the server, which would otherwise take effect later."""
    inside = dropwhile(lambda frame: not _handles_cancellation(frame), library_tail(task.frames))
    hides_it = any("OSError" in frame.f_code.co_names for frame in list(inside)[1:])
    return CancelledByError if hides_it else CancelledByTimeout


def _handles_cancellation(frame: FrameType) -> bool:
    names, cancelled = frame.f_code.co_names, asyncio.CancelledError
    groups = (each for each in map(frame.f_globals.get, names) if type(each) is tuple)
    return cancelled.__name__ in names or any(e is cancelled for group in groups for e in group)


def throw(interrupts: Interrupts, sighting: Sighting, workers: list[Sighting], look: Look) -> None:
    greenlet: Any = sighting.actor
    error = error_of(interrupts.stage)()

    def on_its_hub() -> None:
        if interrupts.applies and not greenlet.dead:
            interrupts.arrive(error)
            greenlet.throw(error)

    interrupts.count(look.now)
    call_on_hub(greenlet, on_its_hub)

"""Cancels a task apart from the program's own cancellations, with an exception of our choice."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stallwatch.cpython.variables import is_a
from stallwatch.model.errors import causes_of

_OURS = "stopped by stallwatch"

# How many times we have cancelled a task, and how many requests it had from others before.
_requests: weakref.WeakKeyDictionary[asyncio.Task[Any], tuple[int, int]] = (
    weakref.WeakKeyDictionary()
)


def tasks_awaiting(future: Any) -> list[asyncio.Task[Any]]:
    owners = (getattr(call, "__self__", None) for call, _ in future._callbacks or ())
    return [each for each in owners if is_a(each, asyncio.Task)]


@contextmanager
def steering(
    task: asyncio.Task[Any], make: Callable[[], BaseException] | None, *, spare: bool
) -> Iterator[None]:
    """Enter this on the task's loop, and cancel the task, or one that awaits it, inside.

    The task wakes with what `make` returns. The future that it waits for is cancelled as usual, so
    that its owner cleans up as usual, unless that is to be spared for others who wait for it.
    """
    awaited = getattr(task, "_fut_waiter", None)
    callbacks = getattr(awaited, "_callbacks", None) or ()
    own = [(call, context) for call, context in callbacks if getattr(call, "__self__", 0) is task]
    if awaited is None or awaited.done() or len(own) != 1:
        yield
        return
    wake, context = own[0]
    requests = task.cancelling() + 1  # any beyond ours is the program's, and must get through

    def wake_with_ours(done: asyncio.Future[Any]) -> None:
        cancelled = done.cancelled() or isinstance(done.exception(), asyncio.CancelledError)
        if make and cancelled and task.cancelling() <= requests:
            done = task.get_loop().create_future()
            done.set_exception(make())
        wake(done)

    def cancel_only_the_wait(msg: object = None) -> bool:
        if awaited.remove_done_callback(wake_with_ours):
            stand_in = task.get_loop().create_future()
            stand_in.add_done_callback(wake_with_ours, context=context)
            stand_in.cancel(msg)
        return True

    awaited.remove_done_callback(wake)
    awaited.add_done_callback(wake_with_ours, context=context)
    if spare:
        awaited.cancel = cancel_only_the_wait
    try:
        yield
    finally:
        if spare:
            with suppress(AttributeError):  # two tasks of the step wait for it
                del awaited.cancel


def cancel(task: asyncio.Task[Any]) -> None:
    """Cancel a task in a way that `take_back` can undo."""
    ours, before = _requests.get(task, (0, task.cancelling()))
    _requests[task] = ours + 1, before
    task.cancel(_OURS)


def take_back(task: asyncio.Task[Any], error: BaseException | None) -> BaseException | None:
    """Undo our requests. Returns the cancellation to raise, if the program has made one too."""
    ours, before = _requests.pop(task, (0, 0))
    for _ in range(ours):
        task.uncancel()
    if task.cancelling() > before and isinstance(error, asyncio.CancelledError):
        return error if type(error) is asyncio.CancelledError else asyncio.CancelledError()
    # An earlier request counts only if the task was still cleaning up for it: some are swallowed.
    theirs = (each for each in causes_of(error) if type(each) is asyncio.CancelledError)
    return next((each for each in theirs if before and _OURS not in each.args), None)

"""Cancels a task apart from the program's own cancellations, with an exception of our choice."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from typing import Any

from stallwatch.model.errors import causes_of

_OURS = "stopped by stallwatch"

# How many times we have cancelled a task, and how many requests it had from others before.
_requests: weakref.WeakKeyDictionary[asyncio.Task[Any], tuple[int, int]] = (
    weakref.WeakKeyDictionary()
)


def exchange_cancellation(task: asyncio.Task[Any], make: Callable[[], BaseException]) -> None:
    """Call this on the task's loop, just before the task or one that awaits it is cancelled.

    The future that it waits for is cancelled as usual, so whatever owns that future cleans up as
    usual. Only the exception that the task wakes with is exchanged.
    """
    awaited = getattr(task, "_fut_waiter", None)
    callbacks = getattr(awaited, "_callbacks", None) or ()
    own = [(call, context) for call, context in callbacks if getattr(call, "__self__", 0) is task]
    if awaited is None or awaited.done() or len(own) != 1:
        return
    wake, context = own[0]
    requests = task.cancelling() + 1  # any beyond ours is the program's, and must get through

    def wake_with_ours(done: asyncio.Future[Any]) -> None:
        cancelled = done.cancelled() or isinstance(done.exception(), asyncio.CancelledError)
        if cancelled and task.cancelling() <= requests:
            done = task.get_loop().create_future()
            done.set_exception(make())
        wake(done)

    awaited.remove_done_callback(wake)
    awaited.add_done_callback(wake_with_ours, context=context)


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

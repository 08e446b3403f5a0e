"""Keeps a step that has had our timeout from trying again by itself.

Client libraries and retry decorators do that, though the first try may have had its effect. So the
step gets the timeout again whenever it connects, sends or sleeps. What it does in an `except` or
`finally` block for an error is clean-up, and gets through.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from stallwatch.cpython.frames import own_stack
from stallwatch.cpython.patches import Patch
from stallwatch.cpython.sleep import checking_async_sleep
from stallwatch.cpython.sockets import checking_sockets
from stallwatch.model.errors import StepTimeout
from stallwatch.recovery.interrupts import Interrupts

# The outermost frame of each job, thread or task that has been interrupted, until its stop ends.
_stopped: dict[Interrupts, FrameType] = {}


def forbid(interrupts: Interrupts, frames: list[FrameType]) -> None:
    for each in list(_stopped):
        if each.step.closed:  # and its watchdog too, or that would have allowed it
            allow(each)
    if frames:
        _stopped[interrupts] = frames[0]
        _checking.hold(interrupts.step.run.host)


def allow(interrupts: Interrupts) -> None:
    host = interrupts.step.run.host
    if _stopped.pop(interrupts, None) and all(
        each.step.run.host is not host for each in list(_stopped)
    ):
        _checking.release(host)


def check(sends: bool = False) -> None:
    # On an event loop a failed send would close a transport, which other tasks may be using.
    if _stopped and sys.exception() is None and not (sends and asyncio._get_running_loop()):
        frames = own_stack()
        for interrupts, frame in list(_stopped.items()):
            # The HTTP layer refuses requests itself, and spares a connection that others share.
            is_refused = interrupts.applies and not (sends and interrupts.in_request)
            if is_refused and interrupts.step.interrupted and frame in frames:
                raise StepTimeout


@Patch
@contextmanager
def _checking() -> Iterator[None]:
    with checking_sockets(check), checking_async_sleep(check):
        yield

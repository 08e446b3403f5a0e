"""Keeps a step that has had our timeout from trying again by itself.

Client libraries and retry decorators do that, though the first try may have had its effect. So the
step gets the timeout again whenever it connects, sends or sleeps. What it does in an `except` or
`finally` block for an error is clean-up, and gets through.
"""

from __future__ import annotations

import asyncio
import sys
from types import FrameType

from stallwatch.cpython.frames import stack_of
from stallwatch.cpython.patches import Patch
from stallwatch.cpython.sockets import checking_sockets
from stallwatch.model.errors import StepTimeout
from stallwatch.recovery.interrupts import Interrupts

# The outermost frame of each job, thread or task that has been interrupted, until its stop ends.
_stopped: dict[Interrupts, FrameType] = {}


def forbid(interrupts: Interrupts, frames: list[FrameType]) -> None:
    for ended in [
        each for each in list(_stopped) if each.step.closed
    ]:  # if its watchdog has closed
        allow(ended)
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
        frames = stack_of(sys._getframe())
        for interrupts, frame in list(_stopped.items()):
            if interrupts.applies and interrupts.step.interrupted and frame in frames:
                raise StepTimeout


_checking = Patch(lambda: checking_sockets(check))

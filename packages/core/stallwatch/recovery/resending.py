"""Keeps a client library from sending a request again when it gets our timeout.

Many retry by themselves on a timeout, and the first request may have had its effect. So until the
library's call that we interrupted has returned, each attempt to send is given the timeout again.
What it sends from an `except` or `finally` block is clean-up, and gets through.
"""

from __future__ import annotations

import asyncio
import sys
from itertools import takewhile
from types import FrameType

from stallwatch.cpython.frames import is_ours, is_users, stack_of
from stallwatch.cpython.patches import Patch
from stallwatch.cpython.sockets import checking_sockets
from stallwatch.model.errors import StepTimeout
from stallwatch.recovery.interrupts import Interrupts

# The outermost frame of each such call, for as long as its step is being stopped.
_calls: dict[Interrupts, FrameType] = {}


def forbid(interrupts: Interrupts, frames: list[FrameType]) -> None:
    """`frames` are those of the job or task that is about to get the timeout."""
    library = list(takewhile(lambda f: not is_users(f) and not is_ours(f), reversed(frames)))
    if library:
        _calls[interrupts] = library[-1]
        _checking.hold(interrupts)


def allow(interrupts: Interrupts) -> None:
    if _calls.pop(interrupts, None) is not None:
        _checking.release(interrupts)


def _check(connects: bool) -> None:
    if not _calls or sys.exception() is not None:
        return
    # On an event loop a failed send would close a transport, which other tasks may be using.
    if connects or asyncio._get_running_loop() is None:
        calls = list(_calls.values())
        if any(frame in calls for frame in stack_of(sys._getframe())):
            raise StepTimeout


_checking = Patch(lambda: checking_sockets(_check))

"""Raises `Interrupted` in another thread, in place, as Ctrl-C would in the main one.

The exception is queued on the thread and surfaces when that next runs Python code, so a thread
that is blocked has to be woken as well.
"""

from __future__ import annotations

import ctypes
import functools
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from stallwatch.cpython.patches import Patch, replaced
from stallwatch.model.errors import Interrupted
from stallwatch.recovery.orders import Order
from stallwatch.tracking.steps import CURRENT, Step

SLICE = 0.25

_wake_signal: int | None = None


def prepare(holder: object, *, recovering: bool) -> None:
    if recovering:
        _sliced_sleep.hold(holder)
    if threading.current_thread() is threading.main_thread():
        _signal_handler.hold(holder)


@contextmanager
def _handling_a_signal() -> Iterator[None]:
    global _wake_signal
    last = getattr(signal, "SIGRTMAX", 0)
    numbers = (n for n in (last - 3, last - 4, getattr(signal, "SIGURG", 0)) if n > 0)
    free = next((n for n in numbers if signal.getsignal(n) in (signal.SIG_DFL, _woken)), None)
    if (_wake_signal := free) is not None:
        signal.signal(_wake_signal, _woken)
    yield
    if can_signal(threading.get_ident()) and free is not None:  # only the main thread may undo it
        signal.signal(free, signal.SIG_DFL)


_signal_handler = Patch(_handling_a_signal)
_sliced_sleep = Patch(lambda: replaced(time, "sleep", _Sleep()))


def _woken(number: int, frame: FrameType | None) -> None:
    """Running any handler is enough: the queued exception surfaces in it, and ends the wait."""


def can_signal(thread: int) -> bool:
    """A signal ends even `time.sleep` and `Lock.acquire`, but only on the main thread."""
    ours = _wake_signal is not None and signal.getsignal(_wake_signal) is _woken
    return ours and thread == threading.main_thread().ident


def wake_by_signal(thread: int) -> None:
    if _wake_signal is not None:
        signal.pthread_kill(thread, _wake_signal)


def queue_exception(
    order: Order, step: Step, thread: int, anchor: FrameType | None, place: int
) -> bool:
    """False if the step has ended, or if the frame `anchor` is no longer at `place`."""
    send = ctypes.pythonapi.PyThreadState_SetAsyncExc
    ident, kind, lineage = (
        ctypes.c_ulong(thread),
        ctypes.py_object(Interrupted),
        set(step.lineage()),
    )
    # No call or backward jump comes between the test and `send`, so the GIL is held throughout.
    if step.armed and step.order is order and (anchor is None or anchor.f_lasti == place):
        order.struck |= lineage
        order.fired = True
        send(ident, kind)
        return True
    return False


class _Sleep:
    """`time.sleep`, in slices while in a step that may be recovered: nothing else can wake it."""

    def __init__(self) -> None:
        self._sleep = time.sleep
        functools.update_wrapper(self, self._sleep)

    def __call__(self, seconds: Any, /) -> None:
        step = CURRENT.get()
        long = type(seconds) in (int, float) and seconds > SLICE
        if long and step is not None and step.run.host.settings.on_stall.recovers:
            end = time.monotonic() + seconds
            while (seconds := end - time.monotonic()) > SLICE:
                self._sleep(SLICE)
            seconds = max(seconds, 0)
        self._sleep(seconds)

    def __reduce__(self) -> str:
        return "sleep"

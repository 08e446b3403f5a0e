"""Raises `Interrupted` in another thread, in place, as Ctrl-C would in the main one.

The exception is queued on the thread and surfaces when that next runs Python code, so a thread
that is blocked has to be woken as well.
"""

from __future__ import annotations

import functools
import signal
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, Any

from stallwatch.model.errors import Interrupted
from stallwatch.tracking.steps import CURRENT

if TYPE_CHECKING:
    from stallwatch.recovery.orders import Order
    from stallwatch.tracking.steps import Step

SLICE = 0.25

_wake_signal: int | None = None
_prepared = False


def prepare(*, recovering: bool) -> None:
    global _wake_signal, _prepared
    if recovering and not isinstance(time.sleep, _Sleep):
        time.sleep = _Sleep()
    if _prepared or threading.current_thread() is not threading.main_thread():
        return
    _prepared = True
    last = getattr(signal, "SIGRTMAX", 0)
    for number in (last - 3, last - 4, getattr(signal, "SIGURG", 0)):
        if number > 0 and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _woken)
            _wake_signal = number
            return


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
    import ctypes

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
        if long and step is not None and step.run.watchdog.settings.on_stall.recovers:
            end = time.monotonic() + seconds
            while (seconds := end - time.monotonic()) > SLICE:
                self._sleep(SLICE)
            seconds = max(seconds, 0)
        self._sleep(seconds)

    def __reduce__(self) -> str:
        return "sleep"

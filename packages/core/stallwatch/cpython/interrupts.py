"""Raises an exception in another thread, at exactly the instruction where that thread stands.

While we hold the GIL, every other thread is either inside a C call or at one of the interpreter's
checks for pending work. An exception that is queued for it surfaces at that check, or as soon as
the call returns. So the caller can choose the place, provided that the thread can't move between
the last look at it and the sending. `safe_points` says which places are fit.
"""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from operator import eq, is_, methodcaller, not_
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stallwatch.cpython.collector import collector_paused
from stallwatch.cpython.frames import stack_of, top_frames
from stallwatch.cpython.patches import Patch
from stallwatch.cpython.threads import monotonic, real_ident, sleep

_set_async_exception = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)

_QUICK = 1e-5  # the interval at which threads switch while one is being followed

# An object, the name of an attribute, and the value that this must have.
Condition = tuple[object, str, object]


class Place(NamedTuple):
    """Where a thread was seen to stand."""

    thread: int
    frames: list[FrameType]  # outermost first
    offset: int  # of the innermost frame's instruction

    @property
    def top(self) -> FrameType:
        return self.frames[-1]


def place_of(thread: int) -> Place | None:
    if (top := top_frames().get(thread)) is None:
        return None
    offset = top.f_lasti
    return Place(thread, stack_of(top), offset)


@contextmanager
def sampling(thread: int, seconds: float) -> Iterator[Iterator[Place]]:
    """The places that a running thread passes. It gets the GIL for microseconds between two."""

    def places() -> Iterator[Place]:
        end = monotonic() + seconds
        while (place := place_of(thread)) is not None:
            yield place
            if monotonic() > end:
                return
            sleep(1e-6)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(min(interval, _QUICK))
    try:
        yield places()
    finally:
        if interval > _QUICK:  # or another thread is sampling too, and will put it back
            sys.setswitchinterval(interval + 1e-7)  # it is cut to whole microseconds


class _PromptLanding:
    """From 3.13 on, a thread that has given up the GIL at a check notices a queued exception only
    at the check after it. A callback before its next instruction makes that come at once."""

    LASTS = 1.0  # a thread that takes longer is inside a call, and has its check right after that

    def __init__(self) -> None:
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._tool: int | None = None
        self._waiting: dict[object, tuple[CodeType, float]] = {}

    def arming(self, key: object, code: CodeType) -> Iterable[Any]:
        """Steps for `all`."""
        monitoring = self._monitoring
        if sys.version_info >= (3, 13) and self._tool is None:
            self._tool = next((n for n in (4, 3, 5) if monitoring.get_tool(n) is None), None)
            if self._tool is not None:
                monitoring.use_tool_id(self._tool, "stallwatch")
                monitoring.register_callback(self._tool, monitoring.events.INSTRUCTION, self._check)
        if self._tool is None:
            return ()
        self._waiting[key] = code, monotonic() + self.LASTS
        events = [monitoring.events.INSTRUCTION]
        return map(not_, map(monitoring.set_local_events, [self._tool], [code], events))

    def _check(self, code: CodeType, offset: int) -> None:
        for key, (_, until) in list(self._waiting.items()):
            if monotonic() > until:
                self.disarm(key)

    def disarm(self, key: object) -> None:
        code, _ = self._waiting.pop(key, (None, 0))
        if code and not any(other is code for other, _ in list(self._waiting.values())):
            self._monitoring.set_local_events(self._tool, code, 0)

    @contextmanager
    def keeping_its_tool(self) -> Iterator[None]:
        yield
        for key in list(self._waiting):
            self.disarm(key)
        if (tool := self._tool) is not None:
            self._tool = None
            self._monitoring.register_callback(tool, self._monitoring.events.INSTRUCTION, None)
            self._monitoring.free_tool_id(tool)


_prompt_landing = _PromptLanding()
monitoring_tool = Patch(_prompt_landing.keeping_its_tool)  # which the first interrupt takes


class _Echo(BaseException):
    pass


def send(
    place: Place,
    error: type[BaseException],
    on_landing: Callable[[BaseException], None],
    conditions: Iterable[Condition],
) -> bool:
    """Queue an exception, if the thread still stands there and the conditions hold.

    `on_landing` runs on that thread, before any of its handlers.
    """
    if any(frame.f_code.co_qualname == "Thread.start" for frame in place.frames):
        # Its caller has yet to note the new thread, which on Python 3.11 has the same id, too.
        return False

    def landing(self: BaseException) -> None:
        error.__init__(self)
        _prompt_landing.disarm(landing)
        on_landing(self)

    # The interpreter takes only a class, and makes the instance where it raises it.
    kind = type(error.__name__, (error,), {"__init__": landing, "__module__": error.__module__})
    owners, names, values = zip((place.top, "f_lasti", place.offset), *conditions, strict=True)
    sent: list[int] = []
    # `all` runs these in C. No bytecode comes between them, even under a tracer or a profiler,
    # so the GIL is held from the first check to the sending.
    tops = map(methodcaller("get", place.thread), iter(sys._current_frames, None))
    in_one_go: list[Iterable[Any]] = [
        map(is_, [place.top], tops),
        map(eq, map(getattr, owners, names), values),
        _prompt_landing.arming(landing, place.top.f_code),
        map(is_, map(sent.append, map(_set_async_exception, [place.thread], [kind])), [None]),
    ]
    if sys.version_info < (3, 12):
        # A queued exception raises a flag for the whole interpreter, on which traced threads spin.
        # Taking one ourselves lowers it. The other thread raises it again when it wakes.
        in_one_go.append(map(_set_async_exception, [real_ident()], [_Echo]))
    with collector_paused(), suppress(_Echo):
        all(chain(*in_one_go))
    if sent != [1]:
        _prompt_landing.disarm(landing)
    return sent == [1]


def send_to_waiter(condition: Any, waiter: Any, send: Callable[[], bool]) -> bool:
    """Interrupt and wake one thread in `Condition.wait`, as a `notify` for it alone would.

    Holding the condition's lock keeps a real `notify` from being spent on that thread.
    """
    if not condition.acquire(False):
        return False
    try:
        if waiter not in condition._waiters or not send():
            return False
        condition._waiters.remove(waiter)
        waiter.release()
        return True
    finally:
        condition.release()


def _on_signal(number: int, frame: FrameType | None) -> None:
    """Running any handler is enough: the queued exception surfaces in it, and ends the wait."""


def _candidates() -> list[int]:
    last = getattr(signal, "SIGRTMAX", 0)
    return [number for number in (last - 3, last - 4, getattr(signal, "SIGURG", 0)) if number > 0]


def _signal_with(handler: object) -> int | None:
    return next((each for each in _candidates() if signal.getsignal(each) is handler), None)


@contextmanager
def _handling_a_signal() -> Iterator[None]:
    if _signal_with(_on_signal) is None and (free := _signal_with(signal.SIG_DFL)):
        signal.signal(free, _on_signal)
    yield
    if (ours := _signal_with(_on_signal)) and is_main_thread():
        signal.signal(ours, signal.SIG_DFL)


wake_signal = Patch(_handling_a_signal)  # to be held from the main thread only


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def can_signal(thread: int) -> bool:
    """A signal ends even `Lock.acquire`, but only on the main thread."""
    return thread == threading.main_thread().ident and _signal_with(_on_signal) is not None


def wake_by_signal(thread: int) -> None:
    if number := _signal_with(_on_signal):
        signal.pthread_kill(thread, number)

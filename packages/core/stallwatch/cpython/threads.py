"""Threads, locks and a clock that stay real, whatever the program patches and whenever it does.

gevent and eventlet turn threads into greenlets, which run only while the program yields. freezegun
stops the clock. A watchdog can't depend on either, so it uses its own copies of `_thread` and
`time`. Its threads are also left out of `threading.enumerate()`, where a program that joins or
counts its threads would meet them, and they block signals, which are for the program's threads.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import BuiltinImporter
from importlib.util import module_from_spec
from math import inf
from typing import Any


def _own_copy(name: str) -> Any:
    spec = BuiltinImporter.find_spec(name)
    assert spec is not None
    BuiltinImporter.exec_module(module := module_from_spec(spec))
    return module


_thread, _time = _own_copy("_thread"), _own_copy("time")

START_PATIENCE = 5.0

monotonic: Callable[[], float] = _time.monotonic
sleep: Callable[[float], None] = _time.sleep
real_ident: Callable[[], int] = _thread.get_ident
Lock: Callable[[], threading.Lock] = _thread.allocate_lock
RLock: Callable[[], threading.RLock] = _thread.RLock


# A thread's own faults must reach it, and `faulthandler`.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT", "SIGSYS", "SIGTRAP")
_SIGNALS: set[int] = _signal.valid_signals() - {getattr(_signal, name, 0) for name in _FAULTS}
_sigmask: Any = getattr(_signal, "pthread_sigmask", None)

# Each thread of ours, by the system's id, with the signals that the program had blocked then.
_ours: dict[int, Collection[int]] = {}
_ended: deque[int] = deque(maxlen=100)  # the system lists these for a moment longer
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ours.clear)


def start_thread(run: Callable[..., object], *args: object) -> None:
    """Start a thread of the operating system. Like a daemon, it doesn't hold up the exit.

    This waits until the thread runs. Until then Python 3.11 gives it its starter's id, so it would
    get an exception that is meant for the starter. At the limit on threads it raises RuntimeError.
    """
    started = Signal()

    def begin(programs_mask: Collection[int]) -> None:
        _ours[me := _thread.get_native_id()] = programs_mask
        started.set()
        try:
            run(*args)
        finally:
            _ended.append(me)
            _ours.pop(me, None)

    with _blocking(_SIGNALS) as before:  # the new thread inherits this, so no signal can slip in
        _thread.start_new_thread(begin, (_ours.get(_thread.get_native_id(), before),))
    started.wait(START_PATIENCE)


@contextmanager
def _blocking(signals: Collection[int] | None) -> Iterator[Collection[int]]:
    """Block just these signals on this thread. Gives those that were blocked before."""
    if signals is None or _sigmask is None:
        yield ()
        return
    before = _sigmask(_signal.SIG_BLOCK, ())
    try:
        _sigmask(_signal.SIG_SETMASK, signals)
        yield before
    finally:
        _sigmask(_signal.SIG_SETMASK, before)


def with_programs_signals(work: Callable[[], object]) -> None:
    """For work that may start the program's threads or child processes, which inherit the mask.

    A signal that is pending stays blocked, since the program is going to ask for it.
    """
    mask = _ours.get(_thread.get_native_id()) if _sigmask else None
    with _blocking(None if mask is None else {*mask, *_signal.sigpending()}):
        work()


def count_programs_threads() -> int:
    """As the system counts them, which only Linux tells. Elsewhere this raises OSError."""
    return len({*map(int, os.listdir("/proc/self/task"))} - {*_ours, *_ended})


def current_greenlet() -> Any:
    """A weak reference to the running greenlet: one that the program drops is ended at once."""
    getcurrent = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    return getcurrent and weakref.ref(getcurrent())


def unlist_thread() -> None:
    """`logging` enters any thread that it meets in `threading.enumerate()`. Take this one out."""
    threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]


def own_cpu_clock() -> Callable[[], float]:
    """A function with which any thread can read the calling thread's CPU time, or else 0."""
    if not hasattr(_time, "pthread_getcpuclockid"):
        return float
    clock = _time.pthread_getcpuclockid(real_ident())
    return lambda: float(_time.clock_gettime(clock))


class Signal:
    """Wakes one waiter, once. It runs no Python code under a lock, so a finaliser may set it."""

    def __init__(self) -> None:
        self._unset = Lock()
        self._unset.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # it is set already
            self._unset.release()

    def wait(self, timeout: float = inf) -> bool:
        return self._unset.acquire(timeout=-1 if timeout == inf else max(timeout, 0.0))


def at_main_end(call: Callable[[], None]) -> None:
    """Call this when the main thread ends. `atexit` comes only after all other threads have."""
    if threading.main_thread().is_alive():
        # The newest hook runs first, and that of the pools waits for their threads. The module is
        # not imported at the top, because importing it fails once the main thread has ended.
        __import__("concurrent.futures.thread")
        threading._register_atexit(call)  # type: ignore[attr-defined]


abandoned: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def holding_exit() -> list[threading.Thread]:
    """The threads that the process will wait for."""
    others = (t for t in threading.enumerate() if t is not threading.main_thread())
    return [t for t in others if not t.daemon and t not in abandoned and t.is_alive()]

"""The one watchdog thread, and the life of the process around it: suspension, fork and exit."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be older than ours)
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from stallwatch.cpython.frames import stopped_in_debugger
from stallwatch.model.guard import guarded
from stallwatch.recovery import interrupts, threads
from stallwatch.stacks import deaths

if TYPE_CHECKING:
    from stallwatch.watchdog import Watchdog

TICK = 0.1
SLOW_TICK = 0.5  # while nothing is due, only to notice a suspension
LINGER = 5.0  # after the last run, so that a string of short runs needs no waking
LOST_TIME = 0.5  # a tick that comes this late means that the process was not running
EXIT_FLUSH = 5.0
# These releases refuse to start a thread once the main one has ended.
NO_LATE_THREADS = (3, 12) <= sys.version_info < (3, 12, 3)

_FIRST_PID = os.getpid()


def is_starting_worker() -> bool:
    """Whether `multiprocessing` is still setting this process up as a copy of its parent."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and getattr(module.current_process(), "_inheriting", False))


def is_worker() -> bool:
    """Whether `multiprocessing` started this process."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and module.parent_process()) or is_starting_worker()


def is_child() -> bool:
    return os.getpid() != _FIRST_PID or is_worker()


class Process:
    def __init__(self) -> None:
        # Weak, so that a watchdog that nobody uses any more takes its threads with it.
        self._watchdogs: weakref.WeakSet[Watchdog] = weakref.WeakSet()
        self._owing: list[Watchdog] = []  # those with work left, which must not be collected
        self._hooked = False
        self.farewells: list[Callable[[float], None]] = []  # last at exit, given the time left
        self._reset()
        if hasattr(os, "fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._alarm = threading.Event()
        self._asleep = False
        self._served = False
        self._stirred = -inf
        self.next_tick = -inf  # what falls due before this has to wake the thread
        self._last_host: threading.Thread | None = None
        self.latest: Watchdog | None = None  # the one that reports for the process as a whole
        self.main_ended: float | None = None
        self.hosts: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # threads that ran runs
        self.serving = False  # a run has started since the main thread ended

    def serve(self, watchdog: Watchdog) -> None:
        with self._lock:
            self._watchdogs.add(watchdog)
            if not self._hooked:
                self._hooked = True
                deaths.start_recording()
                atexit.register(self._at_exit)
                if threading.main_thread().is_alive():
                    with guarded("watching for the main thread's end"):
                        threading._register_atexit(self._at_main_end)  # type: ignore[attr-defined]
            if not self._served and (util := sys.modules.get("multiprocessing.util")):
                # A child of multiprocessing leaves by os._exit, which skips atexit.
                self._served = True
                if util.process.parent_process() is not None:
                    util.Finalize(None, self._at_exit, exitpriority=-100)
            if watchdog.threaded:
                self.latest = watchdog
                if self._thread is None:
                    self._thread = threading.Thread(
                        target=self._run, name="stallwatch", daemon=True
                    )
                    self._thread.start()

    def forget(self, watchdog: Watchdog) -> None:
        with self._lock:
            self._watchdogs.discard(watchdog)
            if self.latest is watchdog:
                self.latest = None

    def note_run(self) -> None:
        if (thread := threading.current_thread()) is not self._last_host:
            self._last_host = thread
            self.hosts.add(thread)
            interrupts.prepare(recovering=False)
        if self.main_ended is not None:
            self.serving = True
        if self._asleep:
            self.wake()

    def wake(self) -> None:
        self._asleep, self.next_tick = False, -inf
        self._alarm.set()

    def _all(self) -> list[Watchdog]:
        with self._lock:
            return list(self._watchdogs)

    def _plan(self, now: float) -> float:
        """How long to sleep. Each waking costs the program its GIL, so there are few."""
        self._asleep = True  # before the scan, so that whatever it misses wakes us
        self.next_tick = inf
        self._owing = [each for each in self._all() if each.threaded and each.busy]
        if self._owing:
            self._stirred = now
        if self.main_ended is None and now > self._stirred + LINGER:
            return inf
        due = min((each.due for each in self._owing), default=inf)
        pause = TICK if self.main_ended is not None else min(max(due - now, TICK), SLOW_TICK)
        self._asleep, self.next_tick = False, now + pause - TICK
        return pause

    def _run(self) -> None:
        last, spent, skipped = time.monotonic(), time.process_time(), False
        while True:
            if (pause := self._plan(time.monotonic())) < inf:
                self._alarm.wait(pause)
            else:
                self._alarm.wait()
                last, spent, pause = time.monotonic(), time.process_time(), TICK
                self._stirred = last
            self.next_tick = -inf
            self._alarm.clear()
            now, working = time.monotonic(), time.process_time() - spent
            elapsed, last, spent = now - last, now, spent + working
            lost = elapsed - pause - working
            with guarded("looking at the runs"):
                if stopped_in_debugger():
                    self._tick(now, elapsed)
                elif lost > LOST_TIME:
                    self._tick(now, elapsed - working)  # it may have begun early in the pause
                # Late, but busy: the GIL was held. Other threads get a tick to show that they live.
                elif not (skipped := elapsed > pause + LOST_TIME and not skipped):
                    self._tick(now, 0.0)

    def _tick(self, now: float, lost: float) -> None:
        if lost and self.main_ended is not None:
            self.main_ended += lost
        for watchdog in self._all():
            if watchdog.threaded and (watchdog.busy or self.main_ended is not None):
                if lost:
                    watchdog.discount(lost, now)
                watchdog.look(now)

    def _at_main_end(self) -> None:
        self.main_ended = time.monotonic()
        threads.release_abandoned()
        self.wake()

    def _at_exit(self) -> None:
        self.main_ended = None
        deadline = time.monotonic() + EXIT_FLUSH
        for watchdog in self._all():
            watchdog.close(max(deadline - time.monotonic(), 0.1))
        for farewell in self.farewells:
            with guarded("leaving"):
                farewell(max(deadline - time.monotonic(), 0.1))

    def _after_fork(self) -> None:
        watchdogs = list(self._watchdogs)
        self._reset()
        for watchdog in watchdogs:
            watchdog.after_fork()


process = Process()

"""The one thread that has every watchdog look at its runs, and the process's fork and exit."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable
from math import inf
from typing import Protocol

from stallwatch.cpython import fork_warning, processes
from stallwatch.cpython.abandoning import release_abandoned
from stallwatch.cpython.frames import stopped_in_debugger
from stallwatch.cpython.threads import Lock, at_main_end, holding_exit, monotonic
from stallwatch.engine.isolation import Isolation
from stallwatch.engine.workers import Occasion, Worker, supervisor
from stallwatch.model.guard import guarded

TICK = 0.1
SLOW_TICK = 0.5  # while nothing is due, only to notice a suspension
LINGER = 5.0  # after the last run, so that a string of short runs needs no waking
LOST_TIME = 0.5  # a tick that comes this late means that the process was not running
EXIT_FLUSH = 5.0
OVERDUE = 30.0  # a look that takes this long is stuck, even if the supervisor can't say so
SHARE_OF_CPU = 0.02  # ticks that cost more than this come further apart, up to SLOW_TICK


class Scheduled(Protocol):
    """An engine, as the scheduler sees it."""

    threaded: bool
    isolation: Isolation

    @property
    def busy(self) -> bool: ...
    def next_look(self, now: float) -> float: ...
    def look(self, now: float) -> None: ...
    def discount(self, seconds: float, now: float) -> None: ...
    def take_over(self) -> None: ...
    def after_fork(self) -> None: ...
    def close(self, timeout: float) -> None: ...


# Weak, so that a watchdog that nobody uses any more takes its threads with it.
Engines = dict[weakref.ref[Scheduled], None]


class Scheduler:
    def __init__(self) -> None:
        self._engines: Engines = {}
        self._made: Engines = {}  # those with no thread yet, too
        self._owing: list[Scheduled] = []  # those with work left, which must not be collected
        self.farewells: list[Callable[[float], None]] = []  # last at exit, given the time left
        self._reset()
        if hasattr(os, "fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        self._worker: Worker | None = None
        self._lock = Lock()
        self._hooked = self._asleep = self._skipped = False
        self._stirred = self.next_tick = -inf  # what falls due before the tick must wake the thread
        self._pause = inf
        self._cost = 0.0  # of a tick, on average
        self._ticked, self._spent = monotonic(), 0.0
        self._look_took = 0.0
        self._last_thread: Callable[[], threading.Thread | None] = lambda: None
        self._run_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._main_ended: float | None = None
        self._serving = False  # a run has started since the main thread ended

    def tell_of_forks(self, engine: Scheduled) -> None:
        _add(self._made, engine)

    def serve(self, engine: Scheduled) -> None:
        _add(self._engines, engine)
        with self._lock:
            if engine.threaded and self._worker is None:
                self._worker = Worker(
                    "watchdog",
                    self,
                    self._work,
                    progress=self._progress,
                    on_replace=self._take_over,
                ).start()
                self.wake()
            if not self._hooked:
                self._hooked = True
                processes.at_exit(self._at_exit)
                with guarded("watching for the main thread's end"):
                    at_main_end(self._at_main_end)

    def forget(self, engine: Scheduled) -> None:
        self._engines.pop(weakref.ref(engine), None)
        fork_warning.remove_filter()  # `subprocess` calls the handlers of a fork, but doesn't warn

    def note_run(self) -> bool:
        """A run opens. True if the last one opened on another thread."""
        if self._main_ended is not None:
            self._serving = True
        if self._asleep:
            self.wake()
        if (thread := threading.current_thread()) is self._last_thread():
            return False
        self._last_thread = weakref.ref(thread)
        self._run_threads.add(thread)
        return True

    def wake(self) -> None:
        self._asleep, self.next_tick = False, -inf
        if self._worker is not None:
            self._worker.wake()
        if self.lacks_thread:
            self._asleep = True  # so that the next run tries again

    @property
    def lacks_thread(self) -> bool:
        return self._worker is not None and not self._worker.has_thread

    @property
    def is_stuck(self) -> bool:
        """One of its threads is stuck, replaced or not. In a finaliser, it stops all collection."""
        overdue = self._pause < inf and monotonic() > self._ticked + OVERDUE
        return self._worker is not None and (self._worker.has_stuck_thread or overdue)

    def leaving_since(self, engine: Scheduled) -> float | None:
        """When the main thread ended, for the one engine that reports for the whole process.

        None in a server, whose runs start on the threads that are left.
        """
        if self._main_ended is None or self._serving or [engine] != self._threaded()[-1:]:
            return None
        return None if any(t in self._run_threads for t in holding_exit()) else self._main_ended

    def _threaded(self) -> list[Scheduled]:
        return [engine for engine in _living(self._engines) if engine.threaded]

    def _progress(self) -> object:
        return [engine.isolation.finished for engine in self._threaded()]

    def _take_over(self) -> None:
        self._pause = inf  # the program ran on meanwhile, so no time was lost
        for engine in self._threaded():
            engine.take_over()

    def _work(self, _: Occasion) -> float:
        self.next_tick = -inf
        began = time.thread_time()
        with guarded("looking at the runs"):
            supervisor.check_itself()
            self._tick()
        self._look_took = (now := monotonic()) - self._ticked
        self._pause = pause = self._plan(now)
        self._cost += (min(time.thread_time() - began, TICK) - self._cost) / 8
        return pause

    def _tick(self) -> None:
        now, spent = monotonic(), time.process_time()
        elapsed, working = now - self._ticked, spent - self._spent
        # A slow look, as with a plugin that waits, is no lateness if the process ran meanwhile.
        waited = elapsed - (self._look_took if supervisor.has_run_since(self._ticked) else 0.0)
        self._ticked, self._spent = now, spent
        lost = 0.0
        if self._pause == inf:
            self._stirred = now
        elif stopped_in_debugger():
            lost = elapsed
        elif waited - self._pause - working > LOST_TIME:
            lost = waited - working  # the suspension may have begun early in the pause
        # Late, but busy: the GIL was held. Other threads get a tick to show that they live.
        elif waited > self._pause + LOST_TIME and not self._skipped:
            self._skipped = True
            return
        self._skipped = False
        if lost and self._main_ended is not None:
            self._main_ended += lost
        for engine in self._threaded():
            if engine.busy or self._main_ended is not None:
                with guarded("looking at the runs"):
                    if lost:
                        engine.discount(lost, now)
                    engine.look(now)

    def _plan(self, now: float) -> float:
        """How long to sleep. Each waking costs the program its GIL, so there are few."""
        self._asleep = True  # before the scan, so that whatever it misses wakes us
        self.next_tick = inf
        self._owing = [engine for engine in self._threaded() if engine.busy]
        if self._owing:
            self._stirred = now
        if self._main_ended is None and now > self._stirred + LINGER:
            return inf
        due = min((engine.next_look(now) for engine in self._owing), default=inf)
        shortest = min(max(self._cost / SHARE_OF_CPU, TICK), SLOW_TICK)
        pause = shortest if self._main_ended else min(max(due - now, shortest), SLOW_TICK)
        self._asleep, self.next_tick = False, now + pause - TICK if shortest == TICK else -inf
        return pause

    def _at_main_end(self) -> None:
        self._main_ended = monotonic()
        release_abandoned()
        self.wake()

    def _at_exit(self) -> None:
        self._main_ended = None
        deadline = monotonic() + EXIT_FLUSH
        for engine in _living(self._engines):
            engine.close(max(deadline - monotonic(), 0.1))
        for farewell in self.farewells:
            with guarded("leaving"):
                farewell(max(deadline - monotonic(), 0.1))

    def _after_fork(self) -> None:
        self._reset()
        for engine in _living(self._made):
            engine.after_fork()


def _add(engines: Engines, engine: Scheduled) -> None:
    engines[weakref.ref(engine, lambda gone: engines.pop(gone, None))] = None


def _living(engines: Engines) -> list[Scheduled]:
    return [engine for each in list(engines) if (engine := each()) is not None]


scheduler = Scheduler()

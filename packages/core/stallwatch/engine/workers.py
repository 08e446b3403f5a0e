"""stallwatch's own threads, and how a stuck one is replaced.

The program's code can land on any thread: the garbage collector runs a finaliser wherever it is
set off, and a dropped stream's finaliser may wait for ever. So a supervisor checks each worker
twice a second, and gives a stuck one a new thread. The scheduler checks the supervisor in turn.

A process at its limit of threads can't start ours. A worker then tries again whenever it is woken,
and at each check.
"""

from __future__ import annotations

import gc
import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Literal

from stallwatch.cpython import threads
from stallwatch.cpython.threads import Signal, monotonic
from stallwatch.model.guard import fault, guarded, warn_once

Occasion = Literal["due", "flush", "stop"]

CHECK_EVERY = 0.5
LONGEST_GAP = 1.0  # between two checks, in a process that has not been suspended
PATIENCE = 4  # in checks, which unlike seconds don't pass while the process is suspended
PATIENCE_IF_COMPUTING = 20
COMPUTING = 0.02  # seconds of CPU time, from one check to the next


@dataclass(eq=False)
class _Thread:
    patience: int = 1  # doubled with each replacement, so that work that is only slow gets done
    ident: int = 0
    cpu_time: Callable[[], float] = float
    started: bool = False
    working: bool = False
    seen: tuple[object, float] = (None, 0.0)  # its progress and CPU time at the last check
    checks: int = 0  # in a row, without progress


class Worker:
    """Calls `work(occasion)` on a thread, and again after as many seconds as that returns.

    The thread ends with `owner`, which `work` must therefore not refer to. Work may block, as a
    channel does, so it counts as stuck only while the collector is. Work that must not block gives
    `progress`, a value that keeps changing, and `on_replace`, which frees what the old thread held.
    """

    def __init__(
        self,
        name: str,
        owner: object,
        work: Callable[[Occasion], float],
        *,
        progress: Callable[[], object] | None = None,
        on_replace: Callable[[], None] | None = None,
    ) -> None:
        self.name, self._work = name, work
        self._progress, self._on_replace = progress, on_replace
        self._alarm, self._starting = Signal(), threads.Lock()
        self._calls: deque[tuple[Occasion, Signal]] = deque()
        self._rounds = self._stuck = 0
        self._stopping = self.ended = False
        self._finalizer = weakref.finalize(owner, self.ask, "stop")
        self._finalizer.atexit = False
        self._thread = _Thread()

    def start(self) -> Worker:
        self._start_thread()
        supervisor.add(self)
        return self

    def _start_thread(self) -> None:
        thread = self._thread
        if thread.started or self.ended or not self._starting.acquire(blocking=False):
            return
        try:
            if not thread.started:
                threads.start_thread(self._run, thread)
                thread.started = True
        except RuntimeError:
            self.ended = self._stopping
            warn_once("the process can start no more threads, so alerts may be late until it can")
        finally:
            self._starting.release()

    @property
    def has_thread(self) -> bool:
        return self._thread.started

    @property
    def is_current(self) -> bool:
        """Whether the caller is this worker's thread, and has not been replaced."""
        return threads.real_ident() == self._thread.ident

    @property
    def has_stuck_thread(self) -> bool:
        return self._stuck > 0

    def wake(self) -> None:
        self._alarm.set()
        self._start_thread()

    def ask(self, occasion: Occasion) -> Signal:
        """Have the work done now. The signal is set when it has been."""
        self._calls.append((occasion, done := Signal()))
        self._stopping |= occasion == "stop"
        self.wake()
        if self.ended:
            done.set()
        return done

    def call(self, occasion: Occasion, timeout: float) -> bool:
        """`ask`, and wait. False if it took too long."""
        return self.ask(occasion).wait(timeout if self.has_thread else 0.0)

    def _run(self, me: _Thread) -> None:
        me.ident, me.cpu_time = threads.real_ident(), threads.own_cpu_clock()
        me.started = True  # even if its starter was interrupted
        while not self.ended:
            me.working = True
            supervisor.note_work()
            stopping, asked = self._stopping, [occasion for occasion, _ in list(self._calls)]
            delay = 1.0
            try:
                delay = self._work("stop" if stopping else "flush" if "flush" in asked else "due")
            except BaseException as error:  # nothing may end this thread
                fault(f"the {self.name} thread", error)
            threads.unlist_thread()
            if self._thread is not me:
                self._stuck -= 1
                return
            self._rounds += 1
            self.ended, me.working, me.patience = stopping, False, 1
            for _ in range(len(self._calls if stopping else asked)):
                self._calls.popleft()[1].set()
            if not stopping:
                self._alarm.wait(delay)
        self._finalizer.detach()

    def check(self) -> bool:
        """Replace the thread if it is stuck. Returns whether it is at work or has lately been."""
        self._start_thread()
        thread, spent = self._thread, 0.0
        with suppress(OSError):  # it has just ended
            spent = thread.cpu_time()
        progress = self._rounds, self._progress and self._progress()
        (before, spent_before), thread.seen = thread.seen, (progress, spent)
        thread.checks = thread.checks + 1 if thread.working and progress == before else 0
        patience = PATIENCE_IF_COMPUTING if spent > spent_before + COMPUTING else PATIENCE
        if thread.checks >= patience * thread.patience and (
            self._progress is not None or (not self._stuck and _collector_is_stuck())
        ):
            self._replace(thread)
        return thread.working or progress != before or not thread.started

    def _replace(self, stuck: _Thread) -> None:
        self._stuck += 1
        self._thread = _Thread(2 * stuck.patience)
        if self._on_replace is not None:
            self._on_replace()
        self._start_thread()
        warn_once(f"its {self.name} thread is stuck in a finaliser or a plugin, and is replaced")


def _collector_is_stuck() -> bool:
    """While one collection is under way, on whichever thread, no other starts."""
    if not gc.isenabled():
        return False
    before = gc.get_stats()
    gc.collect(0)
    return gc.get_stats() == before


class Supervisor:
    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._workers: dict[weakref.ref[Worker], None] = {}
        self._own: Worker | None = None
        self._asleep = False
        self._checked = self._ran = self._resumed = -inf

    def add(self, worker: Worker) -> None:
        if worker is self._own:
            return
        workers = self._workers
        workers[weakref.ref(worker, lambda gone: workers.pop(gone, None))] = None
        if self._own is None:
            self._own = Worker("supervisor", self, self._check_all, progress=int)
            self._own.start()
        elif not worker.has_thread:
            self._own.wake()

    @property
    def workers(self) -> list[Worker]:
        return [worker for each in list(self._workers) if (worker := each()) and not worker.ended]

    def note_work(self) -> None:
        if self._asleep and self._own is not None:
            self._asleep = False
            self._own.wake()

    def check_itself(self) -> None:
        if self._own is not None and (now := monotonic()) >= self._checked + CHECK_EVERY:
            self._checked = now
            self._own.check()

    def has_run_since(self, when: float) -> bool:
        """Whether its checks have come without a gap, which shows that the process was running."""
        return monotonic() < self._ran + LONGEST_GAP and self._resumed <= when

    def _check_all(self, _: Occasion) -> float:
        if (now := monotonic()) >= self._ran + LONGEST_GAP:
            self._resumed = now
        self._ran = now
        self._asleep, active = True, False  # before the checks, so that what they miss wakes it
        for worker in self.workers:
            with guarded(f"checking on the {worker.name} thread"):
                active |= worker.check()
        if not active:
            return inf
        self._asleep = False
        return CHECK_EVERY


supervisor = Supervisor()

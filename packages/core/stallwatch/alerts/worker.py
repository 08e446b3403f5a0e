"""A thread for a plugin whose work comes due with time, and not only with an incident."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from math import inf
from queue import Empty, SimpleQueue
from typing import Literal

from stallwatch.model.guard import guarded

Occasion = Literal["due", "flush", "stop"]


class Worker:
    """Calls `work(occasion)`, and again after as many seconds as that returns.

    The thread ends with `owner`, which `work` must therefore not refer to.
    """

    def __init__(self, name: str, owner: object, work: Callable[[Occasion], float]) -> None:
        # A SimpleQueue may be used from a finalizer, and after a fork.
        self._calls: SimpleQueue[tuple[Occasion, threading.Event | None]] = SimpleQueue()
        self._name, self._work = name, work
        self._finalizer = weakref.finalize(owner, self._calls.put, ("stop", None))
        self._finalizer.atexit = False
        threading.Thread(target=self._run, name=f"stallwatch-{name}", daemon=True).start()

    def wake(self) -> None:
        if self._calls.empty():
            self._calls.put(("due", None))

    def call(self, occasion: Occasion, timeout: float) -> bool:
        """Have the work done now. False if it took too long."""
        if not (self._finalizer.detach() if occasion == "stop" else self._finalizer.alive):
            return True
        done = threading.Event()
        self._calls.put((occasion, done))
        return done.wait(timeout)

    def _run(self) -> None:
        occasion: Occasion = "due"
        delay = 0.0
        while occasion != "stop":
            try:
                occasion, done = self._calls.get(timeout=None if delay == inf else max(delay, 0))
            except Empty:
                occasion, done = "due", None
            delay = 1.0
            with guarded(f"the {self._name} thread"):
                delay = self._work(occasion)
            if done is not None:
                done.set()
        while not self._calls.empty():  # calls that raced with the stop
            if (done := self._calls.get()[1]) is not None:
                done.set()

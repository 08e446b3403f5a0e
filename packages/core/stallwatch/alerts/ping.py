"""`ping_url`: tells an outside dead man's switch that work is getting done.

A thread reads the times that steps stamp anyway, so a step does nothing for it. Of the four pings
that a minute may have, one is kept for the exit.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from math import inf

from stallwatch.alerts.endpoint import Endpoint
from stallwatch.alerts.push import Undelivered
from stallwatch.cpython.processes import is_child
from stallwatch.cpython.threads import Lock, monotonic
from stallwatch.engine.engine import Engine
from stallwatch.engine.hooks import hookimpl
from stallwatch.engine.scheduler import scheduler
from stallwatch.engine.workers import Occasion, Worker
from stallwatch.model.guard import log

PER_MINUTE = 4
SPACING = 20.0
ATTEMPTS = 3  # for the same progress: told any later, it would vouch for a program that has hung
POLL = 0.25
PATIENCE, PATIENCE_IN_CHILD = 2.0, 0.5  # how long a flush or the exit waits for a ping

# A process is idle only if all of these are: they may well share a URL.
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
# By pid and URL, since a program may make a watchdog for each job.
_paces: dict[tuple[int, str], _Pace] = {}


class Ping:
    __name__ = "ping"

    def __init__(self, url: str) -> None:
        self._endpoint = Endpoint("ping_url", url)
        self.name = f"the ping at {self._endpoint.origin}"

    def send(self) -> None:
        self._endpoint.request("GET")

    @hookimpl
    def stallwatch_start(self, engine: Engine) -> None:
        _engines.add(engine)
        self._engine = weakref.ref(engine)
        self._pace = _Pace(self.name, self._endpoint, engine)
        if engine.threaded:  # the times of other clocks don't compare
            for key, pace in list(_paces.items()):
                if pace.is_spent():
                    _paces.pop(key, None)
            self._pace = _paces.setdefault((os.getpid(), str(self._endpoint.url)), self._pace)
        self._pace.join(engine)

    @hookimpl
    def stallwatch_flush(self, timeout: float) -> None:
        self._pace.flush(timeout)

    @hookimpl
    def stallwatch_stop(self) -> None:
        if (engine := self._engine()) is not None:
            self._pace.leave(engine)


class _Pace:
    """Pings one URL. Its thread outlives the last watchdog for as long as a ping is owed."""

    def __init__(self, name: str, endpoint: Endpoint, first: Engine) -> None:
        self._name, self._endpoint = name, endpoint
        self._clock, self._lingers = first.clock, first.threaded
        self._lock = Lock()
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()
        self.worker: Worker | None = None
        self._joined = 0
        self._sent = deque([-inf] * PER_MINUTE, maxlen=PER_MINUTE)
        self._progress = self._parting_progress = -inf
        self._attempts_left = 0
        self._failing = self._overdue = self._last_word = False

    def join(self, engine: Engine) -> None:
        with self._lock:
            self._engines.add(engine)
            self._joined += 1
            self.worker = self.worker or Worker("ping", self, self._work).start()

    def leave(self, engine: Engine) -> None:
        """The only watchdog's close is as good as the exit. One of a series leaves room for it."""
        with self._lock:
            self._parting_progress = max(self._parting_progress, engine.last_progress)
            self._engines.discard(engine)
            self._last_word = self._joined == 1
        self.flush(engine.time_to_close / 2)  # the store's goodbye comes after this

    def exit(self, timeout: float) -> None:
        self._last_word = True
        self.flush(timeout)

    def flush(self, timeout: float) -> None:
        """A ping that has had all its patience is not waited for again."""
        patience = PATIENCE_IN_CHILD if is_child() else PATIENCE
        if (worker := self.worker) is not None:
            timeout = 0.0 if self._overdue else min(timeout, patience)
            if not worker.call("flush", timeout) and timeout == patience:
                self._overdue = True

    def is_spent(self) -> bool:
        return bool(self._joined) and not self.worker and monotonic() > self._sent[-1] + 60

    def _work(self, occasion: Occasion) -> float:
        if occasion == "stop":
            return inf
        with self._lock:
            engines = list(self._engines)
            last_word, self._last_word = self._last_word, False
        green, now = self._look(engines), self._clock()
        has_room = now > self._sent[0 if last_word else 1] + 60
        owed = self._attempts_left > 0
        if occasion == "due" and not last_word:
            owed = (owed or green) and now >= self._sent[-1] + SPACING
        if owed and has_room:
            self._sent.append(now)
            self._send()
        with self._lock:
            self._overdue = False
            owed = self._attempts_left > 0 and self._lingers
            unseen = self._last_word or self._parting_progress > self._progress
            if self.worker and not (self._engines or owed or unseen):
                self.worker.call("stop", 0)
                self.worker = None
        return POLL

    def _look(self, engines: list[Engine]) -> bool:
        """Note any progress. True if the process is well without it."""
        progress = max([self._parting_progress, *(each.last_progress for each in engines)])
        if progress > self._progress:
            self._progress, self._attempts_left = progress, ATTEMPTS
        idle_is_well = any(each.pings_when_idle for each in engines)
        if idle_is_well and not any(each.busy for each in list(_engines)):
            return True
        return any(run.humans for each in engines for run in list(each.runs))

    def _send(self) -> None:
        try:
            self._endpoint.request("GET")
        except Undelivered as error:
            self._attempts_left = max(self._attempts_left - 1, 0) if error.passing else 0
            if not self._failing:
                log.warning("stallwatch: %s failed: %s", self._name, error)
            self._failing = True
        else:
            self._attempts_left, self._failing = 0, False


def _at_exit(timeout: float) -> None:
    deadline = monotonic() + timeout
    for (pid, _), pace in list(_paces.items()):
        if pid == os.getpid():
            pace.exit(max(deadline - monotonic(), 0.0))


scheduler.farewells.append(_at_exit)

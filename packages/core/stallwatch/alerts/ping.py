"""`ping_url`: tells an outside dead man's switch that work is getting done.

A thread reads the times that steps stamp anyway, so a step does nothing for it. Of the four pings
that a minute may have, one is kept for the exit.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from stallwatch.alerts.endpoint import Endpoint
from stallwatch.alerts.push import Undelivered
from stallwatch.alerts.worker import Occasion, Worker
from stallwatch.guard import log
from stallwatch.hooks import hookimpl

if TYPE_CHECKING:
    from stallwatch.watchdog import Watchdog

PER_MINUTE = 4
SPACING = 20.0
ATTEMPTS = 3  # for the same progress: told any later, it would vouch for a program that has hung
POLL = 0.25
PATIENCE = 2.0  # how long a flush or the exit waits for a ping

# A process is idle only if all of these are: they may well share a URL.
_watchdogs: weakref.WeakSet[Watchdog] = weakref.WeakSet()


class Ping:
    __name__ = "ping"

    def __init__(self, url: str) -> None:
        self._endpoint = Endpoint("ping_url", url)
        self.name = f"the ping at {self._endpoint.origin}"
        self._pid = 0

    def send(self) -> None:
        self._endpoint.request("GET")

    @hookimpl
    def stallwatch_start(self, watchdog: Watchdog) -> None:
        _watchdogs.add(watchdog)
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._pace = _Pace(self.name, self._endpoint, weakref.ref(watchdog), watchdog.clock)
        self._worker = Worker("ping", self, self._pace.ping_if_owed)

    @hookimpl
    def stallwatch_flush(self, timeout: float) -> None:
        self._worker.call("flush", min(timeout, PATIENCE))

    @hookimpl
    def stallwatch_stop(self) -> None:
        self._worker.call("stop", PATIENCE)


class _Pace:
    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        watchdog: weakref.ref[Watchdog],
        clock: Callable[[], float],
    ) -> None:
        self._name, self._endpoint, self._watchdog, self._clock = name, endpoint, watchdog, clock
        self._sent = deque([-inf] * PER_MINUTE, maxlen=PER_MINUTE)
        self._progress = -inf
        self._attempts_left = 0
        self._failing = False

    def ping_if_owed(self, occasion: Occasion) -> float:
        green, now = self._look(), self._clock()
        has_room = now > self._sent[0 if occasion == "stop" else 1] + 60
        owed = self._attempts_left > 0
        if occasion == "due":
            owed = (owed or green) and now >= self._sent[-1] + SPACING
        if owed and has_room:
            self._sent.append(now)
            self._send()
        return POLL

    def _look(self) -> bool:
        """Note any progress. True if the process is well without it."""
        if (watchdog := self._watchdog()) is None:
            return False
        if (progress := watchdog.last_progress) > self._progress:
            self._progress, self._attempts_left = progress, ATTEMPTS
        if watchdog.settings.ping_when_idle and not any(each.busy for each in list(_watchdogs)):
            return True
        return any(run.humans for run in list(watchdog.runs))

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

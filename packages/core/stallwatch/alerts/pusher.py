"""The plugin behind every push channel: folds storms, retries, and reports what was lost."""

from __future__ import annotations

import weakref
from math import inf

from stallwatch.alerts.push import Channel, Push, Undelivered
from stallwatch.alerts.storms import Storms
from stallwatch.cpython.threads import Lock, monotonic, sleep
from stallwatch.engine.engine import Engine
from stallwatch.engine.hooks import hookimpl
from stallwatch.engine.workers import Occasion, Worker
from stallwatch.model.guard import log
from stallwatch.model.incident import Incident

BACKOFF = (0.5, 2.0, 8.0)  # the pauses between attempts
MAX_RETRY_AFTER = 30.0
SHORTEST_PAUSE = 0.1  # while a flush is waiting
OVERRUN = 0.05  # a flush that fails must outlast its caller's wait, or it would pass for done


class Pusher:
    __name__ = "push"

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    @hookimpl
    def stallwatch_start(self, engine: Engine) -> None:
        known = weakref.ref(engine)  # one that nobody uses takes the thread with it
        self._outbox = _Outbox(self.channel, Storms(lambda: getattr(known(), "open_elsewhere", ())))
        self._worker = Worker("push", self, self._outbox.send_due).start()

    @hookimpl
    def stallwatch_incident(self, incident: Incident) -> None:
        with self._outbox.lock:
            self._outbox.storms.add(incident, monotonic())
        self._worker.wake()

    @hookimpl
    def stallwatch_flush(self, timeout: float) -> None:
        self._outbox.hurry = True
        if not self._worker.call("flush", timeout + OVERRUN):
            log.warning(
                "stallwatch: %s is slow, and not every alert has reached it", self.channel.name
            )
        self._outbox.hurry = False

    @hookimpl
    def stallwatch_stop(self) -> None:
        self._worker.call("stop", 0)


class _Outbox:
    def __init__(self, channel: Channel, storms: Storms) -> None:
        self.channel, self.storms = channel, storms
        self.lock, self.hurry = Lock(), False

    def send_due(self, occasion: Occasion) -> float:
        # One at a time, so that what comes in while the channel is slow is folded too.
        while True:
            with self.lock:
                push = self.storms.take(monotonic(), flush=occasion != "due")
                dropped, self.storms.dropped = self.storms.dropped, 0
                due = self.storms.due() if push is None else inf
            if dropped:
                log.warning("stallwatch: %s missed %d incidents", self.channel.name, dropped)
            if push is None:
                return due - monotonic()
            self._send(push)

    def _send(self, push: Push) -> None:
        for pause in (*BACKOFF, None):
            try:
                return self.channel.send(push)
            except Undelivered as error:
                if pause is None or not error.passing:
                    name = self.channel.name
                    return log.warning("stallwatch: an alert did not reach %s: %s", name, error)
                end = monotonic() + max(pause, min(error.retry_after, MAX_RETRY_AFTER))
            sleep(SHORTEST_PAUSE)
            while not self.hurry and (left := end - monotonic()) > 0:
                sleep(min(left, SHORTEST_PAUSE))

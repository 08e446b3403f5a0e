"""The plugin behind every push channel: folds storms, retries, and reports what was lost."""

from __future__ import annotations

import threading
import time
from math import inf

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from stallwatch.alerts.push import Channel, Push, Undelivered
from stallwatch.alerts.storms import Storms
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
    def stallwatch_start(self) -> None:
        self._outbox = _Outbox(self.channel)
        self._worker = Worker("push", self, self._outbox.send_due).start()

    @hookimpl
    def stallwatch_incident(self, incident: Incident) -> None:
        with self._outbox.lock:
            self._outbox.storms.add(incident, time.monotonic())
        self._worker.wake()

    @hookimpl
    def stallwatch_flush(self, timeout: float) -> None:
        self._outbox.hurry.set()
        if not self._worker.call("flush", timeout + OVERRUN):
            log.warning(
                "stallwatch: %s is slow, and not every alert has reached it", self.channel.name
            )
        self._outbox.hurry.clear()

    @hookimpl
    def stallwatch_stop(self) -> None:
        self._worker.call("stop", 0)


class _Outbox:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.storms = channel, Storms()
        self.lock, self.hurry = threading.Lock(), threading.Event()

    def send_due(self, occasion: Occasion) -> float:
        # One at a time, so that what comes in while the channel is slow is folded too.
        while True:
            with self.lock:
                push = self.storms.take(time.monotonic(), flush=occasion != "due")
                dropped, self.storms.dropped = self.storms.dropped, 0
                due = self.storms.due() if push is None else inf
            if dropped:
                log.warning("stallwatch: %s missed %d incidents", self.channel.name, dropped)
            if push is None:
                return due - time.monotonic()
            self._send(push)

    def _send(self, push: Push) -> None:
        retrying = Retrying(
            stop=stop_after_attempt(len(BACKOFF) + 1),
            retry=retry_if_exception(lambda e: isinstance(e, Undelivered) and e.passing),
            wait=_backoff,
            sleep=self._pause,
            reraise=True,
        )
        try:
            retrying(self.channel.send, push)
        except Undelivered as error:
            log.warning("stallwatch: an alert did not reach %s: %s", self.channel.name, error)

    def _pause(self, seconds: float) -> None:
        time.sleep(SHORTEST_PAUSE)
        self.hurry.wait(seconds - SHORTEST_PAUSE)


def _backoff(state: RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", 0.0)
    return max(BACKOFF[min(state.attempt_number, len(BACKOFF)) - 1], min(asked, MAX_RETRY_AFTER))

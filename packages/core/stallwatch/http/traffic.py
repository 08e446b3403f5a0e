"""All that HTTP keeps for one step: its open requests, its refusals and the pause that it is in."""

from __future__ import annotations

import asyncio
import threading
from collections import deque

from stallwatch.cpython.frames import is_users
from stallwatch.cpython.threads import monotonic
from stallwatch.http import wording
from stallwatch.http.calls import Call, Key
from stallwatch.http.exchange import Exchange
from stallwatch.http.streaks import Streak
from stallwatch.model.fields import Explanation
from stallwatch.tracking.steps import Step

RECENT_ANSWERS = 64
MAX_FAILED_CALLS = 64  # kept for the framework's retries; past this the oldest is forgotten
REMEMBERED = 60.0  # seconds after a failure in which a framework's retry belongs to the same call


class Traffic:
    """The `Activity` of a step. It is made at the step's first request."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.exchanges: dict[Exchange, None] = {}
        self.streak: Streak | None = None
        self.last_call: Call | None = None  # the latest that failed here
        self.failed_calls: dict[Key, Call] = {}
        self.cut: set[int] = set()  # the fingerprints of writes that a stop has ended
        self._answers: deque[int] = deque(maxlen=RECENT_ANSWERS)
        self._pause: tuple[float, int, int] | None = None  # its end, who waits, for which request

    @staticmethod
    def of(step: Step) -> Traffic:
        if not isinstance(traffic := step.io, Traffic):
            made = Traffic(step)
            if not isinstance(traffic := step.io, Traffic):  # again, with no call before the store
                step.io = traffic = made
        return traffic

    def _waited_on(self) -> list[Exchange]:
        return [exchange for exchange in list(self.exchanges) if exchange.is_waited_on]

    @property
    def in_flight(self) -> bool:
        return bool(self._waited_on())

    @property
    def connected(self) -> bool:
        if waited := self._waited_on():
            return any(e.target.model and e.phase in ("reply", "body") for e in waited)
        # A model step may go on with a client that we can't see.
        return self.step.kind == "model" and self.streak is None

    def describe(self, now: float) -> Explanation | None:
        waited, streak = self._waited_on(), self.streak
        if streak is not None and streak.is_current(now):
            return wording.refusals(streak, now)
        if not waited:
            return None
        return wording.wait(min(waited, key=lambda e: e.quiet_since), len(waited) - 1, now)

    def abort(self) -> bool:
        """End the requests that threads wait on. True if they will all raise the step's stop."""
        waited = [
            each for each in self._waited_on() if each.blocking and not each.target.subscribes
        ]
        return bool(waited) and all([exchange.stop() for exchange in waited])  # noqa: C419

    def failed(self, error: BaseException) -> None:
        """Keep the failed call for a framework that comes to repeat it, here or in a fresh step."""
        call, keeper = self.last_call, self.step.parent if self.step.closed else self.step
        if call is not None and keeper is not None and isinstance(error, Exception):
            call.raised = error
            calls = Traffic.of(keeper).failed_calls
            calls[call.key] = call
            for key in list(calls)[:-MAX_FAILED_CALLS]:
                calls.pop(key, None)

    def asking(self, exchange: Exchange) -> None:
        """A new request shows that whoever was asked to pause has stopped waiting."""
        for step in self.step.lineage():
            if isinstance(traffic := step.io, Traffic) and (pause := traffic._pause):
                until, actor, fingerprint = pause
                if actor == _actor() or fingerprint == exchange.target.fingerprint:
                    traffic._pause = None
                    step.end_excuse(until)

    def answered(self, exchange: Exchange, fingerprint: int) -> bool:
        """Note the start of a good answer. False if this step has had the very same one before."""
        if fingerprint in self._answers:
            return False
        self._answers.append(fingerprint)
        self.last_call = None
        if exchange.target.model and isinstance(whole := self.step.run.io, Traffic):
            whole._end_streak()
        self._end_streak()
        return True

    def _end_streak(self) -> None:
        if (streak := self.streak) is not None:
            streak.ended, self.streak = True, None

    def refused(self, exchange: Exchange, reason: str) -> None:
        """A request has failed by the server's fault."""
        step = self.step
        parent = step.parent if step.kind == "model" else None
        streak = self._count(exchange, reason, step)
        self._take_pause(exchange)
        if parent is not None:  # the framework may sit out the pause, and retry with a fresh step
            around = Traffic.of(parent)
            around.streak = Traffic.of(step.run)._count(exchange, reason, parent)
            around._take_pause(exchange)
            if streak.rounds < around.streak.rounds:
                streak.within = around.streak
        step.run.look_by(step.run.clock())

    def _count(self, exchange: Exchange, reason: str, blamed: Step) -> Streak:
        streak = self.streak
        if streak is None or not streak.goes_on_with(exchange):
            self._end_streak()
            streak = self.streak = Streak(self.step, exchange.began)
        streak.add(exchange, reason, blamed)
        return streak

    def _take_pause(self, exchange: Exchange) -> None:
        step, before = self.step, self.step.excused
        if exchange.pause:
            step.excuse(exchange.pause)
            if step.excused > before:
                self._pause = step.excused, _actor(), exchange.target.fingerprint


def retried_by_framework(key: Key, step: Step) -> Call | None:
    """The failed call that this request repeats. Once the user's own code has caught the error,
    the same request is a new call."""
    call = step.io.last_call if step.kind == "model" and isinstance(step.io, Traffic) else None
    for each in step.lineage():
        if call is None and isinstance(each.io, Traffic):
            failed = each.io.failed_calls.pop(key, None)
            call = failed if failed and not _caught_by_user(failed.raised) else None
    return call if call and call.key == key and monotonic() < call.failed_at + REMEMBERED else None


def _caught_by_user(error: Exception | None) -> bool:
    """A traceback starts at the frame that caught the error."""
    return error is None or error.__traceback__ is None or is_users(error.__traceback__.tb_frame)


def _actor() -> int:
    try:
        return id(asyncio.current_task())
    except RuntimeError:
        return threading.get_ident()

"""A step's HTTP: its open requests, the refusals that it has met and the pause that it is in."""

from __future__ import annotations

import threading
from asyncio import _get_running_loop, current_task
from collections import deque
from typing import TYPE_CHECKING

from stallwatch.http import wording
from stallwatch.http.refusals import Streak
from stallwatch.tracking.steps import Step

if TYPE_CHECKING:
    from stallwatch.http.calls import Call
    from stallwatch.http.exchange import Exchange

RECENT_ANSWERS = 64
MAX_FAILED_CALLS = 64  # kept for the framework's retries; past this the oldest is forgotten


class Traffic:
    """The `Activity` of a step."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.exchanges: dict[Exchange, None] = {}
        self.streak: Streak | None = None
        self.last_call: Call | None = None  # the latest that failed here
        self.failed_calls: dict[int, Call] = {}  # by their mark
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
        return [exchange for exchange in list(self.exchanges) if exchange.busy]

    @property
    def in_flight(self) -> bool:
        return bool(self._waited_on())

    @property
    def connected(self) -> bool:
        if waited := self._waited_on():
            return any(e.target.model and e.phase in ("reply", "body") for e in waited)
        # A model step may go on with a client that we can't see.
        return self.step.kind == "model" and self.streak is None

    def describe(self, now: float) -> tuple[str, str] | None:
        waited, streak = self._waited_on(), self.streak
        if streak is not None and streak.is_current(now):
            return wording.refusals(streak, now)
        if not waited:
            return None
        return wording.wait(min(waited, key=lambda e: e.quiet_since), len(waited) - 1, now)

    def abort(self) -> None:
        from stallwatch.cpython.frames import stack_of, top_frames
        from stallwatch.stacks.sockets import shut, socket_near

        for exchange in self._waited_on():
            exchange.aborted = True
            frames = stack_of(top_frames().get(exchange.thread))
            inside = [f for f in frames if f.f_globals.get("__name__", "").startswith(_SOCKETS)]
            if (sock := socket_near(inside)) is not None and exchange.busy:
                shut(sock)

    def failed(self, error: BaseException) -> None:
        """Keep the failed call for a framework that comes to repeat it, here or in a fresh step."""
        call, keeper = self.last_call, self.step.parent if self.step.closed else self.step
        if call is not None and keeper is not None and isinstance(error, Exception):
            call.raised = error
            calls = Traffic.of(keeper).failed_calls
            calls[call.target.mark] = call
            for mark in list(calls)[:-MAX_FAILED_CALLS]:
                calls.pop(mark, None)

    def asking(self, exchange: Exchange) -> None:
        """A new request shows that whoever was asked to pause has stopped waiting."""
        for step in self.step.lineage():
            if isinstance(traffic := step.io, Traffic) and (pause := traffic._pause):
                until, actor, mark = pause
                if actor == _actor() or mark == exchange.target.mark:
                    traffic._end_pause(until)

    def _end_pause(self, until: float) -> None:
        step, self._pause = self.step, None
        if step.excused == until:
            step.excused = min(until, step.run.clock())
            step.run.look_by(step.excused + step.run.settle)

    def answered(self, exchange: Exchange, mark: int) -> bool:
        """Note the start of a good answer. False if this step has had the very same one before."""
        if mark in self._answers:
            return False
        self._answers.append(mark)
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
                self._pause = step.excused, _actor(), exchange.target.mark


_SOCKETS = ("httpcore", "socket", "ssl")


def _actor() -> int:
    loop = _get_running_loop()
    return threading.get_ident() if loop is None else id(current_task(loop))

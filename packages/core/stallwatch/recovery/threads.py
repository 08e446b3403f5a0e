"""Interrupts a thread of a stopped step, at a place where that is safe (see `safe_points`).

| The thread is | Then |
|---|---|
| inside an HTTP request that we watch | the HTTP layer ends the request |
| in a wait that we can end | the exception is queued, and the wait is ended |
| standing still in another call | it is queued; only the main thread can be woken, by a signal |
| standing still at a lock | the same, if the lock can be given back should the thread get it |
| running | it is followed until it passes a safe place |
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from stallwatch.cpython import interrupts as signals
from stallwatch.cpython import safe_points, sleep
from stallwatch.cpython.frames import function_of, is_importing, is_ours
from stallwatch.cpython.interrupts import Place
from stallwatch.cpython.variables import local
from stallwatch.model.errors import StepTimeout
from stallwatch.model.guard import guarded
from stallwatch.recovery import resending, waking
from stallwatch.recovery.interrupts import Interrupts, Search, error_of
from stallwatch.recovery.stops import state_of
from stallwatch.stacks.blocks import Reason, Sighting
from stallwatch.stacks.look import Look
from stallwatch.stacks.snapshot import Snapshot
from stallwatch.tracking.steps import Step

STILL = 0.3  # a thread that stays at one instruction for so long is blocked there
WAKE = 0.7  # for a wait that we can't end to end by itself
PICKY = 0.3  # for so long, only the end of a lap will do for a running thread
SEARCH = 5.0  # for a running thread to pass a safe place, or for an import to finish
BURST = 0.02  # of each tick, the time spent following one running thread

_CONDITION_WAIT = "threading.Condition.wait"
_FAIL_WHEN_SHUT = ("send", "write", "connect", "handshake")


def can_wake(step: Step, sighting: Sighting) -> bool:
    return bool(
        signals.can_signal(sighting.thread or 0)
        or (step.io is not None and step.io.in_flight)
        or _own_waiter(sighting.frames[-1])
        or waking.waker(step, sighting.block)
    )


def interrupt(interrupts: Interrupts, sighting: Sighting, look: Look) -> bool:
    """One tick's try. False once there is no point in another."""
    thread, now = sighting.thread or 0, look.now
    if interrupts.queued and signals.can_signal(thread):
        signals.wake_by_signal(thread)  # the first may have come just before the wait began
    if interrupts.queued or interrupts.are_used_up:
        return False
    if (place := signals.place_of(thread)) is None:
        return True
    sender = _Sender(interrupts, sighting, look)
    search = interrupts.search = interrupts.search or Search(now, set(place.frames))
    # A thread that takes a lock over and over is seen at one place too, but it uses the CPU.
    spot = sighting.position if sender.is_at_lock(place) else (place.top, place.offset)
    if spot != search.spot:
        search.spot, search.still_since = spot, now
    # An exception amid an import can leave the import lock held, and a library half loaded.
    if is_importing(place.frames) and now < search.since + SEARCH:
        return True
    if sender.end_request(place) or sender.at_wait(place):
        return True
    if now >= search.still_since + STILL and safe_points.calls(place):
        return sender.at_blocked_call(place) or now < search.still_since + STILL + WAKE
    lasting = search.frames if now >= search.since + PICKY else None
    found = sender.while_running(lasting)
    return found or now < search.since + SEARCH


def keep_from_going_on(interrupts: Interrupts, sighting: Sighting, look: Look) -> bool:
    """For a thread that is being abandoned. True if, should it wake, it gets no further."""
    place = signals.place_of(sighting.thread or 0)
    sender = _Sender(interrupts, sighting, look)
    return bool(interrupts.queued and place and sender.at_blocked_call(place))


def _own_waiter(top: FrameType) -> Any:
    """The lock on which `Condition.wait`, or our `time.sleep`, is blocked."""
    is_one = top.f_code is sleep.interruptible.__code__ or function_of(top) == _CONDITION_WAIT
    return local(top, "waiter") if is_one else None


def _job_frame(step: Step, sighting: Sighting, stacks: Snapshot) -> FrameType | None:
    """A thread that the step only borrows is the step's for as long as this frame runs on it."""
    if coroutine := getattr(sighting.actor, "get_coro", None):
        return getattr(coroutine(), "cr_frame", None)
    job = stacks.pools.jobs.get(sighting.thread or 0) if sighting.thread != step.thread else None
    return job.frame if job else None


class _Sender:
    """Each way to send returns whether it has sent."""

    def __init__(self, interrupts: Interrupts, sighting: Sighting, look: Look) -> None:
        self._interrupts, self._sighting, self._now = interrupts, sighting, look.now
        self._step, self._thread = interrupts.step, sighting.thread or 0
        self._job_frame = _job_frame(self._step, sighting, look.stacks)

    def end_request(self, place: Place) -> bool:
        interrupts, io = self._interrupts, self._step.io
        if interrupts.sent or io is None or not io.in_flight or not interrupts.applies:
            return False
        interrupts.stop.enforce()
        interrupts.in_request = True  # beforehand, since the request may end at once
        resending.forbid(interrupts, self._own_frames(place))
        if io.abort():
            interrupts.count(self._now)
        else:
            interrupts.in_request = False
        return interrupts.in_request

    def at_wait(self, place: Place) -> bool:
        if not safe_points.calls(place):
            return False
        if place.top.f_code is sleep.interruptible.__code__:
            return self._at_sleep(place)
        if function_of(place.top) == _CONDITION_WAIT:
            condition, waiter = local(place.top, "self"), local(place.top, "waiter")
            return safe_points.calls(place, "waiter") and signals.send_to_waiter(
                condition, waiter, partial(self._send, place)
            )
        block = self._sighting.block
        at_lock = self.is_at_lock(place)  # as is a process pool that waits for its workers
        if not self._is_as_sighted(place) or (at_lock and not block.pids):
            return False
        wake = waking.waker(self._step, block)
        if self._interrupts.in_request and self._step.io and self._step.io.in_flight:
            wake = None  # the HTTP layer has left the socket open, as others share it
        if wake is None:
            return not at_lock and waking.only_waits(block) and self.at_blocked_call(place)
        if signals.can_signal(self._thread) and block.socket:
            return self.at_blocked_call(place)  # which spares the connection
        # A call that fails when it is woken has its own error. One of ours on top of that would
        # surface in the clean-up for it.
        if at_lock or block.descriptor is not None or safe_points.calls(place, *_FAIL_WHEN_SHUT):
            if sent := self._interrupts.applies:
                self._interrupts.count(self._now)
                resending.forbid(self._interrupts, self._own_frames(place))
                self._interrupts.arrive(StepTimeout())
        else:
            sent = self._send(place)
        if sent:
            with guarded("waking a thread"):
                wake()
        return sent

    def _at_sleep(self, place: Place) -> bool:
        waiter = local(place.top, "waiter")
        if not safe_points.calls(place, "seconds") or not self._send(place):
            return False
        if waiter is not None:
            waiter.release()
        return True

    def _is_as_sighted(self, place: Place) -> bool:
        position: Any = self._sighting.position
        return bool(position) and position[:2] == (id(place.top), place.offset)

    def is_at_lock(self, place: Place) -> bool:
        seen_there = self._sighting.block.reason is Reason.LOCK and safe_points.calls(place, "")
        return seen_there or safe_points.takes_a_lock(place)

    def at_blocked_call(self, place: Place) -> bool:
        """The exception surfaces if the call returns, or as a signal ends it."""
        by_signal, give_back = signals.can_signal(self._thread), None
        if is_ours(place.top) or _CONDITION_WAIT in map(function_of, place.frames[-2:]):
            return False  # a condition has to get its lock back, for the `with` around it
        if self.is_at_lock(place):
            block = self._sighting.block
            unmoved = self._is_as_sighted(place)
            give_back = waking.giving_back(block, by_signal=by_signal) if unmoved else None
            if give_back is None:
                return False
        if not self._send(place, give_back):
            return False
        if by_signal:
            signals.wake_by_signal(self._thread)
        elif self._interrupts.queued:
            self._interrupts.due = self._now + WAKE
        return True

    def while_running(self, lasting: set[FrameType] | None) -> bool:
        with signals.sampling(self._thread, BURST) as places:
            return any(
                self.at_wait(place)
                or (safe_points.is_fit(place, lasting=lasting) and self._send(place))
                for place in places
            )

    def _own_frames(self, place: Place) -> list[FrameType]:
        """Those that run for the step. There are none once a borrowed thread has moved on."""
        if self._job_frame is None:
            return place.frames
        if self._job_frame not in place.frames:
            return []
        is_pools = type(self._sighting.actor) is int  # a task's first frame is the step's too
        return place.frames[place.frames.index(self._job_frame) + is_pools :]

    def _send(self, place: Place, give_back: Callable[[], object] | None = None) -> bool:
        interrupts, step = self._interrupts, self._step
        if not self._own_frames(place):
            return False

        def arrive(error: BaseException) -> None:
            if give_back is not None:
                with suppress(RuntimeError):  # the thread has not got the lock
                    give_back()
            interrupts.arrive(error)

        stage, was_queued = interrupts.stage, interrupts.queued
        interrupts.queued = True  # beforehand, since it may arrive at once
        resending.forbid(self._interrupts, self._own_frames(place))
        conditions = [(step, "armed", True), (state_of(step), "stop", interrupts.stop)]
        if not signals.send(place, error_of(stage), arrive, conditions):
            interrupts.queued = was_queued
            return False
        interrupts.stop.enforce()
        interrupts.count(self._now)
        return True

"""The interrupts that one thread or task of a stopped step gets: soft, hard, and hard again."""

from __future__ import annotations

import sys
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from stallwatch.model.errors import Interrupted, StepTimeout
from stallwatch.recovery.stops import CLEAN_UP, Stage, Stop, exit_among, state_of
from stallwatch.tracking.steps import Step

MAX_INTERRUPTS = 3  # the last is for a `finally` block that hangs too


@dataclass
class Search:
    """The search for a safe place on a thread, since it began."""

    since: float
    frames: set[FrameType] = field(default_factory=set)  # those that the thread had then
    spot: object = None  # where it stands, and since when
    still_since: float = 0.0


class Interrupts:
    def __init__(self, stop: Stop, step: Step, now: float) -> None:
        self.stop, self.step, self._state = stop, step, state_of(step)
        self.sent = 0
        self.due = now
        self.queued = False  # an exception is waiting for the thread to wake
        self.in_request = False  # the HTTP layer has been asked to end its request
        self.search: Search | None = None
        self.handed_on: list[Future[Any]] = []  # work that goes on unless it is cancelled

    @property
    def are_used_up(self) -> bool:
        return self.sent >= MAX_INTERRUPTS

    @property
    def stage(self) -> Stage:
        """Of the next one."""
        return Stage.HARD if self.sent else Stage.SOFT

    @property
    def applies(self) -> bool:
        return self._state.stop is self.stop and self.step.armed

    def count(self, now: float, patience: float = CLEAN_UP) -> None:
        """One has been sent."""
        self.sent += 1
        self.search = None
        self.due = now + patience

    def arrive(self, error: BaseException) -> None:
        """On the step's thread, as an interrupt is raised there."""
        self.queued, self.due = False, self.step.run.clock() + CLEAN_UP
        if self._state.stop is self.stop:
            self._state.exit = self._state.exit or exit_among(sys.exception())
            is_soft = isinstance(error, StepTimeout)
            self._state.note_interrupt(self.step, Stage.SOFT if is_soft else Stage.HARD)
            for future in self.handed_on:
                future.cancel()


def error_of(stage: Stage) -> type[BaseException]:
    return Interrupted if stage is Stage.HARD else StepTimeout

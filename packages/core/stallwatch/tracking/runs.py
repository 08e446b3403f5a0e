"""A run: the root of a tree of steps, and what its steps have in common."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Any, Self

from stallwatch.model.errors import StallError
from stallwatch.tracking import laps
from stallwatch.tracking.steps import CURRENT, Step, current

if TYPE_CHECKING:
    from stallwatch.engine.cases import Case
    from stallwatch.tracking.waits import Wait
    from stallwatch.watchdog import Watchdog

_NOWHERE: frozenset[str] = frozenset()
_serials = itertools.count(1)


class Run(Step):
    """One call by the user: the root of a tree of steps. Made by `Watchdog.run`."""

    __slots__ = (
        "__weakref__", "_id", "_serial", "awaited", "called_at", "cases", "clock", "completed",
        "dead_ends", "due", "elsewhere", "error_type", "futures", "hints", "history", "humans",
        "idle", "inherited", "loops", "model_time", "moved", "outer", "policies", "progressed",
        "queue_depth", "settle", "steps", "waits", "watchdog",
    )  # fmt: skip

    def __init__(self, watchdog: Watchdog, name: str, id: str | None) -> None:
        self.depth, self.agent = -1, None
        Step.__init__(self, name, self, "run")  # by name, as `super` is slow before 3.12
        self.parent = None
        self._id, self._serial = id, next(_serials)
        self.watchdog = watchdog
        self.clock = watchdog.clock
        self.settle = watchdog.settle
        policies = watchdog.settings.on_stall
        self.policies = policies if policies.by_name else None
        self.steps: dict[Step, None] = {}  # the open ones, this run too, oldest first
        # Name, agent, start, end, whether it failed, and what its siblings have in common.
        self.history: list[tuple[str, str | None, float, float, bool, object]] = []
        self.completed = self.humans = 0
        self.model_time = 0.0
        self.moved = -inf  # where `stall_after` counts from
        self.progressed = -inf  # the last real progress
        self.due = inf  # when the watchdog should look next
        self.waits: dict[Wait, None] = {}
        self.awaited: dict[str, float] = {}  # a name waited on -> when such a step last finished
        self.loops: tuple[laps.Loop, ...] = ()
        self.cases: tuple[Case, ...] = ()
        self.outer: Step | None = None  # the step of another run that this one runs inside
        self.inherited = False  # from the parent process, by a fork
        self.elsewhere: frozenset[str] = _NOWHERE  # names open in other processes of this run

        # What an adapter may add.
        self.error_type: type[StallError] = StallError
        self.called_at: str | None = None  # the user's line, for when no stack shows one
        self.queue_depth: Callable[[], int] | None = None
        self.dead_ends: tuple[tuple[str, list[str], list[str]], ...] = ()
        self.futures: dict[Step, Any] = {}  # a step -> the future that its end completes
        self.idle: dict[Step, Callable[[], bool]] = {}  # a step -> "nothing can ever wake it"
        # A step -> the detail and advice for its wait on an agent, if the adapter knows better.
        self.hints: dict[Step, Callable[[], tuple[str, str] | None]] = {}

    @property
    def run(self) -> Run:
        """Not stored, since a cycle would leave every finished run to the garbage collector."""
        return self

    @run.setter
    def run(self, itself: Run) -> None:
        pass

    @property
    def id(self) -> str:
        """The user's own id, or one that no other run in any process has."""
        return self._id or f"{self.watchdog.token}-{self._serial}"

    @property
    def shared(self) -> bool:
        """Whether the user chose the id, so that other processes may have the same run open."""
        return self._id is not None

    def step(
        self, name: str, *, agent: str | None = None, input: object = None, kind: str = "step"
    ) -> Step:
        """A step of this run, inside the caller's current step if that is of this run too."""
        parent = CURRENT.get()
        if parent is None or parent.run is not self or (parent.closed and not parent.order):
            parent = self
        return Step(name, parent, kind, agent, input)

    def open(self) -> Self:
        if (outer := current()) is not None and not outer.run.inherited:
            outer.heartbeat()
            outer.pauses += 1  # this run is watched itself
            self.outer = outer
        self.moved = self.clock()
        Step.open(self)
        self.watchdog.admit(self)
        return self

    def close(self, error: BaseException | None = None) -> None:
        if not self.closed:
            Step.close(self, error)
            if (outer := self.outer) is not None:
                outer.excuse()
                outer.pauses -= 1
                outer.run.look_by(outer.excused + outer.run.settle)
            self.watchdog.release(self)

    def look_by(self, when: float) -> None:
        """Have the watchdog look at this run no later than then."""
        if when < self.due:
            self.due = when
            self.watchdog.look_by(when)
        if self.inherited and len(self.steps) > 0:
            self.inherited = False
            self.watchdog.admit(self)

    def note_answer(self, step: Step, now: float) -> None:
        for name in (step.name, step.agent):
            if name in self.awaited:
                self.awaited[name] = now

    def dead_end(self, join: str, arrived: list[str], missing: list[str]) -> None:
        """Report a step that never ran because its join got only some of its inputs."""
        self.dead_ends += ((join, arrived, missing),)
        self.look_by(-inf)

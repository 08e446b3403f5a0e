"""A loop: the repeats that one scope has had in a row, and how much patience is left.

Each repeat uses up a share of the patience, by its kind. With none left the loop is due a page.
If the model can be told first, the page comes GRACE repeats later, and a loop may be stopped only
GRACE repeats after its page.
"""

from __future__ import annotations

from collections import Counter
from enum import Enum, auto
from math import inf
from typing import Any

from stallwatch.tracking.repeats.places import place_of

GRACE = 3
PAUSE = 0.25  # seconds of a lap, outside model calls, from which it counts as pausing
LAPS = 2  # times that each step must have come back, so that a second pass is no loop
MAX_MEMBERS = 100
UNSEEN = "unknown tool"  # the name of a call that shows only in the next prompt


class Kind(Enum):
    FAILING = auto()
    TRANSIENT = auto()  # an error that may go away by itself
    SAME = auto()
    WAITING = auto()
    FOREIGN = auto()  # in another language, so it may well say to wait
    FRUITLESS = auto()
    ALLOWED = auto()  # by `may_repeat`


class Shape(Enum):
    STEPS = auto()
    TOOL_CALLS = auto()  # that a model asks for
    REPLIES = auto()
    NESTED = auto()
    STREAM = auto()


# The repeats that are put up with from a model and from code, in quick laps and in laps that pause.
PATIENCE = {
    Kind.FAILING: ((4, 4), (6, 15)),
    Kind.TRANSIENT: ((6, 15), (6, 15)),
    Kind.SAME: ((6, 15), (6, inf)),
    Kind.WAITING: ((30, inf), (30, inf)),
    Kind.FOREIGN: ((30, inf), (30, inf)),
    Kind.FRUITLESS: ((inf, inf), (inf, inf)),
    Kind.ALLOWED: ((inf, inf), (inf, inf)),
}


class Loop:
    """Written by the program's threads, and read by the detectors."""

    def __init__(self, scope: Any, shape: Shape, since: float, now: float) -> None:
        self.scope = scope  # the step whose children, or whose text, go round
        self.shape = shape
        self.since = since  # the last news
        self.first = self.last = now  # repeats
        self.longest_gap = now - since
        self.count = 0  # repeats that ran side by side count as one
        self.kinds: Counter[Kind] = Counter()
        self.kind = Kind.SAME  # of the latest
        self.members: dict[tuple[str | None, str], str | None] = {}  # agent and name -> line
        self.where: str | None = None  # the user's line around its model calls
        self.is_foreign = False  # its model is addressed in another language
        self.model_calls = self.tokens = 0
        self.model_time = 0.0
        self.replies = 0  # that have come between its repeats, since the last
        self.batch: object = None
        self.counted_turn = -1  # `model_calls` at the last tool call that counted
        self.due_at = inf  # the count at which patience ran out
        self.told_at = inf  # the count at which the model was told
        self.ended = False
        self.reruns = False  # a graph or a flow starts the agent anew in each lap
        self.cut_off = False  # by the framework's own limit
        self._calls: set[int] = set()
        self._results: set[int] = set()
        self._laps = 0
        self._polled_at, self._poll = -inf, Kind.WAITING

    def include(self, call: int, result: int) -> None:
        """Note what has come back, also in a step that doesn't add to the count."""
        self._laps += 1
        if len(self._calls) + len(self._results) < 2 * MAX_MEMBERS:
            self._calls.add(call)
            self._results.add(result)

    def note_member(self, member: tuple[str | None, str], step: Any) -> None:
        if member in self.members:  # its line is looked up only once it has come back twice
            self.members[member] = self.members[member] or place_of(step)
        elif len(self.members) < MAX_MEMBERS:
            self.members[member] = None

    def end(self, *, by_news: bool = True) -> None:
        """A loop that has run out of patience stays with its run, for the detector to see."""
        self.ended |= by_news
        whole = self.scope.run.repeats
        if self.due_at == inf and not self.cut_off and whole is not None and whole.loops:
            whole.loops.pop(self, None)

    def add(self, kind: Kind, now: float) -> None:
        self.count += 1
        self.longest_gap = max(self.longest_gap, now - self.last)
        self.last, self.replies = now, 0
        if kind is Kind.FRUITLESS:  # which may be a batch of look-ups, and so is progress
            self.since = now
            if self.kinds[Kind.SAME]:  # in a long batch, some items look alike by chance
                self.kinds[Kind.SAME] -= 1
        elif kind is Kind.ALLOWED:  # and so is whatever comes round with it
            self.kinds.clear()
        elif kind is Kind.WAITING or kind is Kind.FOREIGN:
            self._polled_at, self._poll = self.count, kind
        elif kind is Kind.SAME and self.count <= self._polled_at + GRACE:
            kind = self._poll  # what is done between two polls is part of the waiting
        self.kind = kind
        self.kinds[kind] += 1
        if self.count > LAPS and self.due_at == inf and self._has_no_patience_left():
            self.due_at = self.count

    def _has_no_patience_left(self) -> bool:
        length = max(len(self._calls), len(self._results), 1)
        if self._laps < LAPS * length:
            return False
        laps = (self._laps - 1) / length
        pauses = self.last - self.first - self.model_time >= PAUSE * laps > 0
        by_code = not self.model_calls
        shares = (n / PATIENCE[kind][by_code][pauses] for kind, n in list(self.kinds.items()))
        return sum(shares) > 0.999

    @property
    def has_model(self) -> bool:
        return self.shape in (Shape.TOOL_CALLS, Shape.REPLIES)

    @property
    def over(self) -> bool:
        return self.ended or self.scope.closed

    @property
    def page_at(self) -> float:
        return self.due_at if self.told_at == inf else self.told_at + GRACE

    @property
    def may_be_stopped(self) -> bool:
        return not self.over and self.count >= self.page_at + GRACE

    def is_going(self, now: float) -> bool:
        """Whether it still goes round. Until it has missed some laps, its steps are no progress."""
        recent = now <= self.last + 3 * self.longest_gap
        return recent and self.count >= LAPS and self.kind is not Kind.FRUITLESS and not self.over

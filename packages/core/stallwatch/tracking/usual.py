"""How long the steps of each name are usually quiet, and the limit that follows from it.

A name's limit is 3.5 times the longest quiet spell of its last 500 or so steps, once 20 of them
have finished. A spell past that limit may have been a hang that came free, so one alone teaches
nothing. It counts when such spells recur: twice for up to two times the limit, three times for up
to three times, and so on. That is how a step that has become slower gets a longer limit. Spells
that overlap count as one, since one outage holds up many steps.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from stallwatch.model.settings import SHORTEST_LEARNED

MARGIN = 3.5
MIN_STEPS = 20
WINDOW = 500
BATCH = 50  # steps that are remembered, and forgotten, together
MAX_NAMES = 10_000


class Batch(NamedTuple):
    steps: int
    longest: float


def merged(batches: Iterable[Batch]) -> list[Batch]:
    """Batches, oldest first, with small ones joined and those beyond the window left out."""
    kept: list[Batch] = []
    for steps, longest in batches:
        if kept and kept[-1].steps < BATCH:
            kept[-1] = Batch(kept[-1].steps + steps, max(kept[-1].longest, longest))
        elif steps or longest:
            kept.append(Batch(steps, longest))
    while sum(batch.steps for batch in kept[1:]) >= WINDOW:
        del kept[0]
    return kept


class Usual:
    """One name's history. Threads add to it without a lock, since a lost count does no harm."""

    __slots__ = ("_late", "_late_until", "_longest", "_steps", "fits_budget", "own", "shared")

    def __init__(self, shared: Iterable[Batch] = (), fits_budget: bool = True) -> None:
        self.fits_budget = fits_budget  # its limit would be safe as a budget
        self.shared = merged(shared)  # as the store last had it
        self.own: list[Batch] = []  # since then
        self._steps, self._longest = 0, 0.0  # the batch that is being filled
        self._late: list[tuple[float, int]] = []  # spells past the limit, and their age in batches
        self._late_until = -inf

    @property
    def whole(self) -> Batch:
        batches = merged([*self.shared, *self.own, Batch(self._steps, self._longest)])
        return Batch(sum(b.steps for b in batches), max((b.longest for b in batches), default=0.0))

    @property
    def limit(self) -> float | None:
        steps, longest = self.whole
        return max(MARGIN * longest, SHORTEST_LEARNED) if steps >= MIN_STEPS else None

    def add_step(self) -> None:
        self._steps += 1
        if self._steps >= BATCH:
            self.seal()
            self._late = [(spell, age + 1) for spell, age in self._late if age < WINDOW // BATCH]

    def add_spell(self, began: float, seconds: float) -> None:
        if seconds > SHORTEST_LEARNED and (limit := self.limit) is not None and seconds > limit:
            if began < self._late_until:
                return
            self._late_until = began + seconds
            self._late = [*self._late[-BATCH:], (seconds, 0)]
            late = sorted((spell for spell, _ in self._late if spell > limit), reverse=True)
            seconds = next((spell for n, spell in enumerate(late, 1) if spell <= n * limit), 0.0)
        if seconds > self._longest:
            self._longest = seconds

    def seal(self) -> list[Batch]:
        """All that the store doesn't have yet."""
        batch, self._steps, self._longest = Batch(self._steps, self._longest), 0, 0.0
        self.own = merged([*self.own, batch])
        return self.own


class History(dict[str, Usual]):
    """By name. Past `MAX_NAMES`, the half with the fewest steps is forgotten."""

    def leave_to_parent(self) -> None:
        """In a forked child: the parent process sends what it has seen, or it would count twice."""
        for usual in self.values():
            usual.shared, usual.own = merged([*usual.shared, *usual.seal()]), []

    def __missing__(self, name: str) -> Usual:
        if len(self) >= MAX_NAMES:
            for rare, _ in sorted(self.copy().items(), key=_steps)[: MAX_NAMES // 2]:
                self.pop(rare, None)
        return self.setdefault(name, Usual())


def _steps(item: tuple[str, Usual]) -> int:
    usual = item[1]
    return usual._steps + sum(batch.steps for batch in (*usual.shared, *usual.own))

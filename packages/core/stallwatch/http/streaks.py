"""A server that refuses again and again.

The stall timer can't see that, since each pause is excused and each failed step is progress. So
refusals in a row are counted for the step that meets them, and for model steps for the whole run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from stallwatch.tracking.limits import allowances
from stallwatch.tracking.steps import Step

if TYPE_CHECKING:
    from stallwatch.http.exchange import Exchange

ROUNDS = 4  # more than the three tries of an SDK, which end by themselves
MIN_GAP = 2.0


class Streak:
    """Refusals with no progress between them. Parallel calls that are refused make one round."""

    def __init__(self, owner: Step, began: float) -> None:
        self.owner = self.blamed = owner
        self.since = self.last = self._next_round = began
        self.count = self.rounds = self.attempt = self.status = 0
        self.pause = self._gap = 0.0
        self.request = self.host = self.reason = ""
        self.within: Streak | None = None  # the run's longer streak, which this one is a part of
        self.ended = False
        self._reported: tuple[Step, int] | None = None

    def add(self, exchange: Exchange, reason: str, blamed: Step) -> None:
        now, target = self.owner.run.clock(), exchange.target
        if not self.count:
            self.since = now
        if exchange.began >= self._next_round:
            self.rounds += 1
            # A caller that ignores a long Retry-After mustn't hide behind it.
            self._next_round = now + min(exchange.pause, _limit(blamed) / (ROUNDS - 1))
        self._gap = max(self._gap, exchange.began - self.last - self.pause)
        self.count += 1
        self.last, self.pause, self.blamed = now, exchange.pause, blamed
        self.request, self.host, self.reason = str(target), target.host, reason
        self.attempt, self.status = exchange.attempt, exchange.status

    def goes_on_with(self, exchange: Exchange) -> bool:
        if self._reported and self._reported[0].attempts != self._reported[1]:
            return False  # recovery has stepped in, and its new attempt starts afresh
        rested = exchange.began - self.last - self.pause > _limit(self.owner)
        return not (rested or self.is_over())

    def is_current(self, now: float) -> bool:
        """Whether the next try is to be expected yet, going by the pauses so far."""
        expected = self.last + self.pause + max(3 * self._gap, MIN_GAP)
        return now <= expected and not self.is_over()

    def is_over(self) -> bool:
        owner, run = self.owner, self.owner.run
        if self.ended:
            return True
        if owner is not run:
            return owner.closed or min(owner.alive, run.progressed) > self.last
        # Any progress ends it, except for that of a step that failed.
        progressed = run.progressed
        later = [(end, failed) for *_, end, failed, _ in list(run.history) if end > self.last]
        since = max([self.last, *(end for end, _ in later)])
        return progressed > since or not all(failed for _, failed in later)

    def is_stall(self) -> bool:
        blamed = self.blamed
        return (
            self.rounds >= ROUNDS
            and not (self._reported or blamed.closed or blamed.reported or blamed.stopping)
            and self.last - self.since >= _limit(blamed)
            and not self.is_over()
        )

    def note_report(self) -> None:
        self._reported = self.blamed, self.blamed.attempts


def _limit(step: Step) -> float:
    settings = step.run.host.settings
    budget = allowances(step, settings)[1] if settings.budgets else None
    usual = settings.stall_after if step is step.run else settings.silent_after
    return min(usual, settings.stall_after) if budget in (None, settings.model_patience) else budget

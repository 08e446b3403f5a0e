"""A server that refuses again and again.

The stall timer can't see that, since each pause is excused and each failed step is progress. So
refusals in a row are counted for the step that meets them, and for model steps for the whole run.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.model.durations import spoken
from stallwatch.model.names import plain
from stallwatch.tracking.limits import allowances
from stallwatch.tracking.steps import Run, Step

if TYPE_CHECKING:
    from stallwatch.http.exchange import Exchange

ROUNDS = 4  # more than the three tries of an SDK, which end by themselves
MIN_GAP = 2.0


class Streak:
    """Refusals with no progress between them. Parallel calls that are refused make one round."""

    def __init__(self, owner: Step, began: float) -> None:
        self.owner = self.blamed = owner
        self.since = self.last = self._next_round = began
        self.count = self.rounds = self.attempt = 0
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
        self.attempt = exchange.attempt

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
        if not self.ended and owner is run:
            # Any progress ends it, except for that of a step that failed.
            progressed = run.progressed
            later = [(end, failed) for *_, end, failed, _ in list(run.history) if end > self.last]
            since = max([self.last, *(end for end, _ in later)])
            self.ended = progressed > since or not all(failed for _, failed in later)
        elif not self.ended:
            self.ended = owner.closed or min(owner.alive, run.progressed) > self.last
        return self.ended

    def is_stall(self) -> bool:
        blamed = self.blamed
        return (
            self.rounds >= ROUNDS
            and not (self._reported or blamed.closed or blamed.case or blamed.order)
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


def findings(scene: Scene) -> Iterator[Finding]:
    for run in scene.runs:
        if run.io is None and not any(step.io for step in list(run.steps)):
            continue
        streaks = {getattr(step.io, "streak", None) for step in list(run.steps)}
        due = [streak for streak in streaks if streak and streak.is_stall()]
        # The innermost step is the better culprit, and an open incident has told the owner already.
        due = [s for s in due if s.blamed is s.owner] or ([] if run.cases else due)
        if due:
            yield _finding(run, due, scene.now)


def _finding(run: Run, streaks: list[Streak], now: float) -> Finding:
    first = min(streaks, key=lambda streak: streak.since)
    for streak in streaks:
        streak.note_report()
    # A model step that gives up is followed by a fresh one, so the run's streak has the last word.
    whole = getattr(run.io, "streak", None) if first.owner.kind == "model" else None
    lasting = [*streaks, whole] if whole else streaks
    return Finding(
        kind="stall",
        run=run,
        summary=f'Stalled: in "{plain(run.name)}", {first.host} has refused {first.count} requests '
        f"in a row over {spoken(now - first.since)}",
        steps=list(dict.fromkeys(streak.blamed for streak in streaks)),
        quiet_for=now - first.since,
        over=lambda: all(streak.is_over() for streak in lasting),
        remedy="each",
    )

"""What a detector is given, and what it gives back. It writes nothing itself."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from math import inf
from typing import NamedTuple, Self

from stallwatch.model.settings import Settings
from stallwatch.stacks.look import Look
from stallwatch.tracking.finding import Finding
from stallwatch.tracking.steps import Run, Step

__all__ = ["Detector", "Excuse", "Finding", "LookAgain", "Scene", "Verdict"]


class Scene(Look):
    """A look, and the runs that a detector is asked about. A run is due soon after any of its
    steps opens or closes."""

    def __init__(
        self,
        now: float,
        settings: Settings,
        open_runs: Collection[Run],
        *,
        runs: Sequence[Run] = (),
        closed: Sequence[Run] = (),
        leaving_since: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(now, settings, open_runs)
        self.runs = runs  # open, and due a look
        self.closed = closed  # just closed, with a loop or a dead end to their name
        self.allowance = inf  # seconds of CPU time left for work that can wait; may be below 0
        # Once the program is trying to exit: when its main thread ended, and its last run.
        self.leaving_since = leaving_since

    def of(self, runs: Sequence[Run], closed: Sequence[Run], allowance: float) -> Self:
        """The same look, about other runs."""
        scene = copy(self)
        scene.runs, scene.closed, scene.allowance = runs, closed, allowance
        return scene


class LookAgain(NamedTuple):
    """Show me this run again by then. Unless it is `firm`, that may be later under load."""

    run: Run
    when: float
    firm: bool = False


class Excuse(NamedTuple):
    """This step is quiet for a good reason, so its clock starts again.

    With `for_run`, it holds off the run's limit too, counted from so many seconds on.
    """

    step: Step
    for_run: float | None = None

    def apply(self, now: float) -> None:
        self.step.alive = now
        if self.for_run is not None:
            self.step.excuse(self.for_run)


Verdict = Finding | LookAgain | Excuse
Detector = Callable[[Scene], Iterable[Verdict] | None]

"""Runs the detectors over the runs that are due, at a bounded cost.

A run has two times. `due` is when anything about it may be worth a look, and `deadline` is when a
limit may pass. Routine looks share an allowance of CPU time, and wait while that is used up.
Deadlines never wait. A new wait that may have closed a ring has a small allowance of its own, since
the looks at a long chain use up the shared one just before its last link comes.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice
from math import inf
from operator import attrgetter
from typing import cast

from stallwatch.detectors import backstop, deadlock, stall
from stallwatch.detectors.scene import Detector, Excuse, LookAgain, Scene, Verdict
from stallwatch.engine.isolation import Isolation
from stallwatch.model.guard import guarded
from stallwatch.tracking.finding import Finding
from stallwatch.tracking.steps import Run

SHARE_OF_CPU = 0.01  # the rest of the promised 3% is for rings, deadlines and waking up
BURST = 0.1  # seconds of CPU time that can be saved up
SHARE_FOR_RINGS, BURST_FOR_RINGS = 0.002, 0.03
BATCH = 50  # runs between two checks of the allowance
AFTER_FAULT = 1.0

Take = Callable[[Finding, Scene], object]


class Allowance:
    """The CPU time that routine looks may still use."""

    def __init__(self, share: float, burst: float) -> None:
        self._share, self._burst, self._left, self._at = share, burst, burst, -inf

    def left(self, now: float) -> float:
        if self._share == inf:
            return inf
        return min(self._left + max(now - self._at, 0.0) * self._share, self._burst)

    def spend(self, seconds: float, now: float) -> None:
        self._left, self._at = max(self.left(now) - seconds, -self._burst), now


class Detection:
    def __init__(
        self, detectors: Mapping[Detector, str], isolation: Isolation, *, paced: bool
    ) -> None:
        self._detectors, self._isolation = detectors, isolation
        self.allowance = Allowance(SHARE_OF_CPU if paced else inf, BURST)
        self._for_rings, self._rings_checked = Allowance(SHARE_FOR_RINGS, BURST_FOR_RINGS), -inf

    def look(self, scene: Scene, runs: Collection[Run], take: Take) -> None:
        """Look at those of `runs` that are due."""
        now = scene.now
        due = [run for run in runs if run.due <= now]
        self.look_at(scene, [run for run in due if run.deadline <= now], take, scene.closed)
        routine = sorted((run for run in due if run.due <= now), key=attrgetter("due"))
        for start in range(0, len(routine), BATCH):
            if self.allowance.left(now) <= 0:
                return self._look_for_rings(scene, routine[start:], take)
            self.look_at(scene, routine[start : start + BATCH], take)

    def _look_for_rings(self, scene: Scene, runs: Sequence[Run], take: Take) -> None:
        if self._for_rings.left(now := scene.now) > 0:
            began, since, self._rings_checked = time.thread_time(), self._rings_checked, now
            with guarded("looking for rings of waits"):
                suspects = (run for run in runs if deadlock.closing_a_ring(run, since))
                few = scene.of(list(islice(suspects, BATCH)), (), 0.0)
                self.allowance.spend(time.thread_time() - began, now)
                self._ask(deadlock.detect, self._detectors[deadlock.detect], few, take)
            self._for_rings.spend(time.thread_time() - began, now)

    def look_at(
        self, whole: Scene, runs: Sequence[Run], take: Take, closed: Sequence[Run] = ()
    ) -> None:
        scene = whole.of(runs, closed, self.allowance.left(whole.now))
        for run in runs:
            # First, so that a step that moves during the look asks for another. No step that
            # starts from now on can pass a limit sooner than the shortest one.
            run.due, run.deadline = inf, scene.now + scene.settings.shortest_limit
        for detector, name in self._detectors.items():
            if self._ask(detector, name, scene, take):
                continue
            for run in runs:  # one by one, so that a fault in one run hides nothing in another
                alone = scene.of([run], (), scene.allowance)
                if len(runs) == 1 or not self._ask(detector, name, alone, take):
                    run.look_by(scene.now + AFTER_FAULT)
                    if detector is stall.detect:
                        self._ask(backstop.detect, "the backstop timer", alone, take)

    def _ask(self, detector: Detector, name: str, scene: Scene, take: Take) -> bool:
        verdicts: list[Verdict] = []
        began = time.thread_time()
        worked = self._isolation.run(name, partial(_collect, verdicts, detector, scene), detector)
        self.allowance.spend(time.thread_time() - began, scene.now)
        for verdict in verdicts:
            if type(verdict) is LookAgain:
                run, when, firm = verdict
                # Not `min`: a step's thread could run during that call, and its request be lost.
                if when < run.due:
                    run.due = when
                if firm and when < run.deadline:
                    run.deadline = when
            elif type(verdict) is Excuse:
                verdict.apply(scene.now)
            else:
                with guarded("opening an incident"):
                    take(cast(Finding, verdict), scene)
        return worked


def _collect(verdicts: list[Verdict], detector: Detector, scene: Scene) -> None:
    verdicts += detector(scene) or ()  # what came before a fault is kept

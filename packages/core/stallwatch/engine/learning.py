"""`silent_after="auto"`: keeps the history of quiet spells, and warns of an unusually long one.

A step's last spell is known when it closes. Earlier ones, such as the wait for a first token, are
seen by looking at a quiet step now and then, so that tokens and heartbeats pay nothing for this.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from weakref import WeakKeyDictionary

from stallwatch.detectors import stall
from stallwatch.detectors.scene import Finding, LookAgain, Scene, Verdict
from stallwatch.model.durations import spoken
from stallwatch.model.fields import WARNING
from stallwatch.model.names import plain
from stallwatch.model.settings import SHORTEST_LEARNED, Settings
from stallwatch.tracking.limits import allowances, budget_of
from stallwatch.tracking.steps import Run, Step
from stallwatch.tracking.tree import label
from stallwatch.tracking.usual import MARGIN, History

FIRST_LOOK = SHORTEST_LEARNED / MARGIN / 2  # a spell that is much shorter changes no limit
MERELY_ALIVE = SHORTEST_LEARNED / MARGIN  # so long without progress suits the shortest budget
NEXT_LOOK = 1.25  # times the spell so far, so a spell is seen to within a fifth

# A step's `id` and start -> when its spell began, and how long that has been seen to last.
Spells = dict[tuple[int, float], tuple[float, float]]


class Learning:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.history = History()
        self._spells: WeakKeyDictionary[Run, Spells] = WeakKeyDictionary()

    def note_close(self, step: Step, now: float) -> None:
        """On the step's own thread. A step that failed or was stopped may have hung."""
        run = step.run
        # A budget also holds for the steps inside, and a sign of life doesn't start it again.
        if (around := step.parent or run.outer) is not None:
            self.history[around.name].fits_budget = False
        if step.failed or step.stopping:
            return
        usual, quiet = self.history[step.name], now - step.alive
        if step.alive - step.started > MERELY_ALIVE and step.alive - run.moved > MERELY_ALIVE:
            usual.fits_budget = False
        if quiet > FIRST_LOOK:
            excused, budget = allowances(step, self._settings)
            quiet = min(quiet, now - excused)
            if quiet >= (budget or self._settings.stall_after):
                return
        usual.add_spell(now - quiet, quiet)
        if self._spells and (spells := self._spells.get(run)):
            self._note_end_of_spell(step, spells.pop((id(step), step.started), None))
        usual.add_step()

    def _note_end_of_spell(self, step: Step, spell: tuple[float, float] | None) -> None:
        if spell and step.alive > spell[0] and not step.attempts:
            self.history[step.name].add_spell(*spell)

    def detect(self, scene: Scene) -> Iterator[Verdict]:
        for run in scene.runs:
            tree, before, spells = scene.tree(run), self._spells.pop(run, {}), {}
            leaves, late = set(tree.leaves), {}
            for step in tree.steps:
                key = id(step), step.started
                excused, budget = allowances(step, self._settings)
                began = max(step.alive, excused)
                spell = before.get(key)
                if spell and (step not in leaves or began > spell[0]) and not step.attempts:
                    self.history[step.name].add_spell(*spell)
                if step not in leaves or began == inf or step.stopping or step.reported:
                    continue
                quiet = scene.now - began
                if FIRST_LOOK <= quiet < (budget or self._settings.stall_after):
                    spells[key] = began, quiet
                yield LookAgain(run, began + max(quiet * NEXT_LOOK, FIRST_LOOK))
                if (limit := self._limit(step, scene)) is None:
                    continue
                if quiet >= limit:
                    late[step] = quiet
                else:
                    yield LookAgain(run, began + limit, firm=True)
            if spells:
                self._spells[run] = spells
            if late and (culprits := stall.to_blame(scene, list(late))):
                yield self._finding(run, culprits, late[culprits[0]], scene.now)

    def _limit(self, step: Step, scene: Scene) -> float | None:
        """A budget wins, a second try gets the full limit, and a waiter is not the one to blame."""
        if step.case or budget_of(step, self._settings) or step in scene.tree(step.run).waits:
            return None
        if any(each.attempts for each in step.lineage()) or step.run.elsewhere:
            return None
        limit = usual.limit if (usual := self.history.get(step.name)) else None
        return limit if limit is not None and limit < self._settings.stall_after else None

    def _finding(self, run: Run, steps: list[Step], quiet: float, now: float) -> Finding:
        first, (count, longest) = steps[0], self.history[steps[0].name].whole
        others = f" (and {len(steps) - 1} more)" if len(steps) > 1 else ""
        return Finding(
            kind="stall",
            run=run,
            summary=f'Unusually quiet: in "{plain(run.name)}", {label(first.name, first.agent)}'
            f"{others} has been quiet for {spoken(quiet)}; "
            f"the longest of its last {count} was {spoken(longest)}",
            steps=steps,
            quiet_for=quiet,
            priority=WARNING,
            over=lambda: all(step.closed or step.alive > now or step.pauses for step in steps),
            remedy="again",
        )

"""The detector of a server that refuses again and again. `streaks.py` does the counting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.http.streaks import Streak
from stallwatch.model.durations import spoken
from stallwatch.model.names import plain
from stallwatch.tracking.steps import Run, Step


def _streaks(run: Run) -> set[Streak]:
    ios = (step.io for step in list(run.steps) if step.io is not None)
    return {streak for io in ios if (streak := getattr(io, "streak", None))}


def note_incident(steps: Sequence[Step]) -> None:
    """An incident has opened on these steps, so their streaks are not reported again."""
    blamed = set(steps)
    for run in {step.run for step in steps}:
        for streak in _streaks(run):
            if streak.blamed in blamed:
                streak.note_report()


def findings(scene: Scene) -> Iterator[Finding]:
    for run in scene.runs:
        due = [streak for streak in _streaks(run) if streak.is_stall()]
        # The innermost step is the better culprit, and an open incident has told the owner already.
        due = [s for s in due if s.blamed is s.owner] or ([] if run.paged else due)
        if due:
            yield _finding(run, due, scene.now)


def _finding(run: Run, streaks: list[Streak], now: float) -> Finding:
    first = min(streaks, key=lambda streak: streak.since)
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

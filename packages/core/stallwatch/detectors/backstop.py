"""The timer of last resort, for a run on which the stall timer has failed.

It reads no stack and shares no code with that timer. It waits for the longest limit that could
apply, so it is late rather than wrong.
"""

from __future__ import annotations

from collections.abc import Iterator

from stallwatch.detectors.scene import Finding, LookAgain, Scene, Verdict
from stallwatch.model.durations import spoken
from stallwatch.model.names import plain

RECHECK = 0.5


def detect(scene: Scene) -> Iterator[Verdict]:
    settings, now = scene.settings, scene.now
    for run in scene.runs:
        yield LookAgain(run, now + RECHECK, firm=True)
        steps = list(run.steps)
        if run.paged or run.parked or any(step.pauses for step in steps):
            continue
        limit = max(
            [settings.stall_after, settings.model_patience or 0, *settings.budgets.values()]
        )
        if now >= max([run.moved, *(step.excused for step in steps)]) + limit:
            parents = {step.parent for step in steps}
            yield Finding(
                kind="stall",
                run=run,
                summary=f'Stalled: "{plain(run.name)}" has made no progress for '
                f"{spoken(now - run.moved)}",
                steps=[step for step in steps if step not in parents],
                quiet_for=now - run.moved,
                over=lambda run=run: run.moved > now,  # type: ignore[misc]
                remedy="each",
            )

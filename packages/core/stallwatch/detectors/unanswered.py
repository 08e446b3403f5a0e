"""A wait for a person that has lasted past `human_limit`."""

from __future__ import annotations

from collections.abc import Iterator

from stallwatch.detectors.scene import Finding, LookAgain, Scene, Verdict
from stallwatch.model.durations import spoken
from stallwatch.model.names import plain
from stallwatch.tracking.tree import label


def detect(scene: Scene) -> Iterator[Verdict]:
    if (limit := scene.settings.human_limit) is None:
        return
    for run in scene.runs:
        for key, (step, since) in list(run.humans.items()):
            if scene.now < since + limit:
                yield LookAgain(run, since + limit, firm=True)
                continue
            # An adapter's step for a prompt runs on no thread. The step around it is what waits.
            waiter = step.parent if step.thread is None and step.parent is not None else step
            if not waiter.reported and not waiter.stopping:
                who, waited = label(waiter.name, waiter.agent), scene.now - since
                yield Finding(
                    kind="stall",
                    run=run,
                    summary=f'Stalled: in "{plain(run.name)}", {who} has waited '
                    f"{spoken(waited)} for a person",
                    steps=[waiter],
                    quiet_for=waited,
                    advice="answer it, or remove the prompt if nobody is there to see it",
                    over=lambda run=run, key=key: key not in run.humans,  # type: ignore[misc]
                    remedy="run",
                )

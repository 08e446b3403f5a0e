"""Dead ends: a run returned although a join got some of its inputs and never fired.

Some are meant, so each join is reported once in a process, as a warning.
"""

from __future__ import annotations

from collections.abc import Iterator

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.model.fields import Culprit
from stallwatch.model.names import plain

MAX_JOINS = 10_000


class DeadEnds:
    def __init__(self) -> None:
        self._reported: set[object] = set()

    def detect(self, scene: Scene) -> Iterator[Finding]:
        for run in (*scene.runs, *scene.closed):
            for join, arrived, missing in run.dead_ends:
                key = (run.name, join, frozenset((*arrived, *missing)))
                if key in self._reported or len(self._reported) >= MAX_JOINS:
                    continue
                self._reported.add(key)
                name, step = plain(run.name), plain(join)
                got, lacked = (", ".join(map(plain, names[:10])) for names in (arrived, missing))
                yield Finding(
                    kind="dead_end",
                    run=run,
                    summary=f'Dead end: "{name}" returned, but {step} never ran',
                    culprits=[
                        Culprit([name, step], "agent", detail=f"got {got}, but never {lacked}")
                    ],
                    waits=[(step, plain(each)) for each in missing],
                    advice=f"if {lacked} may be skipped, let {step} start on any of its inputs",
                )

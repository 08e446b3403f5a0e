"""Livelocks: the loops that `tracking.laps` has noticed, unless they are polling."""

from __future__ import annotations

from collections.abc import Iterator

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.model.fields import Culprit
from stallwatch.model.names import plain
from stallwatch.tracking.laps import LAPS, Loop
from stallwatch.tracking.tree import path_of

_ADVICE = {
    "cycle": "give the loop a way out: a lap limit, or a result that tells the model to stop",
    "nested": "have one side answer instead of sending the message on",
    "stream": "set max_tokens, or a frequency penalty",
}


def detect(scene: Scene) -> Iterator[Finding]:
    for run in (*scene.runs, *scene.closed):
        for loop in run.loops:
            if not loop.is_owed:
                continue
            loop.reported = True
            # A loop inside a lap of a loop that is known is the same trouble.
            if not any(case.kind == "livelock" for case in run.cases):
                yield _finding(loop, scene.now)


def _finding(loop: Loop, now: float) -> Finding:
    run = loop.scope.run
    cycle = [plain(name or "") for name in _cycle(loop)]
    if loop.shape == "stream":
        what = f"{plain(loop.scope.name)} streams the same text over and over"
    elif len(cycle) == 1:
        what = f"{cycle[0]} keeps running with the same input and result"
    else:
        what = f"{' → '.join([*cycle, cycle[0]])} goes round with nothing new"
    return Finding(
        kind="livelock",
        run=run,
        summary=f'Livelock: in "{plain(run.name)}", {what}',
        culprits=culprits_of(loop),
        cycle=cycle,
        waits=list(zip(cycle, cycle[1:] + cycle[:1], strict=True)),
        quiet_for=now - loop.since,
        advice=_ADVICE[loop.shape],
        over=lambda: loop.over,
        remedy="run",
        victims=[loop.scope],
        ripe=lambda: loop.laps >= 2 * LAPS,
    )


def _cycle(loop: Loop) -> list[str | None]:
    """By agent where the agents take turns, and else by tool or step."""
    agents = [agent for agent, _, _ in loop.members]
    if len(set(agents)) == len(agents) > 1 and all(agents):
        return agents
    return [tool or name for _, name, tool in loop.members]


def culprits_of(loop: Loop) -> list[Culprit]:
    detail = f"has gone round {int(loop.laps)} times with the same input and result"
    if loop.shape == "stream":
        return [Culprit(path_of(loop.scope), "nothing", loop.where, "repeats one passage")]
    scope = loop.scope.parent if loop.shape == "nested" and loop.scope.parent else loop.scope
    base, culprits = path_of(scope), []
    for agent, name, tool in loop.members:
        names = dict.fromkeys(filter(None, (agent != scope.agent and agent, name, tool)))
        culprits.append(Culprit([*base, *map(plain, names)], "nothing", loop.where, detail))
    return culprits

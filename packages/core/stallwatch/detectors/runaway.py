"""Runaways: a run has passed one of its caps."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from stallwatch.detectors.scene import Finding, LookAgain, Scene, Verdict
from stallwatch.model.durations import spoken
from stallwatch.model.fields import Culprit
from stallwatch.model.names import plain
from stallwatch.model.text import counted
from stallwatch.tracking.steps import Run
from stallwatch.tracking.tree import path_of
from stallwatch.tracking.usage import Spender, Usage

MAX_LISTED = 5
_NOUNS = {"model": "model call", "tool": "tool call"}


def detect(scene: Scene) -> Iterator[Verdict]:
    for run in (*scene.runs, *scene.closed):
        if (usage := run.usage) is None or any(case.kind == "runaway" for case in run.cases):
            continue
        time = usage.time(run.started, scene.now)
        if run.pauses and not run.completed and len(run.steps) == 1:
            time = 0.0  # it only waits for other runs, as an idle runtime does
        if usage.passed is not None:
            yield _finding(scene, run, usage, usage.passed, time)
        elif time >= usage.caps.time and not run.closed:
            yield _finding(scene, run, usage, "time", time)
        elif usage.caps.time < inf and not run.closed:
            yield LookAgain(run, scene.now + max(usage.caps.time - time, 0.1), firm=True)


def _finding(scene: Scene, run: Run, usage: Usage, cap: str, time: float) -> Finding:
    name, limit = plain(run.name), getattr(usage.caps, cap)
    ceiling = spoken(limit) if cap == "time" else counted(limit, cap[:-1].replace("_", " "))
    counts = {"model call": usage.model_calls, "tool call": usage.tool_calls, "token": usage.tokens}
    used = [counted(count, noun) for noun, count in counts.items() if count]
    measure = {"time": "seconds", "tokens": "tokens"}.get(cap, "calls")
    spenders = list(usage.spenders.values())
    spenders.sort(key=lambda each: (getattr(each, measure), each.calls), reverse=True)
    culprits = [
        Culprit([name, *map(plain, each.path)], "nothing", each.where, _share(each))
        for each in spenders[:MAX_LISTED]
    ]
    if cap == "time":  # the time may be going into a step that has not finished
        leaves = (step for step in scene.tree(run).leaves if step is not run or not spenders)
        slow = [step for step in leaves if scene.now - step.started > time / 10]
        culprits[:0] = [
            Culprit(path_of(step), detail=f"has been open for {spoken(scene.now - step.started)}")
            for step in slow[:MAX_LISTED]
        ]
    return Finding(
        kind="runaway",
        run=run,
        summary=f'Runaway: "{name}" has passed its cap of {ceiling}'
        f" ({', '.join(used) or counted(run.completed, 'step')} in {spoken(time)})",
        culprits=culprits,
        advice=f'give the task a point at which it is done, or raise "{cap}" in caps',
        over=lambda: False,
        remedy="run",
    )


def _share(spender: Spender) -> str:
    parts = [counted(spender.calls, _NOUNS.get(spender.kind, "step"))]
    parts += [counted(spender.tokens, "token")] * bool(spender.tokens)
    parts += [spoken(spender.seconds)] * bool(spender.seconds)
    return ", ".join(parts)

"""Livelocks: the loops that `tracking.repeats` has counted, answered in steps.

| The loop | Is reported as |
|---|---|
| has patience left | nothing; but a warning if the run ends in it, or its framework cuts it off |
| finds nothing for many new items | a warning, since that may be a batch of look-ups |
| has none left, and the model has been told | a warning, which becomes a page if it goes on |
| has none left | a page; but a warning if it has ended before this look |
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from weakref import WeakSet

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.model.fields import WARNING, Culprit
from stallwatch.model.names import plain
from stallwatch.model.text import counted
from stallwatch.tracking.repeats.loops import UNSEEN, Kind, Loop, Shape
from stallwatch.tracking.repeats.notes import is_told_first
from stallwatch.tracking.steps import Run, Step
from stallwatch.tracking.tree import path_of

# The repeats from which a run's end is worth a warning. Code often repeats a step on purpose.
UNFINISHED_TOOL_CALLS, UNFINISHED_STEPS = 2, 5
MANY_FRUITLESS = 40

_COMES_BACK = {
    Kind.FAILING: "the same error",
    Kind.TRANSIENT: "the same error",
    Kind.WAITING: "the same answer, to wait",
    Kind.FRUITLESS: "an error or nothing, whatever it is asked",
}
_ADVICE = {
    Shape.STEPS: "give the loop a way out, or name the step in may_repeat if it is meant to repeat",
    Shape.TOOL_CALLS: "have the tool's result say what to do next; if it is meant to be polled,"
    " name it in may_repeat",
    Shape.REPLIES: "give the conversation a condition or a number of turns at which it ends",
    Shape.NESTED: "have one side answer instead of sending the message on",
    Shape.STREAM: "set max_tokens, or a frequency penalty",
}


class Livelocks:
    def __init__(self) -> None:
        self._reported: WeakSet[Loop] = WeakSet()

    def detect(self, scene: Scene) -> Iterator[Finding]:
        for run in (*scene.runs, *scene.closed):
            for loop in run.loops:
                if loop in self._reported and (loop.over or loop.due_at == inf):
                    continue
                if loop.due_at == inf:
                    in_vain = loop.kinds[Kind.FRUITLESS] >= MANY_FRUITLESS
                    if in_vain or (loop.cut_off and loop.kind is not Kind.ALLOWED):
                        self._reported.add(loop)
                        yield _finding(loop, scene.now, WARNING)
                    continue
                untold = loop.told_at == inf and is_told_first(loop)
                if not untold or (loop.over and not loop.ended):
                    pages = loop.count >= loop.page_at and not loop.ended and not untold
                    self._reported.add(loop)
                    yield _finding(loop, scene.now, None if pages else WARNING)
        for run in scene.closed:
            if (last := _unfinished(run)) is not None and last not in self._reported:
                yield _finding(last, scene.now, WARNING)


def _unfinished(run: Run) -> Loop | None:
    """The loop that a run has ended in, perhaps cut off by its framework's own limit."""
    if run.repeats is None or (loop := run.repeats.latest) is None or loop.due_at < inf:
        return None
    outer = run.repeats.loop
    if outer is None or outer.replies or loop.ended or loop.last < outer.first or run.cases:
        return None
    enough = UNFINISHED_TOOL_CALLS if loop.shape is Shape.TOOL_CALLS else UNFINISHED_STEPS
    unexcused = loop.kinds.total() - loop.kinds[Kind.ALLOWED] - loop.kinds[Kind.WAITING]
    return loop if unexcused >= enough else None


def _finding(loop: Loop, now: float, priority: int | None) -> Finding:
    scope: Step = loop.scope
    run, cycle = scope.run, _cycle(loop)
    place = f'in "{plain(run.name)}",'
    if loop.cut_off:
        place = f'"{plain(run.name)}" has cut an agent off while'
    elif run.closed and priority is not None and not loop.ended:
        place = f'"{plain(run.name)}" has ended while'
    cost = [counted(loop.model_calls, "model call")] * bool(loop.model_calls)
    cost += [counted(loop.tokens, "token")] * bool(loop.tokens)
    return Finding(
        kind="livelock",
        run=run,
        summary=f"Livelock: {place} {_what(loop, cycle)}" + f" ({', '.join(cost)})" * bool(cost),
        culprits=culprits_of(loop),
        cycle=cycle,
        waits=list(zip(cycle, cycle[1:] + cycle[:1], strict=True)),
        quiet_for=now - loop.since,
        advice=_advice(loop),
        over=lambda: loop.over,
        priority=priority,
        key=loop,
        action=f"told the model that it repeats {', '.join(cycle)}" * (loop.told_at < inf),
        remedy="loop",
        victims=[scope],
        ripe=lambda: loop.may_be_stopped,
    )


def _what(loop: Loop, cycle: list[str]) -> str:
    if loop.shape is Shape.STREAM:
        return f"{cycle[0]} streams the same text over and over"
    if loop.shape is Shape.TOOL_CALLS and not loop.reruns:
        agents = dict.fromkeys(plain(agent) for agent, _ in list(loop.members) if agent)
        tools = dict.fromkeys(plain(name) for _, name in list(loop.members))
        verb = "keep" if len(agents) > 1 else "keeps"
        inside = f" in {plain(loop.scope.name)}" * (loop.scope.parent is not None)
        who = " and ".join(agents) or f"the model{inside}"
        return f"{who} {verb} calling {', '.join(tools)} and getting {_comes_back(loop)}"
    if len(cycle) > 1:
        return f"{' → '.join([*cycle, cycle[0]])} goes round with nothing new"
    if loop.shape is Shape.REPLIES:
        return f"{cycle[0]} keeps getting {_comes_back(loop)} from the model"
    return f"{cycle[0]} keeps running with the same input and {_comes_back(loop)}"


def _comes_back(loop: Loop) -> str:
    if loop.shape is Shape.REPLIES:
        return "the same error" if loop.kind is Kind.WAITING else "the same reply"
    if loop.kinds[Kind.SAME] and loop.kinds[Kind.FAILING]:
        return "the same results and errors"
    return _COMES_BACK.get(loop.kind, "the same result")


def _advice(loop: Loop) -> str:
    members = list(loop.members)
    if loop.shape is Shape.TOOL_CALLS and not loop.reruns:
        if all(name == UNSEEN for _, name in members):
            return "no tool runs for these calls, so check their names and arguments in the history"
        if loop.kinds[Kind.FAILING] or loop.kinds[Kind.TRANSIENT]:
            return "fix the cause of the error, or have the error tell the model what to do instead"
        if len({agent for agent, _ in members}) > 1:
            return "tell the agents who keeps a task that none of them can do, and when to give up"
    return _ADVICE[Shape.STEPS if loop.reruns else loop.shape]


def _cycle(loop: Loop) -> list[str]:
    """By agent where the agents take turns, and else by tool or step."""
    members = list(loop.members)
    agents = [agent for agent, _ in members if agent]
    by_agent = len(set(agents)) == len(members) and (
        len(members) > 1 or loop.shape is Shape.REPLIES
    )
    return [plain(name) for name in (agents if by_agent else [name for _, name in members])]


def culprits_of(loop: Loop) -> list[Culprit]:
    scope: Step = loop.scope
    members = list(loop.members.items())
    if loop.shape is Shape.STREAM:
        return [Culprit(path_of(scope), "nothing", members[0][1], "repeats one passage")]
    if loop.shape is Shape.NESTED and scope.parent is not None:
        scope = scope.parent
    base, culprits = path_of(scope), []
    detail = f"{counted(loop.count, 'repeat')} in a row, with {_comes_back(loop)}"
    for (agent, name), where in members:
        names = map(plain, dict.fromkeys(filter(None, (agent != scope.agent and agent, name))))
        culprits.append(Culprit([*base, *names], "nothing", where or loop.where, detail))
    return culprits

"""Notices steps that come round again with the same input and output.

Each step keeps the fingerprints of its finished children. A child with a new fingerprint costs one
lookup; only a repeat leads to a search, over a bounded window. What is found goes into `Run.loops`,
and the livelock detector takes it from there.
"""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from stallwatch.cpython.frames import innermost_own_line
from stallwatch.model.guard import guarded
from stallwatch.tracking.fingerprint import State, fingerprint, mark_of, unique

if TYPE_CHECKING:
    from stallwatch.tracking.steps import Step

LAPS = 3
WINDOW = 100  # finished siblings that are kept, so a lap can have a third as many steps
NEAR = 6  # a futile step counts if it comes three times within this many
MAX_NESTED_PERIOD = 8
POLLING_PAUSE = 0.25

_UNCHANGING = (str, int, State)
_FAILURE = re.compile(
    r"\b(error|exception|traceback|failed|failing|failures?|could ?n[o']t|cannot|can't|not found"
    r"|invalid|denied|unable to)\b"
    r"""(?!\W{0,3}(null|none|false|0)\b|["']?\s*[:=]\s*(""|''|\[\]|\{\}))""",
    re.IGNORECASE,
)
_NO_FAILURE = re.compile(r"\b(no|0|without) (errors?|failures?|failed)", re.IGNORECASE)


class Lap(NamedTuple):
    print: int
    lane: object  # steps in different lanes are parallel siblings
    batch: object
    clock: float  # when it ended, not counting time in model calls
    names: tuple[str | None, ...]  # agent, step, and the tool that it called
    verdict: str  # "failed", "empty" or "fine"; read only while a repeat is near


@dataclass(eq=False)
class Loop:
    scope: Step  # the step whose children, or whose stream, go round
    shape: str  # "cycle", "nested" or "stream"
    members: list[tuple[str | None, ...]]
    since: float
    period: int = 1
    laps: float = LAPS
    polling: bool = False
    book: Laps | None = None  # where a cycle was found; progress makes the scope start a new one
    where: str | None = field(default_factory=lambda: innermost_own_line(sys._getframe()))
    seen: float = -inf  # the latest repeat
    strays: int = 0  # new steps since then
    ended: bool = False
    reported: bool = False

    def __post_init__(self) -> None:
        run = self.scope.run
        run.loops = (*[loop for loop in run.loops if not loop.over or loop.is_owed], self)
        self.seen = run.clock()
        run.look_soon(-inf)

    @property
    def over(self) -> bool:
        replaced = self.book is not None and self.book is not self.scope.laps
        return self.ended or self.scope.closed or replaced

    @property
    def is_owed(self) -> bool:
        """Whether a report of it is still to come."""
        return not self.reported and not self.polling

    def advance(self, laps: float) -> None:
        before, self.laps = self.laps, laps
        self.seen, self.strays = self.scope.run.clock(), 0
        if before < 2 * LAPS <= laps and not self.polling:
            # On this thread, because a fast loop could be through before the watchdog wakes.
            self.scope.run.host.look_now(self.scope.run)


class Laps:
    """The finished children of one step."""

    __slots__ = ("loop", "near", "recent", "seen")

    def __init__(self) -> None:
        self.recent: list[tuple[int, object, object, float, tuple[str | None, ...], str]] = []
        self.seen: set[int] = set()
        self.near = 0  # how many more steps get a verdict
        self.loop: Loop | None = None


def note_start(step: Step) -> None:
    # Now, since the step may use its input up. A state is compared as the step leaves it.
    if (
        step.parent
        and step.compared
        and step.kind != "model"
        and not isinstance(step.input, _UNCHANGING)
    ):
        mark = fingerprint([step.input])
        step.digest += unique() if mark is None else mark
        step.noted = True
    if step.depth > 2:
        _note_descent(step)


def note_finish(step: Step, parent: Step, now: float) -> None:
    run, output = step.run, step.output
    if step.kind == "model":
        run.model_time += now - step.started
        if step.failed:  # the frameworks' own retries
            return
        # Its prompt may hold a history, so only the reply tells the parent's laps apart.
        parent.digest += mark_of(output)
        if step.input is None:
            return
    elif step.kind == "tool":
        parent.inner = step.name
    # A step that doesn't say what it works on may well work on something new each time.
    told = step.input is not None or step.digest or (output is not None and step.kind != "step")
    parts = [step.name, step.agent, step.digest, None if step.noted else step.input, output]
    mark = fingerprint(parts) if told and not parent.fanning else None
    if mark is None:
        mark = unique()
    if step.kind != "model":
        parent.digest += mark
    laps = parent.laps
    if laps is None:
        laps = parent.laps = Laps()
    recent, repeat = laps.recent, mark in laps.seen
    verdict = "fine"
    if repeat or laps.near:
        laps.near = NEAR if repeat else laps.near - 1
        verdict = _verdict(step)
    batch = step.batch
    lane = None if batch is not None else step.thread if step.task is None else hash(step.task)
    names = (step.agent, step.name, step.inner)
    recent.append((mark, lane, batch, now - run.model_time, names, verdict))
    if repeat:
        _note_repeat(laps, parent, now)
    else:
        laps.seen.add(mark)
        if (loop := laps.loop) is not None:
            loop.strays += 1
            if loop.strays > (0 if loop.polling else max(2 * loop.period, NEAR)):
                loop.ended, laps.loop = True, None
    if len(recent) > 2 * WINDOW:
        del recent[:WINDOW]
        laps.seen = {lap[0] for lap in recent}


def _note_repeat(laps: Laps, scope: Step, now: float) -> None:
    if (loop := laps.loop) is not None and not loop.ended:
        loop.advance(round(loop.laps + 1 / loop.period, 6))
        return
    mark, lane = laps.recent[-1][:2]
    if any(lap[0] == mark and lap[1] != lane for lap in laps.recent):
        return
    mine = [lap for lap in laps.recent if lap[1] == lane]
    if sum(lap[0] == mark for lap in mine) < LAPS:
        return
    rounds = _rounds([Lap._make(lap) for lap in mine])
    prints = [sum(lap.print for lap in group) for group in rounds]
    if period := _period(prints):
        members = [lap for group in rounds[-period:] for lap in group]
        ends = [rounds[-1 - back * period][-1].clock for back in range(LAPS)]
    elif repeats := _futile(rounds[-NEAR:], prints[-NEAR:]):
        members = repeats[-1]
        ends = [group[-1].clock for group in reversed(repeats)]
    else:
        return
    slow = min(ends[0] - ends[1], ends[1] - ends[2]) >= POLLING_PAUSE
    polling = slow and period > 0 and all(lap.verdict != "failed" for lap in members)
    names = list(dict.fromkeys(lap.names for lap in members))
    since = now - (ends[0] - ends[2])
    laps.loop = Loop(scope, "cycle", names, since, period=len(members), polling=polling, book=laps)
    if polling:  # the first laps looked like progress when they ended
        run = scope.run
        if all(step in scope.lineage() for step in list(run.steps)):
            run.moved = min(run.moved, since)


def _rounds(laps: list[Lap]) -> list[list[Lap]]:
    """Siblings of one batch make one round, in whatever order they finished."""
    rounds: list[list[Lap]] = []
    for lap in laps:
        if rounds and lap.batch is not None and lap.batch == rounds[-1][0].batch:
            rounds[-1].append(lap)
        else:
            rounds.append([lap])
    return rounds


def _period(prints: list[int]) -> int:
    """The length of a cycle that has just gone round three times, or 0."""
    for n in range(1, len(prints) // LAPS + 1):
        if prints[-1] == prints[-1 - n] and prints[-2 * n :] == prints[-3 * n : -n]:
            return n
    return 0


def _futile(rounds: list[list[Lap]], prints: list[int]) -> list[list[Lap]]:
    """Three like rounds close together, if nothing has worked since the second."""
    places = [index for index, mark in enumerate(prints) if mark == prints[-1]][-LAPS:]
    if len(places) < LAPS:
        return []
    between = {lap.verdict for group in rounds[places[1] + 1 : -1] for lap in group}
    fails = rounds[-1][-1].verdict == "failed"
    futile = between <= {"failed", "empty"} if fails else between == {"failed"}
    return [rounds[index] for index in places] if futile else []


def _verdict(step: Step) -> str:
    output = step.output
    if step.kind == "model" or (type(output) is str and not output):
        return "empty"
    return "failed" if step.failed or step.erred or reads_as_failure(output) else "fine"


def reads_as_failure(output: object) -> bool:
    """Tools mostly hand their errors to the model as text."""
    if type(output) is not str:
        return False
    return bool(_FAILURE.search(output, 0, 300)) and not _NO_FAILURE.search(output, 0, 300)


def _note_descent(step: Step) -> None:
    """Laps can nest, as when two agents send back and forth and never return."""
    twins, ancestor = 0, step.parent
    for _ in range(2 * MAX_NESTED_PERIOD):
        if ancestor is None:
            break
        twins += ancestor.name == step.name
        ancestor = ancestor.parent
    if twins < LAPS - 1:
        return
    with guarded("comparing nested laps"):
        line = list(islice(step.lineage(), LAPS * MAX_NESTED_PERIOD))[::-1]
        marks = [fingerprint([s.name, s.agent, s.digest, s.input]) for s in line]
        period = _period(
            [id(s) if mark is None else mark for s, mark in zip(line, marks, strict=True)]
        )
        if not period:
            return
        for loop in step.run.loops:
            if loop.shape == "nested" and not loop.over:
                loop.advance((step.depth - loop.scope.depth + 1) / loop.period)
                return
        members = [(s.agent, s.name, None) for s in line[-period:]]
        first = line[-LAPS * period]
        if (step.started - first.started) / (
            LAPS * period - 1
        ) * period < POLLING_PAUSE or step.run.model_time:
            Loop(first, "nested", list(members), first.started, period=period)


def note_echo(step: Step, laps: int) -> None:
    for loop in step.run.loops:
        if loop.scope is step and loop.shape == "stream":
            loop.advance(laps)
            return
    Loop(step, "stream", [], step.alive)


def is_idling(step: Step) -> bool:
    """Whether this step is part of a polling lap, which is no progress."""
    for loop in step.run.loops:
        if loop.polling and not loop.over:
            for ancestor in step.lineage():
                if ancestor.parent is loop.scope:
                    named = any(ancestor.name == names[1] for names in loop.members)
                    if named or ancestor.kind == "model":
                        return True
    return False

"""Counts the repeats in a run, as its steps start, stream and finish.

Tool and model calls are judged by `agents`. Any other step is judged here, in its parent: by its
input, its result and the steps inside it. `news` says what is new, `scopes` keeps the count, and
`loops` says how many repeats are too many.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from stallwatch.model.guard import fault
from stallwatch.tracking.repeats.agents import note_model, note_tool, scopes_of
from stallwatch.tracking.repeats.fingerprints import State, fingerprint, unique
from stallwatch.tracking.repeats.loops import LAPS, Kind, Loop, Shape
from stallwatch.tracking.repeats.nesting import NESTED_LAPS, note_descent
from stallwatch.tracking.repeats.news import NEWS, REPEAT, Lap, Memory
from stallwatch.tracking.repeats.passages import Passages
from stallwatch.tracking.repeats.places import place_of
from stallwatch.tracking.repeats.scopes import (
    Repeats,
    Tracked,
    add_repeat,
    allowance_of,
    may_repeat,
    note_repeat,
    of,
)

HOUSEKEEPING = 24  # steps that may come between two calls of an agent

_UNCHANGING = (str, int, State)  # asked of the type, as `isinstance` evaluates a lazy proxy


def note_start(step: Tracked) -> None:
    """For a step with an input. That is read now, since the step may use it up."""
    if (kind := step.kind) == "model" or (parent := step.parent) is None:
        return
    scope = parent.repeats or of(parent)
    if not scope.skip and not issubclass(type(step.input), _UNCHANGING):
        # Between an agent's calls, messages are judged as the replies that they were.
        messages = kind == "tool" or scope.since_call >= HOUSEKEEPING
        scope.opened, scope.opened_with = step, fingerprint(step.input, messages) or unique()
    if step.depth >= NESTED_LAPS:
        note_descent(step)


def note_finish(step: Tracked, parent: Tracked, now: float) -> None:
    scope, own = parent.repeats or of(parent), step.repeats
    if own is not None and own.progressed:
        scope.progressed = True
        scope.end_loop()
    elif step.kind == "model":
        scope.skip = 0
        return note_model(step, scopes_of(step, parent, scope), now)
    elif scope.skip:
        scope.skip -= 1
        scope.inside += unique()
    elif step.kind == "tool":
        note_tool(step, scopes_of(step, parent, scope), now)
    elif scope.since_call >= HOUSEKEEPING:
        _note_step(step, own, parent, scope, now)
    else:  # only calls count as repeats here, so the step matters only if it is news
        scope.since_call += 1
        if own is not None and own.key and not scope.memory.has_seen(own.key):
            scope.end_loop()
        elif scope.loop is not None:
            _note_between_repeats(step, own, scope, scope.loop, now)
    if scope.opened is step:
        scope.opened = None


def note_close(step: Tracked, own: Repeats) -> None:
    step.repeats = None
    if (loop := own.loop or own.nested or own.in_stream) is not None:
        loop.end(by_news=False)


def _note_step(
    step: Tracked, own: Repeats | None, parent: Tracked, scope: Repeats, now: float
) -> None:
    # A step that doesn't say what it works on may well work on something new each time.
    silent = step.input is None and (step.output is None or step.kind == "step")
    if silent and not (own and own.inside):
        scope.inside += unique()
    else:
        # With a new input, the result matters only later. A graph's loop can do without that lap.
        got = 0 if step.kind != "step" and parent.parent is None else fingerprint(step.output)
        call, memory = scope.call_of(step), scope.memory
        scope.inside += (both := call ^ hash((got or unique(), step.name)))
        if not memory.has_seen(call):
            memory.add(both)
        else:
            lap = Lap(step.name, call, step.input, step.output, step.failed, now)
            if step.kind == "step":
                repeat = memory.judge(lap, allowance_of(step), False) is REPEAT
            else:  # a state counts to the letter
                repeat = lap.was_exact = memory.has_seen(call ^ lap.result)
            if repeat:
                return note_repeat(parent, scope, step, step, lap, REPEAT)
    if scope.loop is not None:
        scope.end_loop()
    scope.note_pace(now)
    scope.last_end = now


def _note_between_repeats(
    step: Tracked, own: Repeats | None, scope: Repeats, loop: Loop, now: float
) -> None:
    """A step between an agent's repeated calls is housekeeping, unless it has news of its own."""
    has_calls = own is not None and own.since_call < inf
    is_agent = own is not None and own.has_model and own.unanswered is False
    if is_agent and issubclass(type(step.input), State) and not loop.reruns:
        loop.reruns, loop.members = True, {}  # so the state is no housekeeping, but drives the loop
    if step.kind == "step" and type(step.output) is str and not has_calls:  # a message
        lap = Lap(step.name, scope.call_of(step), step.input, step.output, False, now)
        if scope.memory.judge(lap, allowance_of(step), True) is NEWS:
            scope.end_loop()
    elif loop.shape is not Shape.TOOL_CALLS or loop.reruns:
        # Messages have been judged as replies, and a state's prose is what the models wrote.
        prose = not loop.has_model or not issubclass(type(step.input), State)
        given = scope.opened_with if prose and scope.opened is step else None
        parts = step.name, step.agent, given, step.input, step.output
        each = fingerprint(parts, messages=False, prose=prose)
        if each is None or step.input is None or not scope.memory.has_seen(each):
            scope.end_loop()
        else:
            loop.note_member((step.agent, step.name), step)


def is_idling(step: Tracked, now: float) -> bool:
    """Whether this step is part of a loop, and so no progress."""
    for each in step.lineage():
        if (scope := each.repeats) is not None and (loop := scope.loop) and loop.is_going(now):
            return True
    return False


def note_text(step: Tracked, text: str, now: float) -> bool:
    """Take a stream's next piece. False while the stream only repeats itself."""
    own = step.repeats or of(step)
    if (passages := own.passages) is None:
        passages = own.passages = Passages()
    passages.fresh += text
    if len(passages.fresh) >= passages.check_at:
        laps, loop = passages.check(), own.in_stream
        if laps:
            if loop is None:
                loop = own.in_stream = Loop(step, Shape.STREAM, now, now)
                loop.members[step.agent, step.name] = place_of(step)
            loop.count = laps - 1
            if passages.is_prose and not may_repeat(step):
                loop.due_at = min(loop.due_at, laps)
            add_repeat(loop, Kind.ALLOWED, now)
        elif loop is not None:
            own.in_stream = None
            loop.end()
    return own.in_stream is None


def note_blank(step: Tracked, text: str) -> None:
    """Blanks show what is a list or code."""
    passages = step.repeats and step.repeats.passages
    if passages and len(passages.fresh) < passages.check_at:
        passages.fresh += text


def note_progress(step: Tracked) -> None:
    """The program vouches for real work, or a person has answered: this lap is like no other."""
    own = step.repeats or of(step)
    own.progressed = True
    if own.loop is not None or ((run := step.run.repeats) is not None and run.loops):
        for each in step.lineage():
            if each.repeats is not None:
                each.repeats.end_loop()


def note_tokens(step: Tracked, tokens: int) -> None:
    each = step.parent
    while each is not None:
        if each.repeats is not None and (loop := each.repeats.loop) is not None:
            loop.tokens += tokens
        each = each.parent


@contextmanager
def fanning_out(step: Tracked) -> Iterator[None]:
    own = of(step)
    own.fanning += 1
    try:
        yield
    finally:
        own.fanning -= 1


def distinct(step: Tracked, key: object) -> None:
    """Steps that differ in `key` are no repeats of one another, however alike they are."""
    try:
        of(step).key += fingerprint(key) or unique()
    except Exception as error:  # adapters call this on the program's own path
        fault("comparing steps", error)


def cut_off(step: Tracked) -> None:
    """The framework is ending this agent's work at a limit of its own, and calls that a success."""
    loops = (each.repeats.loop for each in step.lineage() if each.repeats is not None)
    if (loop := next(filter(None, loops), None)) is not None and loop.count >= LAPS:
        loop.cut_off = True
        step.run.look_soon(-inf)


def start_over(step: Tracked) -> None:
    """This step is being tried again, so what it repeats now is no loop."""
    if (own := step.repeats) is not None:
        own.end_loop()
        own.memory, own.passages = Memory(), None
        if (loop := own.in_stream) is not None:
            own.in_stream, loop.ended = None, True


def discount(step: Tracked, seconds: float, now: float) -> None:
    """So many seconds have passed in which the program was not allowed to run."""
    if (own := step.repeats) is not None:
        own.last_end = min(own.last_end + seconds, now)
        if (loop := own.loop) is not None:
            loop.since, loop.last = min(loop.since + seconds, now), min(loop.last + seconds, now)

"""Counts the repeats in a run, as its steps finish. A `Repeats` is written only from here.

Each step is a scope for what finishes inside it, and remembers that. News ends a scope's loop, and
a repeat adds to it.

- A tool's result or a model's reply is judged in every scope around it, since a loop can go round
  inside one agent or between several. A scope counts one repeat at most for each of its children,
  and for children that run side by side.
- A reply that asks for tools is judged by those calls. While a model's tool calls repeat, other
  steps between them are housekeeping, and no news. A prompt that shows it something new is.
- What goes on inside a tool can be news outside it, but never a repeat.
- Any other step is judged in its parent, by its input, its result and the steps inside it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from math import inf
from typing import Any, Protocol

from stallwatch.tracking import prompts
from stallwatch.tracking.calls import Call
from stallwatch.tracking.fingerprint import State, fingerprint, unique
from stallwatch.tracking.loops import GRACE, LAPS, MAX_MEMBERS, Kind, Loop, Shape
from stallwatch.tracking.news import FRUITLESS, NEWS, REPEAT, Allowance, Lap, Memory, Verdict
from stallwatch.tracking.passages import CHECK_EVERY, Passages
from stallwatch.tracking.places import place_of
from stallwatch.tracking.sketches import Outcome

MAX_SCOPES = 8  # around one call
MAX_LOOPS = 1000  # of one run, at one time
MAX_STALE = 1000
HOUSEKEEPING = 24  # steps that may come between two calls of an agent
ASIDES = 2  # new replies that may, as from a summariser
MAX_NESTED_PERIOD, NESTED_LAPS = 8, 7
# After so many new steps in a row, and while they come this fast, only one in eight is compared.
SAMPLE_AFTER, FAST, SKIP = 40, 0.005, 7

_UNCHANGING = (str, int, State)
_WAITS = re.compile(r"wait|sleep|poll|status|progress", re.IGNORECASE)
_THINKS = re.compile(r"think|reflect", re.IGNORECASE)


class Repeats:
    """One step's share. The defaults are the class's, which makes a new one nearly free."""

    # The step as a lap of its parent.
    given: int | None = None  # the fingerprint of its input as it was at the start
    key = 0  # from `distinct`
    progressed = False
    inside = 0  # the sum of its children's fingerprints
    countable: bool | None = None  # None until its first call is judged
    passages: Passages | None = None
    babble: Loop | None = None

    # The step as a scope.
    memory: Memory | None = None
    loop: Loop | None = None
    nested: Loop | None = None
    last_end = -inf  # of what was last judged in it
    since_call = inf  # steps that have finished since the last call was judged
    fresh = skip = fanning = 0
    asked = 0  # how many more tool calls pass for ones that a model asked for
    unanswered: bool | None = None  # no tool has run since a model asked; None if none ever has
    has_model = turn_counted = False

    # The step as a run.
    loops: dict[Loop, None] | None = None  # those that go on, or that ran out of patience
    latest: Loop | None = None
    allowance: Allowance | None = None
    stale: set[int] | None = None  # replies that were no news
    notes = 0


class Tracked(Protocol):
    """A `Step`, as far as it is read here."""

    repeats: Repeats | None
    origin: Call | None
    name: str
    kind: str
    agent: str | None
    depth: int
    input: object
    output: object
    failed: bool
    batch: object
    started: float
    excused: float

    @property
    def parent(self) -> Tracked | None: ...
    @property
    def run(self) -> Any: ...
    def lineage(self) -> Iterator[Tracked]: ...


Scopes = list[tuple[Tracked, Repeats, Tracked | None]]


def of(step: Tracked) -> Repeats:
    if (repeats := step.repeats) is None:
        repeats = step.repeats = Repeats()
    return repeats


def _memory(scope: Repeats) -> Memory:
    if (memory := scope.memory) is None:
        memory = scope.memory = Memory()
    return memory


def note_start(step: Tracked) -> None:
    """For a step with an input. That is read now, since the step may use it up."""
    if step.kind == "model" or (parent := step.parent) is None:
        return
    if not isinstance(step.input, _UNCHANGING) and not ((scope := parent.repeats) and scope.skip):
        (step.repeats or of(step)).given = fingerprint(step.input) or unique()
    if step.depth >= NESTED_LAPS:
        _note_descent(step)


def note_finish(step: Tracked, parent: Tracked, now: float) -> None:
    scope, own = parent.repeats or of(parent), step.repeats
    if own is not None and own.progressed:
        scope.progressed = True
        _end(scope)
    elif step.kind == "model":
        scope.skip = 0
        _note_model(step, _scopes(step, parent, scope), now)
    elif scope.skip:
        scope.skip -= 1
        scope.inside += unique()
    elif step.kind == "tool":
        _note_tool(step, own, _scopes(step, parent, scope), now)
    elif scope.since_call < HOUSEKEEPING:
        _note_between_calls(step, own, scope, now)
    else:
        _note_step(step, own, parent, scope, now)


def note_close(step: Tracked, own: Repeats) -> None:
    step.repeats = None
    if (loop := own.loop or own.nested or own.babble) is not None:
        _let_go(loop)


def _given(step: Tracked, own: Repeats | None) -> int:
    if own is None:
        return fingerprint(step.input) or unique()
    given = own.given or fingerprint(step.input) or unique()
    return given + own.key + (own.inside if own.since_call == inf else 0)


def _note_step(
    step: Tracked, own: Repeats | None, parent: Tracked, scope: Repeats, now: float
) -> None:
    # A step that doesn't say what it works on may well work on something new each time.
    silent = step.output is None or step.kind == "step"
    if step.input is None and silent and not (own and own.inside):
        scope.inside += unique()
        return _note_news(scope, now)
    given, memory = _given(step, own), scope.memory or _memory(scope)
    # With a new input, the result matters only later. A graph's loop can do without that one lap.
    got = 0 if step.kind != "step" and parent.parent is None else fingerprint(step.output)
    call, result = hash((step.name, step.agent, given)), hash((got or unique(), step.name))
    scope.inside += call ^ result
    if memory.is_new_call(call, result):
        return _note_news(scope, now)
    lap = Lap(step.name, step.agent, given, step.input, step.output, now)
    lap.failed = step.failed
    if step.kind == "step":
        repeat = memory.judge(lap, _allowance(step), False) is REPEAT
    else:  # a state counts to the letter
        repeat = lap.was_exact = memory.has_seen(lap.call ^ lap.result)
    if repeat:
        _note_repeat(parent, scope, step, step, lap, REPEAT)
    else:
        _note_news(scope, now)


def _note_news(scope: Repeats, now: float) -> None:
    if scope.loop is not None:
        _end(scope)
    _note_pace(scope, now - scope.last_end)
    scope.last_end = now


def _note_pace(scope: Repeats, elapsed: float) -> None:
    scope.fresh += 1
    if scope.fresh > SAMPLE_AFTER and elapsed < FAST * (SKIP + 1):
        scope.skip = SKIP


def _note_between_calls(step: Tracked, own: Repeats | None, scope: Repeats, now: float) -> None:
    """Only calls count as repeats here, so the step matters only if it is news."""
    scope.since_call += 1
    memory = _memory(scope)
    if own is not None and own.key and not memory.has_seen(own.key):
        return _end(scope)
    if (loop := scope.loop) is None:
        return
    has_calls = own is not None and own.since_call < inf
    if step.kind == "step" and type(step.output) is str and not has_calls:  # a message
        lap = Lap(step.name, step.agent, _given(step, own), step.input, step.output, now)
        if memory.judge(lap, _allowance(step), True) is NEWS:
            _end(scope)
    elif loop.shape is not Shape.TOOL_CALLS:
        # Messages have been judged as replies, and a state's prose is what the models wrote.
        prose = loop.shape is not Shape.REPLIES or not isinstance(step.input, State)
        parts = (step.name, step.agent, (own and own.given) if prose else None)
        each = fingerprint((parts, step.input, step.output), messages=False, prose=prose)
        if each is None or step.input is None or not memory.has_seen(each):
            _end(scope)
        else:
            _note_member(loop, (step.agent, step.name), step)


def _scopes(step: Tracked, parent: Tracked, nearest: Repeats) -> Scopes:
    """Each step around a call, with the child that the call is in: None beyond a tool."""
    found: Scopes = [(parent, nearest, step)]
    child: Tracked | None = parent
    while (around := parent.parent) is not None and len(found) < MAX_SCOPES:
        child = None if child is None or parent.kind == "tool" else parent
        found.append((around, around.repeats or of(around), child))
        parent = around
    return found


def _note_tool(step: Tracked, own: Repeats | None, scopes: Scopes, now: float) -> None:
    nearest, asked = scopes[0][1], False
    for _, scope, child in scopes:
        if child is not None:
            scope.unanswered = False
            if scope.asked:
                scope.asked -= 1
                asked = True
            elif scope.has_model and step.origin is not None and step.origin.answers_model:
                asked = True  # as a block of code in a reply is
    silent = step.input is None and step.output is None and not asked and not (own and own.inside)
    given = unique() if silent else _given(step, own)
    lap = Lap(step.name, step.agent, given, step.input, step.output, now)
    lap.asked, lap.failed = asked, step.failed
    last_end = nearest.last_end
    _judge(step, lap, scopes)
    if not asked and nearest.loop is None:
        _note_pace(nearest, now - last_end)


def _judge(step: Tracked, lap: Lap, scopes: Scopes) -> None:
    allowance = scopes[-1][1].allowance or _allowance(step)
    for around, scope, child in scopes:
        loop, scope.since_call = scope.loop, 0
        verdict = (scope.memory or _memory(scope)).judge(lap, allowance, loop is not None)
        if child is None:
            if verdict is NEWS:
                _end(scope)
        elif loop is not None and loop.shape is Shape.TOOL_CALLS and not lap.asked:
            pass
        elif verdict is not NEWS:
            _note_repeat(around, scope, child, step, lap, verdict)
        else:
            if loop is not None and not _is_idle_thought(lap, loop):
                _end(scope)
            _note_child(scope, child, step, lap.now)


def _is_idle_thought(lap: Lap, loop: Loop) -> bool:
    return bool(_THINKS.search(lap.name)) or (loop.kind is Kind.FAILING and lap.text == "")


def _note_model(step: Tracked, scopes: Scopes, now: float) -> None:
    prompt, reply, unanswered = step.input, step.output, None
    for _, scope, child in scopes:
        scope.has_model = True
        if (loop := scope.loop) is not None:
            loop.model_calls += 1
            loop.model_time += now - step.started
        if unanswered is None and child is not None:
            unanswered = scope.unanswered
    continues = unanswered is not None and prompt is not None and prompts.ends_in_result(prompt)
    if continues and unanswered and not step.failed:
        _note_unseen_call(step, scopes, now)
    asks = not step.failed and (reply is None or (type(reply) is str and prompts.is_action(reply)))
    if asks:
        # The common case is quick: nothing has come after the tools' results.
        shown = None if continues or prompt is None else _shown(step, unanswered)
        for _, scope, child in scopes:
            if child is not None:
                if shown is not None and not _memory(scope).has_seen(shown):
                    _end(scope)
                scope.asked, scope.unanswered, scope.turn_counted = prompts.MAX_CALLS, True, False
        return
    _note_reply(step, scopes, unanswered, now)
    for _, scope, child in scopes if not step.failed else ():
        if child is not None:  # plain steps don't tell a reply from words around a tool call
            scope.asked, scope.turn_counted = prompts.MAX_CALLS * continues, False
            scope.unanswered = scope.unanswered and False


def _shown(step: Tracked, unanswered: bool | None) -> int:
    if step.input is None:
        return unique()
    stale, after_tools = of(step.run).stale or (), unanswered is not None
    return prompts.fingerprint_prompt(step.input, stale, after_tools=after_tools)


def _note_unseen_call(step: Tracked, scopes: Scopes, now: float) -> None:
    """A call that was refused, answered from a cache or made by plain code shows only in the next
    prompt. Its name is the model's output there, and so private."""
    prompt: Any = step.input
    asked, result = prompts.last_call(prompt)
    lap = Lap("a tool call", step.agent, fingerprint(asked) or unique(), asked, result, now)
    lap.asked = True
    _judge(step, lap, scopes)


def _note_reply(step: Tracked, scopes: Scopes, unanswered: bool | None, now: float) -> None:
    lap = Lap(step.name, step.agent, 0, None, step.output, now)
    lap.reply, lap.failed = True, step.failed
    run, allowance, shown = of(step.run), _allowance(step), None
    for around, scope, child in scopes:
        loop, memory, scope.since_call = scope.loop, scope.memory or _memory(scope), 0
        repeat = memory.judge(lap, allowance, loop is not None) is REPEAT
        if repeat and child is not None:
            if run.stale is None or len(run.stale) > MAX_STALE:
                run.stale = set()
            run.stale.add(lap.got)
            shown = shown or _shown(step, unanswered) + (step.repeats.key if step.repeats else 0)
            repeat = memory.has_seen(shown)
        # Nor does one stray phrase end a loop that has been reported.
        stray = loop is not None and not repeat and loop.due_at < inf
        if child is not None and loop is not None and (stray or loop.shape is Shape.TOOL_CALLS):
            loop.replies += 1
            if loop.replies > ASIDES:
                _end(scope)
        elif not repeat:
            _end(scope)
            if child is not None:
                _note_child(scope, child, step, now)
        elif child is not None:
            _note_repeat(around, scope, child, step, lap, REPEAT)


def _allowance(step: Tracked) -> Allowance:
    run = step.run.repeats or of(step.run)
    if (allowance := run.allowance) is None:
        allowance = run.allowance = Allowance()
    return allowance


def _note_child(scope: Repeats, child: Tracked, step: Tracked, now: float) -> bool:
    """Whether a repeat in this child would count: it came after the others, and not beside them."""
    countable = (child.batch is not None or child.started >= scope.last_end) and not scope.fanning
    scope.last_end = now
    if child is step:
        return countable
    own = of(child)
    if own.countable is None:
        own.countable = countable
    return own.countable


def _note_repeat(
    around: Tracked, scope: Repeats, child: Tracked, step: Tracked, lap: Lap, verdict: Verdict
) -> None:
    now, since, loop = lap.now, max(scope.last_end, around.started), scope.loop
    counts, scope.fresh = _note_child(scope, child, step, now), 0
    shape = Shape.TOOL_CALLS if lap.asked else Shape.REPLIES if lap.reply else Shape.STEPS
    if lap.asked and child is step:
        counts = not scope.turn_counted  # the calls that one reply asks for are one lap
    elif loop is not None and child.batch is not None and child.batch == loop.batch:
        counts = False
    if loop is None or (lap.asked and loop.shape is not shape):
        if not counts:
            return
        _end(scope)
        loop = scope.loop = Loop(around, shape, since, now)
    kind = _kind(step, lap, verdict)
    # A second pass over the same items is no loop, unless they fail.
    loop.include(lap.call if lap.was_exact and kind is Kind.SAME else hash((lap.name, lap.agent)))
    _note_member(loop, (step.agent, lap.name) if lap.asked else (child.agent, child.name), step)
    if not counts:
        return
    scope.turn_counted, loop.batch = scope.turn_counted or lap.asked, child.batch
    if child is not step:
        of(child).countable = False
    if lap.reply:
        loop.shape = shape
    _add(loop, kind, now)


def _note_member(loop: Loop, member: tuple[str | None, str], step: Tracked) -> None:
    if member in loop.members:  # its line is looked up only once it has come back twice
        loop.members[member] = loop.members[member] or place_of(step)
    elif len(loop.members) < MAX_MEMBERS:
        loop.members[member] = None


def _kind(step: Tracked, lap: Lap, verdict: Verdict) -> Kind:
    if _may_repeat(step):
        return Kind.ALLOWED
    if lap.reply:  # the frameworks wait out a provider's errors
        return Kind.WAITING if lap.failed else Kind.SAME
    if verdict is FRUITLESS:
        return Kind.FRUITLESS
    if lap.outcome in (Outcome.ERROR, Outcome.TRANSIENT):
        return Kind.FAILING if lap.outcome is Outcome.ERROR else Kind.TRANSIENT
    return Kind.WAITING if lap.outcome is Outcome.WAITING or _WAITS.search(lap.name) else Kind.SAME


def _add(loop: Loop, kind: Kind, now: float) -> None:
    run = loop.scope.run
    loop.add(kind, now)
    if loop.count < LAPS:
        return
    whole = of(run)
    whole.latest = loop
    if whole.allowance is not None:
        whole.allowance.spare = Allowance.SPARE
    if (loops := whole.loops) is None:
        loops = whole.loops = {}
    if loop not in loops:
        if len(loops) >= MAX_LOOPS:
            loops.pop(next(iter(list(loops))), None)
        loops[loop] = None
        line = set(loop.scope.lineage())
        if loop.is_going(now) and all(step in line for step in list(run.steps)):
            run.moved = min(run.moved, max(loop.since, loop.scope.excused))  # its first laps
    if loop.due_at <= loop.count <= loop.page_at + GRACE:
        run.look_soon(-inf)


def _end(scope: Repeats) -> None:
    if (loop := scope.loop) is not None:
        scope.loop, loop.ended = None, True
        _let_go(loop)


def _let_go(loop: Loop) -> None:
    """A loop that has run out of patience stays, for the detector to see."""
    run = loop.scope.run
    if loop.due_at == inf and run.repeats is not None and (loops := run.repeats.loops):
        loops.pop(loop, None)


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
    if len(passages.fresh) >= CHECK_EVERY:
        laps, loop = passages.check(), own.babble
        if laps:
            if loop is None:
                loop = own.babble = Loop(step, Shape.STREAM, now, now)
                loop.members[step.agent, step.name] = place_of(step)
            loop.count = laps - 1
            if passages.is_prose and not _may_repeat(step):
                loop.due_at = min(loop.due_at, laps)
            _add(loop, Kind.ALLOWED, now)
        elif loop is not None:
            own.babble, loop.ended = None, True
            _let_go(loop)
    return own.babble is None


def note_blank(step: Tracked, text: str) -> None:
    """Blanks show what is a list or code."""
    passages = step.repeats and step.repeats.passages
    if passages and len(passages.fresh) < CHECK_EVERY:
        passages.fresh += text


def _note_descent(step: Tracked) -> None:
    """Laps can nest, as when two agents send back and forth and never return."""
    line = list(islice(step.lineage(), NESTED_LAPS * MAX_NESTED_PERIOD))
    names = [(each.name, each.agent) for each in line]
    for period in range(1, min(len(line) // NESTED_LAPS, MAX_NESTED_PERIOD) + 1):
        length = period * NESTED_LAPS
        if names[period:length] == names[: length - period]:
            given = [_given_at_start(each) for each in line[:length]]
            if given[period:] == given[:-period]:
                return _note_nested_lap(line[:length], period)


def _given_at_start(step: Tracked) -> int:
    own = of(step)
    own.given = own.given or (step.input is not None and fingerprint(step.input)) or unique()
    return own.given + own.key


def _note_nested_lap(line: list[Tracked], period: int) -> None:
    step, first = line[0], line[-1]
    if (loop := of(line[1]).nested) is None:
        loop = Loop(first, Shape.NESTED, first.started, step.started)
        loop.members = {(each.agent, each.name): place_of(step) for each in line[period - 1 :: -1]}
        loop.count = NESTED_LAPS
        if not _may_repeat(step):
            loop.due_at = NESTED_LAPS
    of(step).nested = loop
    _add(loop, Kind.ALLOWED, step.started)


def _may_repeat(step: Tracked) -> bool:
    names = step.run.host.settings.may_repeat
    return bool(names) and any(each.name in names or each.agent in names for each in step.lineage())


def note_progress(step: Tracked) -> None:
    """The program vouches for real work, or a person has answered: this lap is like no other."""
    own = step.repeats or of(step)
    own.progressed = True
    if own.loop is not None or ((run := step.run.repeats) is not None and run.loops):
        for each in step.lineage():
            if each.repeats is not None:
                _end(each.repeats)


def note_tokens(step: Tracked, tokens: int) -> None:
    for each in step.lineage():
        if each.repeats is not None and (loop := each.repeats.loop) is not None:
            loop.tokens += tokens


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
    of(step).key += fingerprint(key) or unique()


def start_over(step: Tracked) -> None:
    """This step is being tried again, so what it repeats now is no loop."""
    if (own := step.repeats) is not None:
        _end(own)
        own.memory = own.passages = None
        if (loop := own.babble) is not None:
            own.babble, loop.ended = None, True

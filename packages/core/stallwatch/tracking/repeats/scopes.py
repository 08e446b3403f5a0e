"""Each step is a scope for what finishes inside it. Its `Repeats` holds what it has seen.

News ends a scope's loop, and a repeat adds to it. A scope counts one repeat at most for each of its
children, and for children that run side by side. Only this folder writes a `Repeats`.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import Any, Protocol

from stallwatch.tracking.calls import Call
from stallwatch.tracking.repeats.fingerprints import fingerprint, unique
from stallwatch.tracking.repeats.loops import GRACE, LAPS, Kind, Loop, Shape
from stallwatch.tracking.repeats.news import FRUITLESS, SPARE, Allowance, Lap, Memory, Verdict
from stallwatch.tracking.repeats.outcomes import ERRORS, WAITS, Outcome, may_say_wait
from stallwatch.tracking.repeats.passages import Passages

MAX_LOOPS = 1000  # of one run, at one time
# After so many new steps in a row, and while they come this fast, only one in eight is compared.
SAMPLE_AFTER, FAST, SKIP = 40, 0.005, 7


class Repeats:
    """One step's share. The defaults are the class's, which makes a new one nearly free."""

    # The step as a lap of its parent.
    given: int | None = None  # the fingerprint of its input, if nesting has needed it
    key = 0  # from `distinct`
    progressed = False
    inside = 0  # the sum of its children's fingerprints
    countable: bool | None = None  # None until its first call is judged
    passages: Passages | None = None
    in_stream: Loop | None = None

    # The step as a scope.
    opened: object = None  # its latest child to start
    opened_with = 0  # the fingerprint of that child's input, at the start
    loop: Loop | None = None
    nested: Loop | None = None
    last_end = -inf  # of what was last judged in it
    since_call = inf  # steps that have finished since the last call was judged
    fresh = skip = fanning = 0
    asked = 0  # how many more tool calls pass for ones that a model asked for
    unanswered: bool | None = None  # no tool has run since a model asked; None if none ever has
    has_model = False

    # The step as a run.
    loops: dict[Loop, None] | None = None  # those that go on, or that ran out of patience
    latest: Loop | None = None
    allowance: Allowance | None = None
    stale: set[int] | None = None  # replies that were no news
    notes = 0

    def __init__(self) -> None:
        self.memory = Memory()

    def call_of(self, child: Tracked) -> int:
        """The fingerprint of a child and of what it has worked on."""
        given = self.opened_with if self.opened is child else fingerprint(child.input) or unique()
        if (own := child.repeats) is not None:
            given += own.key + (own.inside if own.since_call == inf else 0)
        return hash((child.name, child.agent, given))

    def note_pace(self, now: float) -> None:
        """Code has done something new."""
        self.fresh += 1
        if self.fresh > SAMPLE_AFTER and now - self.last_end < FAST * (SKIP + 1):
            self.skip = SKIP

    def note_child(self, child: Tracked, step: Tracked, now: float) -> bool:
        """Whether a repeat in this child would count: it came after the others, not beside them."""
        countable = (child.batch is not None or child.started >= self.last_end) and not self.fanning
        self.last_end = now
        if child is step:
            return countable
        if (own := of(child)).countable is None:
            own.countable = countable
        return own.countable

    def end_loop(self) -> None:
        if (loop := self.loop) is not None:
            self.loop = None
            loop.end()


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


def of(step: Tracked) -> Repeats:
    if (repeats := step.repeats) is None:
        repeats = step.repeats = Repeats()
    return repeats


def allowance_of(step: Tracked) -> Allowance:
    run = step.run.repeats or of(step.run)
    if (allowance := run.allowance) is None:
        allowance = run.allowance = Allowance(step.run.started)
    return allowance


def note_repeat(
    around: Tracked, scope: Repeats, child: Tracked, step: Tracked, lap: Lap, verdict: Verdict
) -> None:
    now, since, loop = lap.now, max(scope.last_end, around.started), scope.loop
    counts, scope.fresh = scope.note_child(child, step, now), 0
    shape = Shape.TOOL_CALLS if lap.asked else Shape.REPLIES if lap.reply else Shape.STEPS
    if lap.asked and child is step:
        # The calls that one reply asks for are one lap.
        counts = loop is None or loop.model_calls > loop.counted_turn
    elif loop is not None and child.batch is not None and child.batch == loop.batch:
        counts = False
    if loop is None or (lap.asked and loop.shape is not shape):
        if not counts:
            return
        scope.end_loop()
        loop = scope.loop = Loop(around, shape, since, now)
    kind = _kind(step, lap, verdict, loop)
    if fails := lap.outcome in ERRORS:
        scope.memory.note_failure(lap)
    # A second pass over the same items or places is no loop, unless they fail.
    name = hash((lap.name, step.agent))
    loop.include(
        lap.call if lap.was_exact and not fails else name,
        lap.result if lap.was_known and not fails else name,
    )
    by_tool = lap.asked and not loop.reruns
    loop.note_member((step.agent, lap.name) if by_tool else (child.agent, child.name), step)
    if not counts:
        return
    loop.batch = child.batch
    if lap.asked:
        loop.counted_turn = loop.model_calls
    if child is not step:
        of(child).countable = False
    if lap.reply:
        loop.shape = shape
    add_repeat(loop, kind, now)


def _kind(step: Tracked, lap: Lap, verdict: Verdict, loop: Loop) -> Kind:
    if may_repeat(step):
        return Kind.ALLOWED
    if lap.reply:  # the frameworks wait out a provider's errors
        return Kind.WAITING if lap.failed else Kind.SAME
    if verdict is FRUITLESS:
        return Kind.FRUITLESS
    if lap.outcome is Outcome.WAITING or (lap.outcome not in ERRORS and WAITS.search(lap.name)):
        return Kind.WAITING
    if may_say_wait(lap.text or "", presumed=loop.is_foreign):
        return Kind.FOREIGN
    if lap.outcome in ERRORS:
        return Kind.FAILING if lap.outcome is Outcome.ERROR else Kind.TRANSIENT
    return Kind.SAME


def may_repeat(step: Tracked) -> bool:
    names = step.run.host.settings.may_repeat
    return bool(names) and any(each.name in names or each.agent in names for each in step.lineage())


def add_repeat(loop: Loop, kind: Kind, now: float) -> None:
    run = loop.scope.run
    loop.add(kind, now)
    if loop.count < LAPS:
        return
    whole = of(run)
    whole.latest = loop
    if whole.allowance is not None:
        whole.allowance.spare = SPARE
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

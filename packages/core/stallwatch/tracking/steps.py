"""Steps, the run at their root, and their declared waits: all that the program's threads do.

Nothing here takes a lock, does I/O or grows with the size of the program's state. Steps only
stamp times and set `Run.due`; the watchdog thread reads them and draws the conclusions.
"""

from __future__ import annotations

import itertools
from asyncio import Task, _get_running_loop, current_task
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context, ContextVar, Token, copy_context
from math import inf
from sys import modules
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar

from stallwatch.cpython.threads import current_greenlet, real_ident
from stallwatch.model import ids
from stallwatch.model.errors import Interrupted, StallError, StepTimeout
from stallwatch.model.guard import fault, guarded
from stallwatch.model.settings import Settings
from stallwatch.tracking import repeats
from stallwatch.tracking.calls import Call, Framework
from stallwatch.tracking.io import Activity
from stallwatch.tracking.repeats.loops import Loop
from stallwatch.tracking.repeats.notes import note_for
from stallwatch.tracking.repeats.scopes import Repeats
from stallwatch.tracking.stoppable import Job, Stoppable, land
from stallwatch.tracking.usage import Usage

T = TypeVar("T")

CONFIRM_AFTER = 0.2  # in a healthy exchange, one side starts to wait before the other has woken
HISTORY = 32  # finished steps that a run remembers, for an incident's timeline

CURRENT: ContextVar[Step | None] = ContextVar("stallwatch_step", default=None)
SUBMITTER: ContextVar[Step | None] = ContextVar("stallwatch_submitter", default=None)  # of a job

_NOWHERE: frozenset[str] = frozenset()
_serials = itertools.count(1)


class Host(Protocol):
    """The engine, as a run sees it."""

    settings: Settings
    clock: Callable[[], float]
    settle: float
    shortest_limit: float
    token: str
    owner: Any  # the `Watchdog`
    on_step_end: Callable[[Step, float], None] | None  # called on the step's own thread
    around_tool: Callable[[Step, bool], Job] | None  # gives a tool's first job, awaited or not

    def admit(self, run: Run) -> None: ...
    def release(self, run: Run) -> None: ...
    def look_by(self, when: float) -> None: ...


class OpenCase(Protocol):
    """An open incident, as a detector sees it."""

    kind: str

    @property
    def priority(self) -> int: ...
    @property
    def is_warning(self) -> bool: ...


def current() -> Step | None:
    """The innermost open step of the calling code, or None outside a watched run."""
    step = CURRENT.get()
    # A background task can outlive the step that started it. One that was stopped stays current,
    # so that what is left of it is stopped at its next hook. A pool's job may be serving others.
    while step is not None and step.closed and (not step.stopped or has_submitted(step)):
        step = step.parent
    return step


def has_submitted(step: Step) -> bool:
    """Whether the calling code is a pool's job that came from this step, or from inside it."""
    return (submitter := SUBMITTER.get()) is not None and step in submitter.lineage()


class Step(Stoppable):
    """One piece of work. Use it once: in a `with`, through `call`, or with `open` and `close`."""

    __slots__ = (
        "_token",
        "agent",
        "alive",
        "batch",
        "case",
        "closed",
        "context",
        "depth",
        "excused",
        "failed",
        "greenlet",
        "input",
        "io",
        "kind",
        "name",
        "origin",
        "output",
        "parent",
        "parked",
        "pauses",
        "repeats",
        "run",
        "started",
        "task",
        "thread",
    )  # fmt: skip

    _token: Token[Step | None]
    started: float
    alive: float  # the last sign of life

    # For an adapter's subclass to change.
    compared = True  # it counts in its parent's laps
    detached = False  # its parent set it off, but doesn't wait for it

    def __init__(
        self,
        name: str,
        parent: Step,
        kind: str = "step",
        agent: str | None = None,
        input: object = None,
    ) -> None:
        self.name = name
        self.parent: Step | None = parent
        self.run: Run = parent.run
        self.depth: int = parent.depth + 1
        self.kind = kind  # "model" and "tool" have a meaning to the core; others are labels
        self.agent: str | None = agent or parent.agent
        self.input = input  # for its fingerprint and for a fallback; dropped at the close
        self.output: object = None
        self.failed = False  # set it where a framework returns an error as a result
        self.batch: object = None  # siblings with an equal batch run side by side, not in laps
        self.origin: Call | None = None  # the framework's call that this step stands for
        self.io: Activity | None = None
        self.closed = self.armed = self.parked = False
        self.thread: int | None = None
        self.greenlet: Any = None  # on that thread, if the program has any
        self.task: Task[Any] | None = None
        self.context: Context | None = None
        self.pauses = 0
        self.excused = -inf
        self.repeats: Repeats | None = None
        self.job = self.recovery = None
        self.case: OpenCase | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def step(
        self, name: str, *, agent: str | None = None, input: object = None, kind: str = "step"
    ) -> Step:
        """A child of this step."""
        return Step(name, self, kind, agent, input)

    @property
    def own_agent(self) -> str | None:
        """The agent, if it comes in with this step rather than with one around it."""
        return self.agent if self.parent is not None and self.agent != self.parent.agent else None

    @property
    def reported(self) -> bool:
        """Whether an incident is open on it. A warning doesn't count, since a page may follow."""
        return (case := self.case) is not None and not case.is_warning

    @property
    def own_names(self) -> tuple[str, ...]:
        return (self.name, agent) if (agent := self.own_agent) else (self.name,)

    def lineage(self) -> Iterator[Step]:
        """This step, its parent, and so on up to the run."""
        step: Step | None = self
        while step is not None:
            yield step
            step = step.parent

    def origins(self) -> Iterator[Call]:
        """The frameworks' calls that this step is in, innermost first."""
        return (origin for step in self.lineage() if (origin := step.origin) is not None)

    def frameworks(self) -> Iterator[Framework]:
        return (origin.framework for origin in self.origins() if origin.framework is not None)

    @property
    def error_type(self) -> type[StallError]:
        """What this step raises when it is aborted."""
        kinds = (each.error_type for each in self.frameworks())
        return next((kind for kind in kinds if kind is not StallError), StallError)

    def ancestry(self) -> Iterator[Step]:
        """`lineage`, and on through the runs of this watchdog that this run is inside."""
        step: Step | None = self
        while step is not None and step.run.host is self.run.host:
            yield from step.lineage()
            step = step.run.outer

    def open(self) -> Self:
        """Start watching this step. Raises if the work around it is being stopped."""
        run, parent = self.run, self.parent
        if parent is not None and (parent.recovery or run.recovery):
            for around in (parent.recovery, run.recovery):
                if around and (around.stop or around.barred) and (error := around.refusal(self)):
                    raise error
        self.started = self.alive = now = run.clock()
        run.steps[self] = None
        if now + run.settle < run.due:
            run.look_by(now + run.settle)
        if self.input is not None and self.compared:
            try:
                repeats.note_start(self)
            except Exception as problem:
                fault("comparing steps", problem)
        if run.usage is not None:
            with guarded("counting a call"):
                run.usage.note_start(self)
        return self

    def close(self, error: BaseException | None = None) -> None:
        """Stop watching. A finished step is progress, also when it failed."""
        if self.closed:
            return
        self.closed = True
        run, parent = self.run, self.parent
        now = run.clock()
        run.steps.pop(self, None)
        if error is not None:
            self.failed = not any(isinstance(error, f.control_flow) for f in self.frameworks())
            self.output = (type(error).__name__, error.args)
            if self.io is not None:
                with guarded("noting a failed request"):
                    self.io.failed(error)
        if (origin := self.origin) is not None:
            try:
                origin.on_end(self)
                if origin.tokens:
                    self.count_tokens(origin.tokens)
            except Exception as problem:
                fault("closing a step", problem)
        if (on_step_end := run.host.on_step_end) is not None:
            try:
                on_step_end(self, now)
            except Exception as problem:
                fault("noting the end of a step", problem)
        if parent is not None:
            parent.alive = now
            run.completed += 1
            family = (id(parent), self.batch)
            run.history.append((self.name, self.agent, self.started, now, self.failed, family))
            if not run.completed % HISTORY:
                del run.history[:-HISTORY]
            try:
                if self.compared:
                    repeats.note_finish(self, parent, now)
                if run.usage is not None:
                    run.usage.note_finish(self, now)
            except Exception as problem:
                fault("comparing steps", problem)
            if self.repeats is not None:
                repeats.note_close(self, self.repeats)
            if not (run.repeats and run.repeats.loops and repeats.is_idling(parent, now)):
                run.moved = run.progressed = now
            if run.awaited:
                run.note_answer(self, now)
            if now + run.settle < run.due:
                run.look_by(now + run.settle)
            if not run.steps and not run.closed:  # a forked child's copy, which nothing will close
                run.due, run.inherited = inf, True
                run.host.release(run)
        self.input = self.output = self.job = self.context = self.task = self.greenlet = None
        self.io = None
        # What is left of a stopped step still raises its framework's error.
        if self.recovery is None or self.recovery.stop is None:
            self.origin = None

    def forget(self) -> None:
        """Stop watching, and leave no trace: no progress, no lap and no history."""
        self.closed = True
        run = self.run
        run.steps.pop(self, None)
        if self.parent is not None:
            self.parent.alive = now = run.clock()
            run.look_by(now + run.settle)

    def bind(self) -> Token[Step | None]:
        """Make this the current step, run by the calling thread or task."""
        self.thread = real_ident()
        if "greenlet" in modules:
            self.greenlet = current_greenlet()
        loop = _get_running_loop()
        self.task = None if loop is None else current_task(loop)
        token = CURRENT.set(self)
        self.context = copy_context()
        return token

    def __enter__(self) -> Self:
        self.open()
        self._token = self.bind()
        self.armed = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            self.armed = False
            if self.recovery is not None:
                land()
        except (StepTimeout, Interrupted) as late:
            error = late
        try:
            if self.recovery is not None:
                self.recovery.after_attempt(self, error, awaited=False)
        finally:
            self._leave(error)

    def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run `fn` as this step, in place. Recovery can run it again or replace its result."""
        self.job = job = (fn, args, kwargs)
        self.open()
        self._token = self.bind()
        try:
            if self.kind == "tool" and (around := self.run.host.around_tool) is not None:
                job = around(self, False)
            result: T = self.attempt(job)
        except BaseException as error:
            self._leave(error)
            raise
        return self._finish(result)

    async def acall(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        """`call` for a function whose result is awaited."""
        self.job = job = (fn, args, kwargs)
        self.open()
        self._token = self.bind()
        try:
            if self.kind == "tool" and (around := self.run.host.around_tool) is not None:
                job = around(self, True)
            result: T = await self.aattempt(job)
        except BaseException as error:
            self._leave(error)
            raise
        return self._finish(result)

    def _finish(self, result: T) -> T:
        if self.output is None:
            self.output = result
        if self.origin is not None:
            try:
                self.origin.on_result(self, result)
            except Exception as problem:
                fault("reading a step's result", problem)
        self._leave(None)
        return result

    def _leave(self, error: BaseException | None) -> None:
        try:  # noqa: SIM105
            CURRENT.reset(self._token)
        except ValueError:
            pass  # a generator or coroutine that is being finalised from another context
        self.close(error)

    def note_life(self) -> None:
        """A sign of life, from code that must not raise."""
        self.alive = self.run.clock()

    def heartbeat(self) -> None:
        """A sign of life. Raises if this step is being stopped."""
        if self.recovery is not None and (error := self.stop_error(new_work=True)):
            raise error
        self.alive = self.run.clock()

    def progress(self) -> None:
        """Real work got done, so this lap is unlike any other."""
        self.heartbeat()
        repeats.note_progress(self)
        self.run.moved = self.run.progressed = self.alive

    def streamed(self, text: str | None = None) -> None:
        """Content has arrived. Give its text, if at hand: blanks and repetition are no progress."""
        if text is not None and (not text or text.isspace()):
            return repeats.note_blank(self, text)
        run = self.run
        self.alive = now = run.clock()
        if text is not None and not repeats.note_text(self, text, now):
            return
        if not (run.repeats and run.repeats.loops and repeats.is_idling(self, now)):
            run.moved = run.progressed = now

    def count_tokens(self, tokens: int) -> None:
        """This model call has used so many tokens, in and out."""
        repeats.note_tokens(self, tokens)
        if self.run.usage is not None:
            self.run.usage.note_tokens(self, tokens)

    def note(self) -> str | None:
        """What to tell the model in this call, if it is in a loop and the policy is "recover"."""
        return note_for(self)

    def excuse(self, seconds: float = 0.0) -> None:
        """This step is meant to be quiet for so long. Its clocks and the run's start after that."""
        self.excused = max(self.excused, self.run.clock() + seconds)

    def end_excuse(self, until: float) -> None:
        """Take back what is left of the excuse that lasts until then, if none has outlasted it."""
        if self.excused == until:
            self.excused = min(until, self.run.clock())
            self.run.look_by(self.excused + self.run.settle)

    def fanning_out(self) -> AbstractContextManager[None]:
        """The children that finish inside the block are members of a batch, and so no repeats."""
        return repeats.fanning_out(self)

    @contextmanager
    def paused(self, *, human: bool = False) -> Iterator[None]:
        """This step is meant to be quiet for as long as the block takes."""
        run = self.run
        self.pauses += 1
        if human:
            run.humans[key := object()] = self, (now := run.clock())
            if run.usage is not None:
                run.usage.note_people(True, now)
            if (limit := run.host.settings.human_limit) is not None:
                run.look_by(now + min(limit, run.settle))
        try:
            yield
        finally:
            self.excuse()
            run.moved = self.excused
            self.pauses -= 1
            if human:
                del run.humans[key]
                repeats.note_progress(self)  # a person who repeats an answer is no livelock
                if run.usage is not None:
                    run.usage.note_people(bool(run.humans), run.clock())
                run.progressed = self.excused
            run.look_by(self.excused + run.settle)


class Run(Step):
    """One call by the user: the root of a tree of steps. Made by `Watchdog.run`."""

    __slots__ = (
        "__weakref__",
        "_id",
        "_serial",
        "awaited",
        "blocked_in",
        "cases",
        "clock",
        "completed",
        "dead_ends",
        "deadline",
        "due",
        "elsewhere",
        "history",
        "host",
        "humans",
        "ids",
        "inherited",
        "moved",
        "outer",
        "progressed",
        "queue_depth",
        "settle",
        "steps",
        "usage",
        "waits",
    )  # fmt: skip

    def __init__(self, host: Host, name: str, id: str | None) -> None:
        self.depth, self.agent = -1, None
        Step.__init__(self, name, self, "run")  # by name, as `super` is slow before 3.12
        self.parent = None
        self._id, self._serial = id, next(_serials)
        self.host = host
        self.clock = host.clock
        self.settle = host.settle
        self.steps: dict[Step, None] = {}  # the open ones, this run too, oldest first
        # Name, agent, start, end, whether it failed, and what its siblings have in common.
        self.history: list[tuple[str, str | None, float, float, bool, object]] = []
        self.completed = 0
        self.humans: dict[object, tuple[Step, float]] = {}  # who waits for a person, since when
        self.usage = None if (caps := host.settings.caps) is None else Usage(caps)
        self.moved = -inf  # where `stall_after` counts from
        self.progressed = -inf  # the last real progress
        self.due = inf  # when the watchdog should look next
        self.deadline = inf  # from when that look can't be put off, as a limit may have passed
        self.waits: dict[Wait, None] = {}
        self.awaited: dict[str, float] = {}  # a name waited on -> when such a step last finished
        self.cases: tuple[OpenCase, ...] = ()
        self.outer: Step | None = None  # the step of another run that this one runs inside
        self.inherited = False  # from the parent process, by a fork
        self.elsewhere: frozenset[str] = _NOWHERE  # names open in other processes of this run

        # What an adapter may add.
        self.ids: Mapping[str, object] = {}  # those that find its conversation again
        self.queue_depth: Callable[[], int] | None = None
        self.dead_ends: tuple[tuple[str, list[str], list[str]], ...] = ()
        self.blocked_in: dict[Call, Step] = {}  # calls that can explain a wait, and who waits

    @property
    def run(self) -> Run:
        """Not stored, since a cycle would leave every finished run to the garbage collector."""
        return self

    @run.setter
    def run(self, itself: Run) -> None:
        pass

    @property
    def id(self) -> str:
        """The user's own id, or one that no other run in any process has."""
        return self._id or f"{self.host.token}-{self._serial}"

    @property
    def shared(self) -> bool:
        """Whether the user chose the id, so that other processes may have the same run open."""
        return self._id is not None

    def step(
        self, name: str, *, agent: str | None = None, input: object = None, kind: str = "step"
    ) -> Step:
        """A step of this run, inside the caller's current step if that is of this run too."""
        parent = CURRENT.get()
        if parent is None or parent.run is not self or (parent.closed and not parent.stopping):
            parent = self
        return Step(name, parent, kind, agent, input)

    def open(self) -> Self:
        if (outer := current()) is not None and not outer.run.inherited:
            outer.heartbeat()
            outer.pauses += 1  # this run is watched itself
            self.outer = outer
        if (trace := ids.trace_id()) is not None:
            self.ids = {**self.ids, "trace_id": trace}
        host = self.host
        self.started = self.alive = self.moved = now = self.clock()
        self.due, self.deadline = now + self.settle, now + host.shortest_limit
        self.steps[self] = None
        if self.usage is not None:
            with guarded("counting a call"):
                self.usage.note_start(self)
        host.admit(self)
        host.look_by(self.due)
        return self

    def close(self, error: BaseException | None = None) -> None:
        if not self.closed:
            Step.close(self, error)
            if (outer := self.outer) is not None:
                outer.excuse()
                outer.pauses -= 1
                outer.run.look_by(outer.excused + outer.run.settle)
            self.host.release(self)

    def known_by(self, steps: Iterable[Step]) -> dict[str, str]:
        """The run's ids, and those of the calls that these steps of it are in."""
        found = dict(self.ids)
        for step in steps:
            if (origin := step.origin) is not None and origin.ids:
                found = {**origin.ids, **found}
        return ids.shown(found)

    def look_by(self, when: float) -> None:
        """Have the watchdog look at this run no later than then."""
        if when < self.due:
            self.due = when
            self.host.look_by(when)
        if self.inherited and len(self.steps) > 0:
            self.inherited = False
            self.host.admit(self)

    def look_soon(self, now: float) -> None:
        """`look_by`, for a look that is not put off under load."""
        self.deadline = now
        self.look_by(now)

    @property
    def paged(self) -> bool:
        """Whether it has an open incident that is more than a warning."""
        return not all(case.is_warning for case in self.cases)

    @property
    def loops(self) -> list[Loop]:
        return list(self.repeats.loops) if self.repeats and self.repeats.loops else []

    @property
    def may_have_findings(self) -> bool:
        """Whether it has noted what a detector must see, even if the run is over by then."""
        looped = self.repeats is not None and self.repeats.latest is not None
        return looped or bool(self.dead_ends or (self.usage and self.usage.passed))

    @property
    def ending(self) -> str:
        return "The run failed." if self.failed else "The run has finished."

    def discount(self, seconds: float, now: float) -> None:
        """So many seconds have passed in which the program was not allowed to run."""
        if not self.paged:  # a time that moves on would pass for work that has resumed
            self.moved = min(self.moved + seconds, now)
        for wait in list(self.waits):
            wait.since = min(wait.since + seconds, now)
        for step in [step for step in list(self.steps) if not step.reported]:
            step.alive = min(step.alive + seconds, now)
            step.started = min(step.started + seconds, now)
            repeats.discount(step, seconds, now)
            if step.excused < now:
                step.excused = min(step.excused + seconds, now)

    def leave_to_parent(self) -> None:
        """In a forked child: the steps that are open go on only in the parent process."""
        for step in self.steps:
            step.parked = True
        self.steps.clear()
        self.waits.clear()
        self.cases, self.repeats = (), None
        self.due, self.inherited = inf, True

    def note_answer(self, step: Step, now: float) -> None:
        for name in (step.name, step.agent):
            if name in self.awaited:
                self.awaited[name] = now

    def dead_end(self, join: str, arrived: list[str], missing: list[str]) -> None:
        """Report a step that never ran because its join got only some of its inputs."""
        if (join, arrived, missing) not in self.dead_ends:
            self.dead_ends += ((join, arrived, missing),)
            self.look_soon(-inf)


class Wait:
    """A step's declared wait on other steps or agents of its run. A context manager."""

    __slots__ = ("any", "names", "since", "step", "timed")

    since: float

    def __init__(self, step: Step, names: tuple[str, ...], any: bool, timed: bool) -> None:
        self.step, self.names, self.any, self.timed = step, names, any, timed

    def __enter__(self) -> None:
        run = self.step.run
        self.step.heartbeat()
        self.since = self.step.alive
        run.waits[self] = None
        for name in self.names:
            run.awaited[name] = self.since
        run.look_by(self.since + CONFIRM_AFTER)

    def __exit__(self, *error: object) -> None:
        run = self.step.run
        self.step.alive = run.clock()
        run.waits.pop(self, None)
        if not run.waits:
            run.awaited.clear()

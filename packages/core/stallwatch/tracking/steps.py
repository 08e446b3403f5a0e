"""Steps: all that happens on the program's own threads.

Nothing here takes a lock, does I/O or grows with the size of the program's state. Steps only
stamp times and set `Run.due`; the watchdog thread reads them and draws the conclusions.

An interrupt may be sent to a step only while `armed` is true. The sender tests that and sends
without letting go of the GIL, and a step that has disarmed calls `_land`, so an interrupt always
surfaces inside the step that it was meant for.
"""

from __future__ import annotations

from asyncio import Task, _get_running_loop, current_task
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, Token, copy_context
from math import inf
from threading import get_ident
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from stallwatch.model.errors import Interrupted
from stallwatch.model.guard import fault, guarded
from stallwatch.tracking import laps
from stallwatch.tracking.echo import Echo
from stallwatch.tracking.fingerprint import unique

if TYPE_CHECKING:
    from stallwatch.engine.cases import Case
    from stallwatch.recovery.orders import Job, Order
    from stallwatch.tracking.runs import Run
    from stallwatch.tracking.waits import Activity

T = TypeVar("T")

HISTORY = 32  # finished steps that a run remembers, for an incident's timeline

# Exceptions that a framework raises to hand over or to pause, and that are no failures.
CONTROL_FLOW: set[type[BaseException]] = set()

CURRENT: ContextVar[Step | None] = ContextVar("stallwatch_step", default=None)


def current() -> Step | None:
    """The innermost open step of the calling code, or None outside a watched run."""
    step = CURRENT.get()
    # A background task can outlive the step that started it. One that was stopped stays current,
    # so that what is left of it is stopped at its next hook.
    while step is not None and step.closed and not (step.order and step.order.fired):
        step = step.parent
    return step


def _land() -> None:
    """Entering any Python function raises an interrupt that is pending on this thread."""


class Step:
    """One piece of work. Use it once: in a `with`, through `call`, or with `open` and `close`."""

    __slots__ = (
        "_token",
        "adopt",
        "agent",
        "alive",
        "armed",
        "attempts",
        "batch",
        "case",
        "closed",
        "context",
        "depth",
        "digest",
        "echo",
        "erred",
        "excused",
        "failed",
        "fanning",
        "inner",
        "input",
        "io",
        "job",
        "kind",
        "laps",
        "name",
        "noted",
        "notes",
        "order",
        "output",
        "parent",
        "parked",
        "pauses",
        "probed",
        "probed_for",
        "rejoin",
        "replaced",
        "retryable",
        "review",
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
        self.adopt: Callable[[Any], Any] | None = None  # a fallback's value -> this step's result
        self.review: Callable[[Any], object] | None = None  # sees the result before the close
        # Does the pool job around this step again, with the given call in the step's place. It
        # lets a stand-in take over from an abandoned thread whose job is more than the step.
        self.rejoin: Callable[[Callable[[], Any]], Any] | None = None
        self.notes: Any = None  # the adapter's own
        self.io: Activity | None = None
        self.closed = self.armed = self.parked = self.replaced = self.erred = self.noted = False
        self.retryable = True
        self.thread: int | None = None
        self.task: Task[Any] | None = None
        self.context: Context | None = None
        self.pauses = self.fanning = self.attempts = self.digest = 0
        self.excused = self.probed = self.probed_for = -inf
        self.inner: str | None = None  # the last tool that it called
        self.laps: laps.Laps | None = None
        self.echo: Echo | None = None
        self.job: Job | None = None
        self.order: Order | None = None
        self.case: Case | None = None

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

    def lineage(self) -> Iterator[Step]:
        """This step, its parent, and so on up to the run."""
        step: Step | None = self
        while step is not None:
            yield step
            step = step.parent

    def ancestry(self) -> Iterator[Step]:
        """`lineage`, and on through the runs of this watchdog that this run is inside."""
        step: Step | None = self
        while step is not None and step.run.watchdog is self.run.watchdog:
            yield from step.lineage()
            step = step.run.outer

    def open(self) -> Self:
        """Start watching this step. Raises if the work around it is being stopped."""
        run, parent = self.run, self.parent
        if parent is not None and (order := parent.order or run.order) and order.fired:
            raise order.error(self)
        self.started = self.alive = now = run.clock()
        run.steps[self] = None
        if now + run.settle < run.due:
            run.look_by(now + run.settle)
        if run.policies is not None:
            run.policies.note_start(self)
        if self.input is not None:
            try:
                laps.note_start(self)
            except Exception as problem:
                fault("comparing laps", problem)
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
            self.failed = not isinstance(error, tuple(CONTROL_FLOW))
            self.output = (type(error).__name__, error.args)
            if self.io is not None:
                with guarded("noting a failed request"):
                    self.io.failed(error)
        if parent is not None:
            parent.alive = now
            if self.failed or self.erred:
                parent.erred = True
            run.completed += 1
            family = (id(parent), self.batch)
            run.history.append((self.name, self.agent, self.started, now, self.failed, family))
            if len(run.history) > 2 * HISTORY:
                del run.history[:HISTORY]
            try:
                if self.compared:
                    laps.note_finish(self, parent, now)
            except Exception as problem:
                fault("comparing laps", problem)
            if not run.loops or not laps.is_idling(self):
                run.moved = run.progressed = now
            if run.awaited:
                run.note_answer(self, now)
            if now + run.settle < run.due:
                run.look_by(now + run.settle)
            if not run.steps and not run.closed:  # a forked child's copy, which nothing will close
                run.due, run.inherited = inf, True
                run.watchdog.release(run)
        self.input = self.output = self.job = self.context = self.task = self.adopt = None
        self.laps = self.echo = self.io = self.review = self.rejoin = None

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
        self.thread = get_ident()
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
            if self.order is not None:
                _land()
        except Interrupted as late:
            error = late
        try:
            if self.order is not None and self.order.applies(self, error):
                raise self.order.error(self) from None
        finally:
            self._leave(error)

    def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run `fn` as this step, in place. Recovery can run it again or replace its result."""
        self.job = job = (fn, args, kwargs)
        self.open()
        self._token = self.bind()
        try:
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
            result: T = await self.aattempt(job)
        except BaseException as error:
            self._leave(error)
            raise
        return self._finish(result)

    def attempt(self, job: Job) -> Any:
        """Run a job inside this step, and then whatever recovery puts in its place."""
        while True:
            fn, args, kwargs = job
            try:
                try:
                    self.armed = True
                    result = fn(*args, **kwargs)
                finally:
                    self.armed = False
                    if self.order is not None:
                        _land()
            except BaseException as error:
                if (order := self.order) is None or not order.applies(self, error):
                    raise
            else:
                if (order := self.order) is None or not order.applies(self, None):
                    return result
            job = order.next_job(self, awaited=False)

    async def aattempt(self, job: Job) -> Any:
        while True:
            fn, args, kwargs = job
            try:
                try:
                    self.armed = True
                    result = await fn(*args, **kwargs)
                finally:
                    self.armed = False
                    if self.order is not None:
                        _land()
            except BaseException as error:
                if (order := self.order) is None or not order.applies(self, error):
                    raise
            else:
                if (order := self.order) is None or not order.applies(self, None):
                    return result
            job = order.next_job(self, awaited=True)

    def _finish(self, result: T) -> T:
        if self.output is None:
            self.output = result
        if self.review is not None:
            with guarded("reading a step's result"):
                self.review(result)
        self._leave(None)
        return result

    def _leave(self, error: BaseException | None) -> None:
        try:  # noqa: SIM105
            CURRENT.reset(self._token)
        except ValueError:
            pass  # a generator or coroutine that is being finalised from another context
        self.close(error)

    def heartbeat(self) -> None:
        """A sign of life. Raises if this step is being stopped."""
        if (order := self.order) is not None and order.fired:
            raise order.error(self)
        self.alive = self.run.clock()

    def progress(self) -> None:
        """Real work got done, so this lap is unlike any other."""
        self.heartbeat()
        self.digest += unique()
        self.laps = None
        self.run.moved = self.run.progressed = self.alive

    def streamed(self, text: str = "") -> None:
        """New content has arrived. Give its text, if at hand, to have repetition noticed."""
        run = self.run
        self.alive = now = run.clock()
        if text:
            if self.echo is None:
                self.echo = Echo()
            if repeats := self.echo.feed(text):
                laps.note_echo(self, repeats)
        if not run.loops or not laps.is_idling(self):
            run.moved = run.progressed = now

    def excuse(self, seconds: float = 0.0) -> None:
        """This step is meant to be quiet for so long. Its clocks and the run's start after that."""
        self.excused = max(self.excused, self.run.clock() + seconds)

    @contextmanager
    def fanning_out(self) -> Iterator[None]:
        """The children that finish inside the block are members of a batch, and so no laps."""
        self.fanning += 1
        try:
            yield
        finally:
            self.fanning -= 1

    @contextmanager
    def paused(self, *, human: bool = False) -> Iterator[None]:
        """This step is meant to be quiet for as long as the block takes."""
        run = self.run
        self.pauses += 1
        run.humans += human
        try:
            yield
        finally:
            self.excuse()
            run.moved = self.excused
            self.pauses -= 1
            run.humans -= human
            if human:
                self.digest += unique()  # a person who repeats an answer is no livelock
                run.progressed = self.excused
            run.look_by(self.excused + run.settle)

"""An order to stop a step, and the half of recovery that runs on the step's own thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import weakref
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, Protocol

from stallwatch.model.errors import Interrupted
from stallwatch.model.incident import Incident
from stallwatch.tracking.fingerprint import State
from stallwatch.tracking.steps import Job, Run, Step
from stallwatch.tracking.tree import label

# How many times we have cancelled a task, and how many cancellations it had from others before.
_cancelled: weakref.WeakKeyDictionary[asyncio.Task[Any], tuple[int, int]] = (
    weakref.WeakKeyDictionary()
)


class Case(Protocol):
    """An open incident, as recovery sees it."""

    incident: Incident
    run: Run | None
    orders: list[Order]

    def note(self, action: str) -> None: ...
    def retract(self, action: str) -> None: ...
    def escalate(self, why: str) -> None: ...


class Order:
    """Stop `target` and all inside it; then "retry" it, use a "fallback", or "abort" the run.

    A step that finishes before anything has struck it keeps its result. Once struck, whatever it
    returns is dropped: a cut stream or a killed child can look like a clean end.
    """

    def __init__(
        self,
        case: Case,
        plan: str,
        target: Step,
        culprit: Step,
        fallback: Callable[[Incident, Any], Any] | None = None,
    ) -> None:
        self.case, self.plan, self.fallback = case, plan, fallback
        self.target, self.culprit = target, culprit
        self.fired = plan == "abort"  # from then on, nothing new starts inside the target
        self.withdrawn = False
        self.stranded = False  # its target was lost with a thread, so only an abort is left
        self.members: dict[Step, None] = {}
        self.struck: set[Step] = set()
        self.restarted: float | None = None
        case.orders.append(self)

    def is_done(self) -> bool:
        """Whether the target has ended, or its new attempt is getting somewhere."""
        target, since = self.target, self.restarted
        if target.closed or target.run.closed:
            return True
        stuck_again = target.case is not None or target.order is not None
        return since is not None and not stuck_again and min(target.alive, target.run.moved) > since

    def strike(self, step: Step) -> None:
        self.struck.update(step.lineage())
        self.fired = True

    def cancel(self, step: Step) -> bool:
        """On the step's loop, where it can't be running at the same time."""
        if step.order is self and step.armed and (task := step.task) is not None:
            count, before = _cancelled.get(task, (0, task.cancelling()))
            _cancelled[task] = count + 1, before
            self.strike(step)
            return task.cancel()
        return False

    def applies(self, step: Step, error: BaseException | None) -> bool:
        """Whether this order decides how an attempt ends, rather than its own result or error."""
        if (task := step.task) is not None:
            count, before = _cancelled.pop(task, (0, 0))
            for _ in range(count):
                task.uncancel()
            if isinstance(error, asyncio.CancelledError) and task.cancelling() > before:
                return False  # somebody else cancelled it too
        if isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
            return False
        return step in self.struck or (self.plan == "abort" and error is not None)

    def error(self, step: Step) -> BaseException:
        """What to raise out of a step that ends here."""
        self.strike(step)
        return step.error_type(self.case.incident) if self.plan == "abort" else Interrupted()

    def next_job(self, step: Step, *, awaited: bool) -> Job:
        """What runs in place of the attempt that was stopped. Raises if nothing does."""
        if self.plan == "abort" or step is not self.target or step.closed or step.job is None:
            raise self.error(step)
        job = self.successor(step, awaited=awaited)
        self.restart(step)
        return job

    def successor(self, step: Step, *, awaited: bool) -> Job:
        if self.fallback is None and step.job is not None:
            return step.job
        given = step.input.value if isinstance(step.input, State) else step.input
        arguments = (
            self.fallback,
            self.case.incident,
            given,
            step.origin and step.origin.from_fallback,
        )
        return (_afall_back if awaited else _fall_back), arguments, {}

    def restart(self, step: Step) -> None:
        run = step.run
        name = label(step.name, step.agent)
        self.case.note(
            f"retried {name}" if self.plan == "retry" else f"replaced {name} by its fallback"
        )
        self.target = step
        self.restarted = step.alive = run.moved = run.clock()
        step.attempts += 1
        step.replaced = self.plan == "fallback"
        step.io = step.echo = step.laps = step.case = None
        if step.order is self:  # an abort may have taken its place
            step.order = None
        run.look_by(self.restarted + run.settle)


def _fall_back(fallback: Any, incident: Incident, given: object, adopt: Any) -> Any:
    value = fallback(incident, given)
    if inspect.isawaitable(value):
        value = _run_to_end(value)
    return adopt(value) if adopt else value


def _run_to_end(awaitable: Any) -> Any:
    async def wait() -> Any:
        return await awaitable

    if asyncio._get_running_loop() is None:
        return asyncio.run(wait())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # a sync step on a loop's thread
        return pool.submit(copy_context().run, asyncio.run, wait()).result()


async def _afall_back(fallback: Any, incident: Incident, given: object, adopt: Any) -> Any:
    if inspect.iscoroutinefunction(fallback):
        value = fallback(incident, given)
    else:
        value = await asyncio.to_thread(fallback, incident, given)
    value = await value if inspect.isawaitable(value) else value
    value = adopt(value) if adopt else value
    return await value if inspect.isawaitable(value) else value

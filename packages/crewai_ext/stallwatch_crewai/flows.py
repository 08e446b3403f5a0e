"""Flows and their methods, as steps."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from crewai.flow.async_feedback import HumanFeedbackPending

from stallwatch import Step
from stallwatch.adapter import current, guarded
from stallwatch_crewai.names import flow_name
from stallwatch_crewai.private import condition_events, seams
from stallwatch_crewai.rejoin import redoable
from stallwatch_crewai.runs import kickoff_step
from stallwatch_crewai.shells import as_scope, as_step, is_at_work, work_of
from stallwatch_crewai.values import MethodInput

# How many methods led to this point. Listeners inherit it, so parallel siblings have the same.
_generation: ContextVar[int] = ContextVar("stallwatch_flow_generation", default=0)


def _is_internal(flow: Any) -> bool:
    """An agent's executor is a flow too, and so are the memory's routines."""
    return bool(getattr(flow, "is_crewai_internal", type(flow).__module__.startswith("crewai.")))


def flow_step(flow: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Step | None:
    if _is_internal(flow):
        step = current()
        if step and (work := work_of(step)) and work.owner is getattr(flow, "agent", None):
            step.laps = None  # the agent starts over, after an error, a guardrail or feedback
        return None
    if is_at_work(flow) or flow.stream:  # a stream's own thread or task kicks off again
        return None
    return kickoff_step(flow, flow_name(flow), "flow", inputs)


def resume_step(flow: Any, *args: Any, **kwargs: Any) -> Step | None:
    return None if is_at_work(flow) else kickoff_step(flow, flow_name(flow), "flow", None)


def wrap_flow(begin: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """For the async entry points, which the sync ones go through."""

    async def run(flow: Any, *args: Any, **kwargs: Any) -> Any:
        result = await original(flow, *args, **kwargs)
        if is_at_work(flow) and not isinstance(result, HumanFeedbackPending):
            with guarded("looking for joins that never fired"):
                _note_unfired_joins(flow, current())
        return result

    return as_scope(begin, run)


def _note_unfired_joins(flow: Any, step: Any) -> None:
    feature = "finding dead ends"
    pending = seams.read(flow, "_pending_events", feature)
    if not pending or (events_of := condition_events()) is None:
        return
    for key, seen in pending.items():
        prefix, _, name = key.rpartition(":")  # "start:name" for a start method's condition
        condition_of = seams.read(flow, f"_{prefix or 'listen'}_condition", feature)
        if condition_of and name not in step.notes.started:
            needed = set(events_of(condition_of(name)))
            if needed & seen:
                step.run.dead_end(name, sorted(needed & seen), sorted(needed - seen))


def wrap_method(original: Callable[..., Any]) -> Callable[..., Any]:
    """The step is the method alone, on its own thread, so a fallback's value reaches listeners."""

    def execute(flow: Any, name: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (parent := current()) is not None:
            with guarded("opening a flow's method"):
                if is_at_work(flow):
                    method = _watched(flow, str(name), method, parent)
                elif parent.run.host.settings.on_stall.recovers and _is_internal(flow):
                    method = redoable(flow, name, method)
        return original(flow, name, method, *args, **kwargs)

    return execute


def _watched(flow: Any, name: str, method: Any, parent: Step) -> Any:
    generation = _generation.get() + 1
    _generation.set(generation)
    parent.notes.started.add(name)

    def begin(*args: Any, **kwargs: Any) -> Step:
        step = Step(name, parent, "method", None, MethodInput(flow, args))
        step.batch = generation
        return step

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await method(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = as_step(begin, method)(*args, **kwargs)
        if not inspect.iscoroutine(result):
            return result
        # A plain decorator on an async method: the work is in the coroutine, which CrewAI awaits.
        made = [result]

        async def rest(*args: Any, **kwargs: Any) -> Any:
            return await (made.pop() if made else await asyncio.to_thread(method, *args, **kwargs))

        return as_step(begin, rest)(*args, **kwargs)

    # The same test as CrewAI's: before Python 3.12, `inspect` doesn't know its mark.
    return as_step(begin, awaited) if asyncio.iscoroutinefunction(method) else call

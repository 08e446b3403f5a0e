"""Flows and their methods, as steps."""

import asyncio
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai.flow.async_feedback import HumanFeedbackPending

from stallwatch.adapter import Entry, Step, current, fault, start_over
from stallwatch_crewai.base import EmitsEvents, adapter
from stallwatch_crewai.marks import Markable
from stallwatch_crewai.names import flow_name
from stallwatch_crewai.pool_jobs import JOBS, as_job
from stallwatch_crewai.values import MethodInput

_pending_events, _listen_condition, _start_condition, _events_of = (
    adapter.private(f"crewai.flow.runtime:{name}", "finding dead ends")
    for name in (
        "Flow._pending_events",
        "Flow._listen_condition",
        "Flow._start_condition",
        "_iter_condition_events",
    )
)

# How many methods led to this point. Listeners inherit it, so parallel siblings have the same.
_generation: ContextVar[int] = ContextVar("stallwatch_flow_generation", default=0)


def _is_internal(flow: Any) -> bool:
    """An agent's executor is a flow too, and so are the memory's routines."""
    routines = ("crewai.experimental.agent_executor", "crewai.memory.")  # before the flag came
    return getattr(flow, "is_crewai_internal", type(flow).__module__.startswith(routines))


class FlowKickoff(Markable, Entry):
    kind = "flow"

    def begin(self, flow: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Step | None:
        if not _is_internal(flow):  # a stream's own thread or task kicks off again
            return None if flow.stream else self.flow_step(flow, inputs)
        step = self.parent
        if step and step.origin and step.origin.owner is getattr(flow, "agent", None):
            start_over(step)  # after an error, a guardrail or a person's feedback
        return None

    def flow_step(self, flow: Any, inputs: Any) -> Step:
        self.started: set[str] = set()
        restored = inputs.get("id") if isinstance(inputs, dict) else None
        return self.new_step(flow_name(flow), inputs, ids={"flow_id": restored or flow.flow_id})

    def on_result(self, step: Step, result: Any) -> None:
        """Reports each join that got some of its inputs and never fired."""
        super().on_result(step, result)
        if isinstance(result, HumanFeedbackPending) or not _events_of():
            return
        for key, seen in (_pending_events(self.owner) or {}).items():
            is_start, _, name = key.rpartition(":")
            condition_of = (_start_condition if is_start else _listen_condition)(self.owner)
            if condition_of and name not in self.started:
                needed = set(_events_of()(condition_of(name)))
                if needed & seen:
                    step.run.dead_end(name, sorted(needed & seen), sorted(needed - seen))


class FlowResume(FlowKickoff):
    def begin(self, flow: Any, *args: Any, **kwargs: Any) -> Step:
        return self.flow_step(flow, None)


class Method(EmitsEvents):
    """The method alone, on its own thread, so that a fallback's value reaches its listeners."""

    kind = "method"
    merges = False

    def begin(self, method: Any, flow: Any, name: str, /, *args: Any, **kwargs: Any) -> Step:
        step = self.new_step(name, MethodInput(flow, args))
        step.batch = _generation.get()
        return step


@adapter.wrapper(Method)
def _call(method: Any, flow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


@adapter.wrapper(Method)
async def _acall(method: Any, flow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return await method(*args, **kwargs)


def _call_plain(method: Any, flow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """With a plain decorator on an async method, the work is in the coroutine that it returns."""
    made = [_call(method, flow, name, *args, **kwargs)]

    async def rest(*args: Any, **kwargs: Any) -> Any:
        return await (made.pop() if made else await asyncio.to_thread(method, *args, **kwargs))

    return _acall(rest, flow, name, *args, **kwargs) if inspect.iscoroutine(made[0]) else made.pop()


def executing(original: Callable[..., Any]) -> Callable[..., Any]:
    def execute(flow: Any, name: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (parent := current()) is not None:
            try:
                if isinstance(kickoff := parent.origin, FlowKickoff) and kickoff.owner is flow:
                    kickoff.started.add(name)
                    _generation.set(_generation.get() + 1)
                    # CrewAI's own test: before Python 3.12, `inspect` doesn't know its mark.
                    call = _acall if asyncio.iscoroutinefunction(method) else _call_plain
                    method = partial(call, method, flow, str(name))
                elif name in JOBS and _is_internal(flow):
                    method = as_job(flow, method)
            except Exception as error:
                fault("opening a flow's method", error)
        return original(flow, name, method, *args, **kwargs)

    return execute

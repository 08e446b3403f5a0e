"""Workflows, their executors and their `@step` functions, as steps."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import agent_framework as af

from stallwatch import adapter as kit
from stallwatch.adapter import Step, call_of, current
from stallwatch_autogen.framework import base
from stallwatch_autogen.framework.base import Method, adapter

_PLAIN = (bool, int, float, str)


class WorkflowRun(kit.Entry):
    kind = "workflow"

    def begin(self, workflow: Any, /, message: Any = None, **_: Any) -> Step:
        is_named = workflow.name and not workflow.name.startswith("WorkflowBuilder-")
        return self.new_step(workflow.name if is_named else "workflow", message)

    def on_result(self, step: Step, result: Any) -> None:
        """Its events have ids, so the steps inside it are compared instead."""

    def on_end(self, step: Step) -> None:
        if not isinstance(self.owner, af.Workflow) or not (runner := base.runner_of(self.owner)):
            return
        edges = base.edge_runners_of(runner) or ()
        joins = [each for each in edges if type(each).__name__ == "FanInEdgeRunner"]
        if kit.is_stopped(step):
            _drop_leftovers(runner.context, joins)
        elif not step.failed and self.owner.status is af.WorkflowRunState.IDLE:  # nobody is asked
            for join in joins:
                _note_dead_end(step, join)


def wrap_run(original: Method) -> Method:
    """A run that nobody reads as a stream is one call, which costs nothing for each event."""
    streamed = adapter.wrapper(WorkflowRun)(original)

    @adapter.wrapper(WorkflowRun)
    async def collect(*args: Any, **kwargs: Any) -> list[Any]:
        return [event async for event in original(*args, **kwargs)]

    async def at_once(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        for event in await collect(*args, **kwargs):
            yield event

    return lambda *args, **kw: (streamed if kw.get("streaming") else at_once)(*args, **kw)


def _drop_leftovers(queues: Any, joins: list[Any]) -> None:
    """A workflow with messages left refuses its next run. A checkpoint has its own copy."""
    for left in (base.messages_of(queues), *map(base.arrivals_of, joins)):
        if left:
            left.clear()
    events = base.events_of(queues)
    while events is not None and not events.empty():
        events.get_nowait()


def _note_dead_end(step: Step, join: Any) -> None:
    arrivals, edges = base.arrivals_of(join) or {}, base.edges_of(join) or []
    if arrived := [edge.source_id for edge in edges if arrivals.get(edge.source_id)]:
        missing = [edge.source_id for edge in edges if edge.source_id not in arrived]
        step.run.dead_end(edges[0].target_id, arrived, missing)


class Handling(kit.Work):
    """An executor's handler, on one message."""

    kind = "node"
    merges = False
    has_sent = False

    def begin(self, executor: Any, handler: Method, message: Any, context: Any) -> Step:
        self.handler, self.context = handler, context
        step = self.new_step(executor.id, kit.State(message))
        if (workflow := call_of(self.parent, WorkflowRun)) and isinstance(
            workflow.owner, af.Workflow
        ):
            step.batch = base.superstep_of(base.runner_of(workflow.owner))
        if isinstance(executor, af.AgentExecutor):  # it would take the message in twice
            self.has_sent = True
            kit.forbid_retry(step)
        return step

    def function(self) -> object:
        return getattr(self.owner, "_original_func", self.handler)

    def on_result(self, step: Step, result: Any) -> None:
        """A count may advance in a message, in the shared state or on the user's own executor."""
        is_users = not type(self.owner).__module__.startswith("agent_framework")
        own = [_gist(value) for value in vars(self.owner).values()] if is_users else None
        written = base.writes_of(base.state_of(self.context))
        step.output = self.context.get_sent_messages(), written, own

    async def from_fallback(self, value: Any) -> None:
        if value is None:
            return
        if not self.owner.output_types:
            await self.context.yield_output(value)
        else:
            await self.context.send_message(value)


def _gist(value: object) -> object:
    if type(value) in _PLAIN:
        return value
    return len(value) if isinstance(value, list | dict | set) else None


@adapter.wrapper(Handling)
async def _handle(executor: Any, handler: Method, message: Any, context: Any) -> Any:
    return await handler(message, context)


def wrap_find_handler(original: Method) -> Method:
    """The handler alone is the step. Its executor's other messages wait in line outside it."""

    def find(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler = original(executor, *args, **kwargs)
        return handler if current() is None else partial(_handle, executor, handler)

    return find


def wrap_sending(original: Method) -> Method:
    """What a handler sends or yields is progress, and would go out twice after a retry."""

    def send(context: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (handling := call_of(step := current(), Handling)) is not None and step is not None:
            if not handling.has_sent:
                handling.has_sent = True
                kit.forbid_retry(step)
            if not isinstance(handling.owner, af.AgentExecutor):  # its agent's tokens count
                step.streamed()
        return original(context, *args, **kwargs)

    return send


class StepCall(kit.Work):
    kind = "node"
    merges = False

    def begin(self, function: Any, /, *args: Any, **kwargs: Any) -> Step:
        return self.new_step(
            function.name, args[0] if len(args) == 1 and not kwargs else [args, kwargs]
        )

    def function(self) -> object:
        return getattr(self.owner, "__wrapped__", None)

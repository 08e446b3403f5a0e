"""Tool and model calls, as steps."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from contextvars import Context
from functools import partial
from typing import Any

from stallwatch import StallError, Step
from stallwatch.adapter import CURRENT, aiterate, current, guarded, reads_as_failure
from stallwatch_autogen import internals, values
from stallwatch_autogen.families import as_step, belongs_to
from stallwatch_autogen.letters import is_stopped
from stallwatch_autogen.turns import Start, Turn

Method = Callable[..., Any]


def _tool_step(owner: object, name: str, input: object) -> Step | None:
    parent = current()
    if parent is None or parent.notes is owner:  # a subclass's call to its base
        return None
    step = Step(name, parent, "tool", None, input)
    step.notes = owner
    # Each call gets a task of its own. Those that one model reply asked for are one batch.
    if parent.run.model_time and asyncio.current_task() is not parent.task:
        step.batch = parent.run.model_time
    step.review = lambda result: setattr(step, "failed", reads_as_failure(result))
    return step


def tool_step(tool: Any, args: Any, *rest: Any, **options: Any) -> Step | None:
    return _tool_step(tool, tool.name, args)


def tool_stream(start: Start, tool: Any, args: Any, *rest: Any, **options: Any) -> Any:
    if (step := _tool_step(tool, tool.name, args)) is None:
        return None
    if belongs_to(type(tool), "TaskRunnerTool"):
        step.adopt = partial(_as_task_result, tool.name)

    def each(item: object) -> None:
        step.output = item
        if not belongs_to(type(tool), "TaskRunnerTool"):  # whose steps are watched themselves
            step.streamed()

    return aiterate(step, start, each)


def _as_task_result(name: str, value: object) -> object:
    from autogen_agentchat.base import TaskResult
    from autogen_agentchat.messages import TextMessage

    if isinstance(value, TaskResult):
        return value
    return TaskResult(messages=[TextMessage(content=str(value), source=name)])


def _workbench_step(
    workbench: Any, name: str, arguments: Any = None, *rest: Any, **options: Any
) -> Step | None:
    from autogen_core.tools import StaticWorkbench, TextResultContent, ToolResult

    if isinstance(workbench, StaticWorkbench):  # its tools are watched themselves
        return None
    if (step := _tool_step(workbench, name, arguments or {})) is None:
        return None

    def adopt(value: object) -> ToolResult:
        if isinstance(value, ToolResult):
            return value
        return ToolResult(name=name, result=[TextResultContent(content=str(value))])

    def review(result: ToolResult) -> None:
        step.failed = result.is_error

    step.adopt, step.review = adopt, review
    return step


def wrap_workbench(original: Method) -> Method:
    watched = as_step(_workbench_step)(original)

    async def call_tool(*args: Any, **kwargs: Any) -> Any:
        try:
            return await watched(*args, **kwargs)
        except StallError as error:
            # An assistant waits for ever on a workbench that raises. Its turn ends right after.
            turn = CURRENT.get()
            if not (turn and type(turn.notes) is Turn and is_stopped(turn)):
                raise
            from autogen_core.tools import TextResultContent, ToolResult

            text = TextResultContent(content=error.incident.summary)
            return ToolResult(name="", result=[text], is_error=True)

    return call_tool


def wrap_function_tool(original: Method) -> Method:
    """A sync function goes to a thread without its context, where it could send no heartbeat."""

    async def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := current()) is not None:
            with guarded("following a tool to its thread"):
                function = internals.function_of(self)
                if function is not None and not asyncio.iscoroutinefunction(function):
                    context = Context()
                    context.run(CURRENT.set, step)
                    self = copy.copy(self)
                    internals.set_function(self, partial(context.run, function))
        return await original(self, *args, **kwargs)

    return run


def code_step(executor: Any, code_blocks: Any, *rest: Any, **options: Any) -> Step | None:
    from autogen_core.code_executor import CodeResult

    if (step := _tool_step(executor, "execute_code", code_blocks)) is not None:

        def review(result: CodeResult) -> None:
            step.failed, step.output = result.exit_code != 0, result.output

        step.adopt = lambda v: v if isinstance(v, CodeResult) else CodeResult(0, str(v))
        step.review = review
    return step


def model_step(client: Any, messages: Any, *rest: Any, **options: Any) -> Step | None:
    from autogen_core.models import CreateResult, RequestUsage

    parent = current()
    if parent is None or parent.kind == "model":  # a cache around a client, say
        return None
    values.register_models()
    step = Step(internals.model_name(client), parent, "model", None, messages)

    def adopt(value: object) -> CreateResult:
        if isinstance(value, CreateResult):
            return value
        usage = RequestUsage(prompt_tokens=0, completion_tokens=0)
        return CreateResult(finish_reason="stop", content=str(value), usage=usage, cached=False)

    def review(result: CreateResult) -> None:
        step.output = result.content
        # A tool's step stands for its lap, and a team's manager asks again after a bad answer.
        if isinstance(result.content, list) or parent.kind in ("team", "manager"):
            step.input = None

    step.adopt, step.review = adopt, review
    return step


def model_stream(
    start: Start, client: Any, *args: Any, **options: Any
) -> AsyncIterator[Any] | None:
    if (step := model_step(client, *args, **options)) is None:
        return None
    turn = step.parent.notes if step.parent and type(step.parent.notes) is Turn else None
    review = step.review
    first: list[Any] = []
    # An assistant takes its reply from the last item alone, so the stream can begin again.
    restartable = turn is not None and turn.is_assistants
    if turn is not None:
        turn.has_model_stream = True

    def attempt() -> AsyncIterator[Any]:
        first[:] = [step.job]
        return start()

    def each(chunk: Any) -> None:
        if not isinstance(chunk, str):
            with guarded("reading a model's reply"):
                assert review is not None
                review(chunk)
            return
        if chunk.strip():
            step.streamed(chunk)
        if restartable:
            step.job = first[0]

    return aiterate(step, attempt, each)

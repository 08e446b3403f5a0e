"""Calls of tools, workbenches, code executors and models, as steps."""

import asyncio
import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import Any
from weakref import WeakSet

from autogen_core import tools
from autogen_core.code_executor import CodeResult
from autogen_core.models import CreateResult, RequestUsage

from stallwatch import adapter as kit
from stallwatch.adapter import Step, call_of, current, is_stopped
from stallwatch_autogen.agentchat.base import (
    Method,
    actor_of,
    actor_task_of,
    chat,
    function_of,
    is_a,
)
from stallwatch_autogen.agentchat.turns import Turn

_never_started: WeakSet[Any] = WeakSet()  # the tasks of MCP sessions that a stopped step waited for


def _is_asked_by_model(call: kit.Tool, options: dict[str, Any]) -> bool:
    """Before AutoGen 0.6, an assistant passes no `call_id`."""
    turn = call_of(call.parent, Turn)
    return options.get("call_id") is not None or (turn is not None and turn.is_assistants)


class ToolCall(kit.Tool):
    def begin(self, tool: Any, args: Any, *rest: Any, **options: Any) -> Step:
        self.answers_model = _is_asked_by_model(self, options)
        return self.new_step(tool.name, args)

    def function(self) -> object:
        return function_of(self.owner) if is_a(self.owner, "FunctionTool") else self.owner.run

    def on_item(self, step: Step, item: Any) -> None:
        step.output, self.restartable = item, True  # a note or a fallback can still end it
        kit.forbid_retry(step)
        if not is_a(self.owner, "TaskRunnerTool"):  # an agent or a team, whose steps are watched
            step.streamed()

    def from_fallback(self, value: Any) -> Any:
        if not is_a(self.owner, "TaskRunnerTool") or is_a(value, "TaskResult"):
            return value
        message = chat("messages").TextMessage(content=str(value), source=self.owner.name)
        return chat("base").TaskResult(messages=[message])


class _OfWorkbench(kit.Spec):
    @contextmanager
    def around(self, step: Step) -> Iterator[None]:
        try:
            with kit.blocked_in(step, self):
                yield
        finally:
            if is_stopped(step) and self.explain():
                _never_started.add(_session_task(self.owner))

    def explain(self) -> Any:
        """An `McpWorkbench` starts its session in a task of its own, outside any step."""
        return (task := _session_task(self.owner)) and kit.explain_mcp_wait(task)


def _session_task(workbench: object) -> Any:
    actor = is_a(workbench, "McpWorkbench") and actor_of(workbench)
    return actor_task_of(actor) if actor else None


def wrap_workbench_stop(original: Method) -> Method:
    """It would wait for the very server that a run was stopped for, and hold up the error."""

    async def stop(self: Any) -> Any:
        if (task := _session_task(self)) in _never_started and kit.explain_mcp_wait(task):
            task.cancel()
            await asyncio.wait([task])
        return await original(self)

    return stop


class WorkbenchSetup(_OfWorkbench, kit.Internal):
    kind = "setup"

    def begin(self, workbench: Any, *args: Any, **kwargs: Any) -> Step | None:
        name = f"{type(workbench).__name__}.{self.original.__name__}"
        return None if isinstance(workbench, tools.StaticWorkbench) else self.new_step(name)


class WorkbenchCall(_OfWorkbench, kit.Tool):
    def begin(self, bench: Any, name: str, arguments: Any = None, *rest: Any, **kw: Any) -> Any:
        if isinstance(bench, tools.StaticWorkbench):  # its tools are watched themselves
            return None
        self.name, self.answers_model = name, _is_asked_by_model(self, kw)
        return self.new_step(name, arguments or {})

    def has_failed(self, result: Any) -> bool:
        return bool(result.is_error)

    def from_fallback(self, value: Any, is_error: bool = False) -> Any:
        if isinstance(value, tools.ToolResult):
            return value
        text = tools.TextResultContent(content=str(value))
        return tools.ToolResult(name=self.name, result=[text], is_error=is_error)

    def from_note(self, note: str) -> Any:
        return self.from_fallback(note, is_error=True)


def wrap_function_tool(original: Method) -> Method:
    """A sync function goes to a thread without its context, where it could send no heartbeat."""

    async def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := current()) is not None and (function := function_of(self)) is not None:
            is_async = inspect.iscoroutinefunction(function) or hasattr(function, "_is_coroutine")
            if not is_async:
                context = Context()
                context.run(kit.CURRENT.set, step)
                self = copy.copy(self)
                self._func = partial(context.run, function)
        return await original(self, *args, **kwargs)

    return run


class CodeExecution(kit.Tool):
    def begin(self, executor: Any, code_blocks: Any, *rest: Any, **options: Any) -> Step:
        self.answers_model = call_of(self.parent, Turn) is not None
        return self.new_step("execute_code", code_blocks)

    def on_result(self, step: Step, result: CodeResult) -> None:
        step.failed, step.output = result.exit_code != 0, result.output

    def from_fallback(self, value: Any) -> CodeResult:
        return value if isinstance(value, CodeResult) else CodeResult(0, str(value))

    def from_note(self, note: str) -> CodeResult:
        return CodeResult(1, note)


class ModelCall(kit.Model):
    def begin(self, client: Any, messages: Any, *rest: Any, **options: Any) -> Step | None:
        if self.parent is None or self.parent.kind == "model":  # a cache around a client, say
            return None
        arguments = getattr(client, "_create_args", None)  # only some clients have these
        name = arguments.get("model") if isinstance(arguments, dict) else None
        # A team's manager only picks who speaks, so its calls are neither news nor repeats.
        self.managing = self.parent.kind in ("team", "manager")
        name = name if isinstance(name, str) else type(client).__name__
        return self.new_step(name, None if self.managing else messages)

    def add_note(self, note: str) -> None:
        if self.managing:
            return
        *earlier, last = self.args[1] if len(self.args) > 1 else self.kwargs["messages"]
        self.args = self.owner, [*earlier, _with_note(last, note)], *self.args[2:]
        self.kwargs.pop("messages", None)

    def reply(self, result: CreateResult) -> object:
        return result.content

    def asks_for_tools(self, result: CreateResult) -> bool:
        return self.managing or isinstance(result.content, list)

    def usage(self, result: Any) -> int:
        return 0 if result.cached else result.usage.prompt_tokens + result.usage.completion_tokens

    def from_fallback(self, value: Any) -> CreateResult:
        if isinstance(value, CreateResult):
            return value
        usage = RequestUsage(prompt_tokens=0, completion_tokens=0)
        return CreateResult(finish_reason="stop", content=str(value), usage=usage, cached=False)


def _with_note(message: Any, note: str) -> Any:
    content = message.content
    if isinstance(content, str):
        content = kit.with_note(content, note)
    elif is_a(message, "FunctionExecutionResultMessage"):
        content = [*content[:-1], _with_note(content[-1], note)]
    elif is_a(message, "UserMessage"):  # text and images
        content = [*content, note]
    return message.model_copy(update={"content": content})


class ModelStream(ModelCall):
    shape = "async stream"  # the base class declares it with a plain `def`

    def on_item(self, step: Step, item: Any) -> None:
        if turn := call_of(self.parent, Turn):
            turn.has_model_stream = True
            # An assistant takes its reply from the last item alone.
            self.restartable = turn.is_assistants and isinstance(item, str)
        if not isinstance(item, str):
            self.on_result(step, item)
        else:
            step.streamed(item)

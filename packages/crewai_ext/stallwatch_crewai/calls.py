"""Tool and model calls as steps, and what CrewAI's events add to them."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from crewai.utilities.string_utils import sanitize_tool_name

from stallwatch.adapter import (
    Model,
    Step,
    Tool,
    current,
    forbid_retry,
    guarded,
    is_stopped,
    with_note,
)
from stallwatch_crewai.base import EmitsEvents, adapter
from stallwatch_crewai.names import source_of, tool_name
from stallwatch_crewai.pool_jobs import is_replaced
from stallwatch_crewai.values import as_reply

# What a tool returns to say that it failed. CrewAI neither caches one nor takes it as the answer.
_tool_failure = adapter.private("?crewai.tools.tool_failure:ToolFailure", "reading tools' errors")
# How the text starts that CrewAI adds to every third result in the ReAct format.
_REMINDER = "\n\n\nYou ONLY have access to the following tools"


@dataclass(slots=True)
class _Request:
    """A tool call that a model has asked for."""

    agent: int  # the id of the agent's step
    served: bool = False  # a step stands for it


_request: ContextVar[_Request | None] = ContextVar("stallwatch_tool_request", default=None)


def _request_of(step: Step | None) -> _Request | None:
    request = _request.get()
    return request if request is not None and request.agent == id(step) else None


class ToolRun(EmitsEvents, Tool):
    def begin(self, tool: Any, /, *args: Any, **kwargs: Any) -> Step | None:
        if request := _request_of(self.parent):
            request.served = True
            self.answers_model = bool(_tool_failure()) or not tool.result_as_answer
        if is_replaced(self):
            return None
        step = self.new_step(tool_name(tool), (args, kwargs) if args else kwargs)
        self.owner = source_of(tool)
        if tool.max_usage_count and tool.current_usage_count + 1 >= tool.max_usage_count:
            forbid_retry(step)  # it would only get CrewAI's refusal
        return step

    def function(self) -> object:
        return getattr(self.owner, "func", None) or getattr(self.owner, "_run", None)

    def has_failed(self, result: Any) -> bool:
        return isinstance(result, _tool_failure() or ())

    def from_fallback(self, value: Any) -> Any:
        return as_reply(value)

    def from_note(self, note: str) -> Any:
        return _tool_failure()(message=note) if _tool_failure() else note


class ReActToolRun(ToolRun):
    def begin(self, tool: Any, /, input: Any = None, *args: Any, **kwargs: Any) -> Step | None:
        return (
            super().begin(tool, **input) if isinstance(input, dict) else super().begin(tool, input)
        )


class ModelCall(EmitsEvents, Model):
    def begin(self, model: Any, /, messages: Any = None, *args: Any, **kwargs: Any) -> Step | None:
        if is_replaced(self):
            return None
        name = getattr(model, "model", None)
        return self.new_step(
            name if name and isinstance(name, str) else type(model).__name__, messages
        )

    def asks_for_tools(self, result: Any) -> bool:
        return isinstance(result, list)

    def add_note(self, note: str) -> None:
        prompt = self.args[1] if len(self.args) > 1 else self.kwargs["messages"]
        if isinstance(prompt, str):
            prompt = with_note(prompt, note)
        else:
            prompt = [
                *prompt[:-1],
                {**prompt[-1], "content": with_note(prompt[-1]["content"], note)},
            ]
        self.args = self.owner, prompt, *self.args[2:]
        self.kwargs.pop("messages", None)

    def from_fallback(self, value: Any) -> Any:
        return as_reply(value)


def _on_token(step: Step, event: Any) -> None:
    step.streamed(event.chunk)


def _on_usage(step: Step, event: Any) -> None:
    usage = getattr(event, "usage", None) or {}
    step.count_tokens(usage.get("total_tokens") or usage.get("total_token_count") or 0)


def _on_request(step: Step, event: Any) -> None:
    _request.set(_Request(id(step)))


def _on_answer(step: Step, event: Any) -> None:
    request = _request_of(step) or _Request(id(step))
    if not request.served:
        request.served = True
        answer = getattr(event, "output", None) or getattr(event, "failure", None)
        answer = answer.partition(_REMINDER)[0] if isinstance(answer, str) else answer
        _note_answer(step, event.tool_name, event.tool_args, answer)


def refusing_repeats(original: Callable[..., bool]) -> Callable[..., bool]:
    """In the ReAct format, CrewAI refuses the call that it has just made, and emits no event."""

    def is_repeat(usage: Any, calling: Any) -> bool:
        if (refused := original(usage, calling)) and (step := current()):
            with guarded("noting a tool call"):
                _note_answer(step, calling.tool_name, calling.arguments, "refused as a repeat")
        return refused

    return is_repeat


def _note_answer(step: Step, asked: str, arguments: Any, answer: Any) -> None:
    """CrewAI answers cached, refused, malformed and unknown calls itself. They are steps too."""
    if step.origin and hasattr(step.origin.owner, "role") and not is_stopped(step):
        agent, wanted = step.origin.owner, sanitize_tool_name(asked)
        tools = getattr(getattr(agent, "agent_executor", None), "tools", None) or agent.tools or ()
        known = (tool for tool in tools if sanitize_tool_name(tool.name) == wanted)
        _answered(next(known, None), arguments, answer)


class Answered(ToolRun):
    def begin(self, tool: Any, /, *args: Any, **kwargs: Any) -> Step:
        """A name that the model made up is its output, and so private."""
        return self.new_step(tool_name(tool) if tool else "unknown tool", args[0])


_answered = adapter.wrapper(Answered)(lambda tool, arguments, answer: answer)

_READERS = {
    "llm_stream_chunk": _on_token,
    "llm_thinking_chunk": _on_token,
    "llm_call_completed": _on_usage,
    "tool_usage_started": _on_request,
    "tool_usage_finished": _on_answer,
    "tool_failure_detected": _on_answer,
}


def emitting(original: Callable[..., Any]) -> Callable[..., Any]:
    """Every event passes here, on the thread that emits it."""

    def emit(bus: Any, source: Any, event: Any) -> Any:
        if (read := _READERS.get(getattr(event, "type", ""))) and (step := current()):
            with guarded("reading an event"):
                read(step, event)
        return original(bus, source, event)

    return emit

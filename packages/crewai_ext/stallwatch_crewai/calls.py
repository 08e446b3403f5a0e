"""Tool and model calls as steps."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from stallwatch.adapter import Model, Step, Tool, forbid_retry, with_note
from stallwatch_crewai.base import EmitsEvents, adapter
from stallwatch_crewai.names import source_of, tool_name
from stallwatch_crewai.pool_jobs import is_replaced
from stallwatch_crewai.values import as_reply

# What a tool returns to say that it failed. CrewAI neither caches one nor takes it as the answer.
_tool_failure = adapter.private("?crewai.tools.tool_failure:ToolFailure", "reading tools' errors")


@dataclass(slots=True)
class Request:
    """A tool call that a model has asked for."""

    asker: int  # the id of the agent's step
    served: bool = False  # a step stands for it


request: ContextVar[Request] = ContextVar("stallwatch_tool_request")


class ToolRun(EmitsEvents, Tool):
    def begin(self, tool: Any, /, *args: Any, **kwargs: Any) -> Step | None:
        if (asked := request.get(None)) and asked.asker == id(self.parent):
            asked.served = True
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
        begin = super().begin
        return begin(tool, **input) if isinstance(input, dict) else begin(tool, input)


class ModelCall(EmitsEvents, Model):
    def begin(self, model: Any, /, messages: Any = None, *args: Any, **kwargs: Any) -> Step | None:
        if is_replaced(self):
            return None
        name = getattr(model, "model", None)
        name = name if name and isinstance(name, str) else type(model).__name__
        return self.new_step(name, messages)

    def asks_for_tools(self, result: Any) -> bool:
        return isinstance(result, list)

    def add_note(self, note: str) -> None:
        prompt = self.args[1] if len(self.args) > 1 else self.kwargs["messages"]
        if isinstance(prompt, str):
            prompt = with_note(prompt, note)
        else:
            *earlier, last = prompt
            prompt = [*earlier, {**last, "content": with_note(last["content"], note)}]
        self.args = self.owner, prompt, *self.args[2:]
        self.kwargs.pop("messages", None)

    def from_fallback(self, value: Any) -> Any:
        return as_reply(value)

"""LangChain's tool and model calls, and LangGraph's checkpointers and stores, as steps."""

from __future__ import annotations

from contextlib import nullcontext
from functools import lru_cache
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult, Generation, LLMResult
from langgraph.store.base.batch import AsyncBatchedBaseStore
from langgraph.types import Command

from stallwatch import Step
from stallwatch.adapter import (
    UNKNOWN,
    Internal,
    Mark,
    Model,
    Tags,
    Tool,
    distinct,
    is_stopped,
    with_note,
)
from stallwatch_langgraph.graphs import mark_in
from stallwatch_langgraph.nodes import Node

_SAMPLING = ("temperature", "top_p", "seed")
_MODEL_NAMES = ("model_name", "model", "model_id", "deployment_name")
_MAX_REPLY = 64_000  # characters of a streamed reply that are compared


_keys: Tags[tuple[list[str], list[str]]] = Tags()  # of a tool's last input: all, and the model's


def _without_injected(tool: Any, given: dict[str, Any]) -> dict[str, Any]:
    """LangChain reads the tool's whole schema for this, so its answer is kept."""
    if (keys := _keys.get(tool)) is None or keys[0] != list(given):
        _keys.set(tool, keys := (list(given), list(tool._filter_injected_args(given))))
    return {key: given[key] for key in keys[1]}


@lru_cache(maxsize=256)
def _name_fields(kind: Any) -> list[str]:
    """Asking a pydantic model for an attribute that it lacks is slow."""
    return [name for name in _MODEL_NAMES if name in kind.model_fields or hasattr(kind, name)]


class ToolRun(Tool):
    starts_runs, needs_mark, merges = True, True, False

    def find_mark(self, tool: Any, /, *_: Any, **options: Any) -> Mark | None:
        return mark_in(self, options.get("metadata"), options.get("callbacks"), tool.callbacks)

    def begin(self, tool: Any, /, tool_input: Any, *_: Any, **options: Any) -> Step | None:
        if type(tool_input) is dict and hasattr(tool, "_filter_injected_args"):
            tool_input = _without_injected(tool, tool_input)
        self.call_id = options.get("tool_call_id")
        self.answers_model = self.call_id is not None
        step = self.new_step(tool.name, tool_input)
        if any("retry:attempt" in tag for tag in getattr(options.get("callbacks"), "tags", ())):
            distinct(step, UNKNOWN)
        return step

    def function(self) -> object:
        tool = self.owner
        return getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run

    def content(self, result: Any) -> object:
        return result.content if isinstance(result, ToolMessage) else result

    def has_failed(self, result: Any) -> bool:
        return isinstance(result, ToolMessage) and result.status == "error"

    def from_fallback(self, value: Any, status: str = "success") -> Any:
        if self.call_id is None or isinstance(value, ToolMessage | Command):
            return value
        content = value if isinstance(value, str | list) else str(value)
        return ToolMessage(content, tool_call_id=self.call_id, name=self.owner.name, status=status)

    def from_note(self, note: str) -> Any:
        return self.from_fallback(note, "error")

    def can_keep(self, result: Any) -> bool:
        """Leaving out a tool that has taken one of its node's numbers would shift the others."""
        around = self.parent.origins() if self.parent else ()
        if (
            node := next((each for each in around if isinstance(each, Node)), None)
        ) and node.counts():
            return False
        return self.call_id is None or isinstance(result, ToolMessage)  # others hide the call's id

    def from_kept(self, result: Any) -> Any:
        if isinstance(result, ToolMessage) and self.call_id is not None:
            result.tool_call_id = self.call_id
        return result


class _ModelCall(Model):
    starts_runs = needs_mark = True

    def model_step(self, input: object, options: dict[str, Any]) -> Step:
        model = self.owner
        names = (getattr(model, each, None) for each in _name_fields(model.__class__))
        # Some integrations put their endpoint's URL in the place of a name.
        chosen = (each for each in names if isinstance(each, str) and each and "://" not in each)
        step = self.new_step(next(chosen, type(model).__name__), input)
        distinct(step, [options.get(name, vars(model).get(name)) for name in _SAMPLING])
        return step

    def add_note(self, note: str) -> None:
        # A chat model. Importing its class would cost a graph that has none 20 ms.
        if hasattr(model := self.owner, "_generate_with_cache") and len(self.args) > 1:
            *earlier, last = model._convert_input(self.args[1]).to_messages()
            last = last.model_copy(update={"content": with_note(last.content, note)})
            self.args = model, [*earlier, last], *self.args[2:]

    def mark_with(self, manager: Any) -> Mark | None:
        return mark_in(self, getattr(manager, "metadata", None), manager, self.owner.callbacks)


def _tokens_of(message: Any) -> int | None:
    return usage["total_tokens"] if (usage := getattr(message, "usage_metadata", None)) else None


class Chat(_ModelCall):
    def find_mark(self, *_: Any, run_manager: Any = None, **__: Any) -> Mark | None:
        return self.mark_with(run_manager)

    def begin(self, _: Any, /, messages: Any, *__: Any, run_manager: Any = None, **kw: Any) -> Step:
        return self.model_step(messages, kw)

    def reply(self, result: ChatResult) -> object:
        return "\n".join([generation.text for generation in result.generations])

    def asks_for_tools(self, result: ChatResult) -> bool:
        return any(getattr(each.message, "tool_calls", None) for each in result.generations)

    def usage(self, result: ChatResult) -> int | None:
        # With `n=`, every choice carries the usage of the whole request.
        return _tokens_of(result.generations[0].message) if result.generations else None

    def from_fallback(self, value: Any) -> ChatResult:
        if isinstance(value, ChatResult):
            return value
        message = value if isinstance(value, BaseMessage) else AIMessage(value)
        return ChatResult(generations=[ChatGeneration(message=message)])


class ChatStream(_ModelCall):
    """Its tokens are counted by `token`, which also sees those of a call that is no stream."""

    def find_mark(self, model: Any, /, input: Any, config: Any = None, **_: Any) -> Mark | None:
        config = config or {}
        return mark_in(self, config.get("metadata"), config.get("callbacks"), model.callbacks)

    def begin(self, _: Any, /, input: Any, config: Any = None, **options: Any) -> Step:
        step = self.model_step(getattr(input, "messages", input), options)
        step.output = ""
        return step

    def on_item(self, step: Step, item: Any) -> None:
        self.tokens += _tokens_of(item) or 0
        if getattr(item, "tool_call_chunks", None):
            step.output = None
        elif type(reply := step.output) is str and len(reply) < _MAX_REPLY:
            step.output = reply + (item.content if type(item.content) is str else item.text)

    def from_fallback(self, value: Any) -> AIMessageChunk:
        return AIMessageChunk(content=getattr(value, "content", value))


class Completion(_ModelCall):
    def find_mark(self, _: Any, prompts: Any, stop: Any, managers: Any, /, **__: Any) -> Any:
        return self.mark_with(managers[0] if managers else None)

    def begin(self, _: Any, prompts: Any, stop: Any, managers: Any, /, **options: Any) -> Step:
        return self.model_step(prompts, options)

    def reply(self, result: LLMResult) -> object:
        return "\n".join([choices[0].text for choices in result.generations])

    def usage(self, result: LLMResult) -> Any:
        return ((result.llm_output or {}).get("token_usage") or {}).get("total_tokens")

    def from_fallback(self, value: Any) -> LLMResult:
        return LLMResult(generations=[[Generation(text=value)] for _ in self.args[1]])


def token(manager: Any, token: Any, *, chunk: Any = None, **_: Any) -> str | bool:
    if type(token) is str and token:
        return token
    calls = getattr(getattr(chunk, "message", None), "tool_call_chunks", ())
    return "".join([(call["name"] or "") + (call["args"] or "") for call in calls]) or bool(token)


def stream_event(manager: Any, event: Any, **_: Any) -> str | bool:
    delta = event.get("delta") or {}
    return delta.get("text") or delta.get("args") or True


def fan_out(step: Step, runnable: Any = None, inputs: Any = (), *_: Any) -> Any:
    return step.fanning_out() if isinstance(inputs, list) and len(inputs) > 1 else nullcontext()


def storage(name: str) -> type[Internal]:
    class Storage(Internal):
        def begin(self, *_: Any, **__: Any) -> Step | None:
            if isinstance(self.owner, AsyncBatchedBaseStore):
                self.worker = getattr(self.owner, "_task", None)
            # No step may start in a run that is being stopped, but its work must still be saved.
            return None if self.parent is None or is_stopped(self.parent) else self.new_step(name)

    return Storage

"""Calls of agents, models and tools, as steps."""

import copy
from typing import Any

import agent_framework as af

from stallwatch import adapter as kit
from stallwatch.adapter import Step
from stallwatch_autogen.framework.responses import Responding


def text_in(update: Any) -> str | bool | None:
    """The new text in an update, or True for new content of another kind."""
    found: str | bool | None = None
    for content in update.contents:
        piece = content.arguments if content.type == "function_call" else content.text
        if isinstance(piece, str) and piece:
            found = found + piece if isinstance(found, str) else piece
        elif not found and content.type not in ("text", "text_reasoning", "usage"):
            found = True
    return found


def _as(kind: Any, update_kind: Any, value: Any, author: str | None = None) -> tuple[Any, Any]:
    if not isinstance(value, kind):
        if not isinstance(value, af.Message):
            value = af.Message("assistant", [str(value)], author_name=author)
        value = kind(messages=[value])
    contents = [content for message in value.messages for content in message.contents]
    return value, update_kind(contents=contents, role="assistant", author_name=author)


class AgentRun(Responding):
    kind = "turn"
    starts_runs = True

    def begin(self, agent: Any, /, messages: Any = None, *_: Any, **options: Any) -> Step:
        self.messages, name = messages, agent.name or type(agent).__name__
        # Their updates come from the steps inside them, which are watched themselves.
        self.relays = isinstance(agent, af.RawAgent | af.WorkflowAgent)
        session = getattr(options.get("session"), "session_id", None)
        given = kit.State(list(messages) if isinstance(messages, list) else messages)
        return self.new_step(name, given, agent=name, ids=session and {"session_id": session})

    def run_id(self, input: Any) -> Any:
        return super().run_id(self.messages)

    def on_item(self, step: Step, item: Any) -> None:
        if not self.relays and (text := text_in(item)):
            step.streamed("" if text is True else text)

    def on_result(self, step: Step, result: Any) -> None:
        step.output = result

    def response_and_update(self, value: Any) -> tuple[Any, Any]:
        return _as(af.AgentResponse, af.AgentResponseUpdate, value, self.owner.name)


class ModelCall(Responding, kit.Model):
    restartable = True  # until it has sent content, which the agent keeps

    def begin(self, client: Any, /, *, messages: Any, options: Any, **_: Any) -> Step | None:
        if self.parent is None or self.parent.kind == "model":  # one client around another
            return None
        name = options.get("model") or getattr(client, "model", None)
        return self.new_step(name if isinstance(name, str) else type(client).__name__, [*messages])

    def add_note(self, note: str) -> None:
        *earlier, last = self.kwargs["messages"]
        last = copy.copy(last)
        last.contents = [*last.contents[:-1], *_with_note(last.contents[-1], note)]
        self.kwargs = {**self.kwargs, "messages": [*earlier, last]}

    def reply(self, result: Any) -> object:
        return result.text

    def asks_for_tools(self, result: Any) -> bool:
        contents = (content for message in result.messages for content in message.contents)
        return any(content.type == "function_call" for content in contents)

    def usage(self, result: Any) -> int:
        counts = result.usage_details or {}
        return sum(counts.get(f"{way}_token_count") or 0 for way in ("input", "output"))

    def on_item(self, step: Step, item: Any) -> None:
        if text := text_in(item):
            self.restartable = False
            step.streamed("" if text is True else text)

    def response_and_update(self, value: Any) -> tuple[Any, Any]:
        return _as(af.ChatResponse, af.ChatResponseUpdate, value)


def _with_note(content: Any, note: str) -> list[Any]:
    """Some clients send a result's `items`, and others its text."""
    noted = copy.copy(content)
    if content.type == "function_result":
        noted.result = kit.with_note(str(content.result or ""), note)
        noted.items = content.items and [*content.items, af.Content.from_text(note)]
    elif content.type == "text":
        noted.text = kit.with_note(content.text, note)
    else:
        return [content, af.Content.from_text(note)]
    return [noted]


class ToolCall(kit.Tool):
    """What a model has asked for, with the middleware, which is where a handoff happens."""

    merges = False
    answers_model = True

    def begin(self, function_call_content: Any, *_: Any, tool_map: Any, **__: Any) -> Step | None:
        self.asked = asked = function_call_content.function_call or function_call_content
        self.owner = tool = tool_map.get(asked.name)
        if tool is not None:
            return self.new_step(tool.name, asked.parse_arguments() or {})
        if asked is not function_call_content:  # an approval for a tool that the provider runs
            return None
        return self.new_step("unknown tool", [asked.name, asked.arguments])  # the name is private

    def function(self) -> object:
        return getattr(self.owner, "func", None)

    def has_failed(self, result: Any) -> bool:
        return result.exception is not None

    def from_fallback(self, value: Any) -> Any:
        result = af.FunctionTool.parse_result(value)
        return af.Content.from_function_result(self.asked.call_id, id=self.asked.id, result=result)

    def from_kept(self, result: Any) -> Any:
        result.call_id, result.id = self.asked.call_id, self.asked.id
        return result


class DirectToolCall(kit.Tool):
    def begin(self, tool: Any, /, *, arguments: Any = None, **options: Any) -> Step:
        return self.new_step(tool.name, options if arguments is None else arguments)

    def function(self) -> object:
        return self.owner.func

    def from_fallback(self, value: Any) -> Any:
        return value if self.kwargs.get("skip_parsing") else af.FunctionTool.parse_result(value)

"""A chat agent's turn, as a step."""

from collections.abc import AsyncGenerator
from contextlib import nullcontext
from typing import Any

from autogen_core.models import (
    AssistantMessage,
    FunctionExecutionResult,
    FunctionExecutionResultMessage,
)

from stallwatch import adapter as kit
from stallwatch.adapter import Step, call_of, current, is_stopped
from stallwatch_autogen.agentchat.base import Method, chat, is_a
from stallwatch_autogen.agentchat.teams import TeamRun, note_turn


class Turn(kit.Work):
    kind = "turn"
    starts_runs = True
    has_model_stream = False  # whose chunks the agent only passes on

    def begin(self, agent: Any, messages: Any = (), *args: Any, **kwargs: Any) -> Step:
        self.messages, self.is_assistants = messages, is_a(agent, "AssistantAgent")
        # A copy, since a team empties the list that it passes.
        step = self.new_step(agent.name, list(messages), agent=agent.name)
        kit.distinct(step, getattr(agent, "_system_messages", None))  # namesakes may differ in it
        note_turn(step)
        return step

    def on_end(self, step: Step) -> None:
        """A team would hand a stopped turn's messages over again, and code in them run twice."""
        if step.interrupted and call_of(self.parent, TeamRun) and type(self.messages) is list:
            self.messages.clear()

    def from_fallback(self, value: Any) -> Any:
        if is_a(value, "Response"):
            return value
        if not is_a(value, "BaseChatMessage"):
            value = chat("messages").TextMessage(content=str(value), source=self.owner.name)
        return chat("base").Response(chat_message=value)


class StreamedTurn(Turn):
    shape = "async stream"
    restartable = True  # its events can't be taken back, but a fallback can still give its reply

    def on_item(self, step: Step, item: Any) -> None:
        if hasattr(item, "chat_message"):
            step.output, self.restartable = item.chat_message, False
        else:
            kit.forbid_retry(step)

    def merged(self, step: Step) -> Any:
        return self.attempt(step)

    async def attempt(self, step: Step) -> AsyncGenerator[Any, None]:
        turn, kind = call_of(step, Turn), None
        try:
            async with kit.closing_stream(self.proceed()) as events:
                while True:
                    asked = kind == "UserInputRequestedEvent"
                    try:
                        with step.paused(human=True) if asked else nullcontext():
                            event = await anext(events)
                    except StopAsyncIteration:
                        return
                    kind = getattr(event, "type", None)
                    if kind == "ModelClientStreamingChunkEvent":
                        if turn is self and not self.has_model_stream:
                            step.streamed(event.content)
                    elif not hasattr(event, "chat_message"):
                        step.streamed()
                        if kind == "ToolCallExecutionEvent":
                            _note_unknown_tools(step, event)
                    yield event
        finally:
            if turn is not None and turn.is_assistants and is_stopped(step):
                with kit.guarded("answering a stopped turn's tool calls"):
                    await _answer_calls(self.owner.model_context)


def _note_unknown_tools(turn: Step, event: Any) -> None:
    """An assistant refuses these itself, and they can repeat too. A made-up name is private."""
    unknown = [r.name for r in event.content if r.is_error and "not found in any" in r.content]
    if unknown:
        step = Step("unknown tool", turn, "tool", None, unknown)
        step.failed, step.batch = True, event.id  # a subclass passes the same event on
        step.open().close()


async def _answer_calls(context: Any) -> None:
    """Model APIs refuse a history with an unanswered tool call, which would fail the next run."""
    for last in (await context.get_messages())[-1:]:
        if isinstance(last, AssistantMessage) and isinstance(last.content, list):
            results = [_stopped(call) for call in last.content]
            await context.add_message(FunctionExecutionResultMessage(content=results))


def _stopped(call: Any) -> FunctionExecutionResult:
    text = kit.STOPPED_CALL
    return FunctionExecutionResult(content=text, name=call.name, call_id=call.id, is_error=True)


def wrap_tool_call(original: Method) -> Method:
    """An assistant waits for ever on a workbench that raises. A stopped turn ends right after."""

    async def execute(tool_call: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await original(tool_call, *args, **kwargs)
        except Exception:
            if (turn := current()) is None or not is_stopped(turn):
                raise
            return tool_call, _stopped(tool_call)

    return execute

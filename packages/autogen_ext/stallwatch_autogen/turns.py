"""A chat agent's turn, as a step."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import nullcontext
from typing import Any

from stallwatch import Step
from stallwatch.adapter import aiterate, closing_stream, current, guarded, mark_of
from stallwatch_autogen import marks, values
from stallwatch_autogen.families import belongs_to
from stallwatch_autogen.letters import is_stopped
from stallwatch_autogen.teams import TeamRun

Start = Callable[[], AsyncIterator[Any]]

_UNKNOWN_TOOL = "not found in any workbench"


class Turn:
    """The `notes` of a turn's step."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.has_model_stream = False  # whose chunks the agent only passes on

    @property
    def is_assistants(self) -> bool:
        return belongs_to(type(self.agent), "AssistantAgent")


def _ongoing(agent: object) -> Step | None:
    """An agent's `on_messages` and `on_messages_stream` call each other, and their bases'."""
    step = current()
    return step if step and type(step.notes) is Turn and step.notes.agent is agent else None


def turn_step(agent: Any, messages: Any = (), *args: Any, **kwargs: Any) -> Step | None:
    if _ongoing(agent):
        return None
    step = marks.step_for(marks.mark_on(agent), agent.name, "turn", messages)
    if step is None:
        return None
    values.register_chat()
    step.agent, step.notes = agent.name, Turn(agent)
    step.digest = mark_of(getattr(agent, "_system_messages", None))  # namesakes may differ in it
    step.input = list(messages)  # a team empties the list that it passes
    if step.parent is not None and type(step.parent.notes) is TeamRun:
        step.parent.notes.turn_of(step)
    step.adopt = lambda value: _as_response(value, agent.name)
    return step


def _as_response(value: object, name: str) -> Any:
    from autogen_agentchat.base import Response
    from autogen_agentchat.messages import BaseChatMessage, TextMessage

    if isinstance(value, Response):
        return value
    if not isinstance(value, BaseChatMessage):
        value = TextMessage(content=str(value), source=name)
    return Response(chat_message=value)


def turn_stream(start: Start, agent: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any] | None:
    if (step := _ongoing(agent)) is not None:
        return _events(step, start, counted=False)
    if (turn := turn_step(agent, *args, **kwargs)) is None:
        return None
    first: list[Any] = []

    def attempt() -> AsyncIterator[Any]:
        first[:] = [turn.job]
        return _events(turn, start, counted=True)

    def each(event: Any) -> None:
        if hasattr(event, "chat_message"):
            turn.output = event.chat_message
        else:  # its events can't be taken back, but a fallback can still give its reply
            turn.job, turn.retryable = first[0], False

    return aiterate(turn, attempt, each)


async def _events(step: Step, start: Start, *, counted: bool) -> AsyncGenerator[Any, None]:
    from autogen_agentchat.messages import ModelClientStreamingChunkEvent, UserInputRequestedEvent

    event = None
    try:
        async with closing_stream(start()) as stream:
            events = aiter(stream)
            while True:
                asked = isinstance(event, UserInputRequestedEvent)
                try:
                    with step.paused(human=True) if asked else nullcontext():
                        event = await anext(events)
                except StopAsyncIteration:
                    return
                if isinstance(event, ModelClientStreamingChunkEvent):
                    if counted and event.content.strip() and not step.notes.has_model_stream:
                        step.streamed(event.content)
                elif not hasattr(event, "chat_message"):
                    step.streamed()
                    if type(event).__name__ == "ToolCallExecutionEvent":
                        _note_unknown_tools(step, event)
                yield event
    finally:
        if is_stopped(step) and step.notes.is_assistants:
            with guarded("answering a stopped turn's tool calls"):
                await _answer_calls(step.notes.agent.model_context)


def _note_unknown_tools(turn: Step, event: Any) -> None:
    """An assistant refuses these itself, and they are laps too. A made-up name is private."""
    refused = [
        each.name for each in event.content if each.is_error and _UNKNOWN_TOOL in each.content
    ]
    if refused:
        step = Step("unknown tool", turn, "tool", None, refused)
        step.failed, step.batch = True, event.id  # a subclass passes the same event on
        step.open().close()


async def _answer_calls(context: Any) -> None:
    """Model APIs refuse a history with an unanswered tool call, which would fail the next run."""
    from autogen_core.models import (
        AssistantMessage,
        FunctionExecutionResult,
        FunctionExecutionResultMessage,
    )

    for last in (await context.get_messages())[-1:]:
        if isinstance(last, AssistantMessage) and isinstance(last.content, list):
            results = [
                FunctionExecutionResult(
                    content="The call was stopped.", name=call.name, call_id=call.id, is_error=True
                )
                for call in last.content
            ]
            await context.add_message(FunctionExecutionResultMessage(content=results))

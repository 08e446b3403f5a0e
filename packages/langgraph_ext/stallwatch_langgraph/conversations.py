"""Keeps a conversation usable after a run was aborted inside a tool.

The thread's last message then asks for tool calls that have no reply, and providers refuse such a
history. Resuming with `None` makes the calls again, so the checkpoint is left as it is. If new
input comes instead, the missing replies are put in front of it.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langgraph.channels import LastValue
from langgraph.types import Command

from stallwatch import StallError
from stallwatch.adapter import STOPPED_CALL, guarded

_ERROR, _ROOT = "__error__", "__root__"


def wrap_first_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def first(loop: Any, *args: Any, **kwargs: Any) -> Any:
        if loop.checkpoint_pending_writes and not isinstance(loop.input, Command | None):
            with guarded("answering the tool calls of an aborted run"):
                if any(map(_is_abort, loop.checkpoint_pending_writes)):
                    loop.input = _with_answers(loop, loop.input)
        return original(loop, *args, **kwargs)

    return first


def _is_abort(write: tuple[str, str, Any]) -> bool:
    """A checkpointer keeps an error as its `repr`."""
    _, channel, error = write
    return channel == _ERROR and StallError.__name__ in (
        error if type(error) is str else repr(error)
    )


def _with_answers(loop: Any, input: Any) -> Any:
    """A copy of a state, be that a dict, an object with fields, or just the list of messages."""
    if isinstance(input, dict):
        return {key: _answered(loop, key, given) for key, given in input.items()}
    if _ROOT in loop.channels:
        return _answered(loop, _ROOT, input)
    copied = copy(input)
    for key, given in getattr(input, "__dict__", {}).items():
        vars(copied)[key] = _answered(loop, key, given)
    return copied


def _answered(loop: Any, key: str, given: Any) -> Any:
    channel = loop.channels.get(key)
    if channel is None or isinstance(channel, LastValue) or not channel.is_available():
        return given
    history = channel.get()
    if not isinstance(history, list):
        return given
    asked = next((m for m in reversed(history) if not isinstance(m, ToolMessage)), None)
    if not isinstance(asked, AIMessage) or not asked.tool_calls:
        return given
    new = given if isinstance(given, list) else [given]
    answered = _replies([*history[history.index(asked) :], *convert_to_messages(new)])
    # The calls beside the stopped one may have finished, and their results are saved.
    saved = (value for _, name, value in loop.checkpoint_pending_writes if name == key)
    finished = _replies([m for each in saved for m in (each if type(each) is list else [each])])
    missing = [
        finished.get(call["id"])
        or ToolMessage(STOPPED_CALL, tool_call_id=call["id"], name=call["name"], status="error")
        for call in asked.tool_calls
        if call["id"] not in answered
    ]
    return [*missing, *new] if missing else given


def _replies(messages: list[Any]) -> dict[str | None, ToolMessage]:
    return {each.tool_call_id: each for each in messages if isinstance(each, ToolMessage)}

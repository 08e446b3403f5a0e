"""What counts as a change in LangGraph's values: not the ids that the framework makes."""

from __future__ import annotations

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langgraph.types import Command, Send

from stallwatch.adapter import ASK, UNKNOWN, Compared, State


class Pulled(State):
    """A node's view of the graph's state. The whole state is compared instead."""

    __slots__ = ("channels",)

    def __init__(self, value: object, channels: tuple[Any, Any] | None) -> None:
        self.value, self.channels = value, channels


def _whole_state(pulled: Pulled) -> object:
    if pulled.channels is None:
        return UNKNOWN
    keys, channels = pulled.channels
    keys = (keys,) if type(keys) is str else keys
    return State({key: channels[key].get() for key in keys if channels[key].is_available()})


class Pushed(State):
    """The argument of a `Send` or of a `@task`."""

    __slots__ = ()


def _message(message: BaseMessage) -> object:
    if not isinstance(message, AIMessage):
        return message.type, message.content
    if message.tool_calls:  # the same call with other words around it is still the same call
        return ASK, [_tool_call(call) for call in message.tool_calls]
    return "assistant", message.content if type(message.content) is str else str(message.text)


def _tool_call(call: Any) -> object:
    return call["name"], call["args"]


def _is_tool_call(value: object) -> bool:
    return type(value) is dict and value.get("type") == "tool_call"


def _payload(value: Any) -> object:
    if type(value) is list and value and _is_tool_call(value[0]):
        return [_tool_call(call) for call in value]
    if type(value) is dict and _is_tool_call(value.get("tool_call")):
        return _tool_call(value["tool_call"])
    return State(value)


COMPARED = {
    BaseMessage: Compared(_message, message=True),
    Pulled: Compared(_whole_state),
    Pushed: Compared(lambda pushed: _payload(pushed.value)),
    Send: Compared(lambda send: (send.node, _payload(send.arg))),
    Command: Compared(lambda command: (command.goto, State(command.update))),
}

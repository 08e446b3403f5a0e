"""What counts as a change in LangGraph's values: not the ids that the framework makes."""

from __future__ import annotations

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langgraph.types import Command, Send

from stallwatch.adapter import Compared, State


class Pulled(State):
    """A node's view of the graph's state. The whole state is compared instead, once a superstep."""

    __slots__ = ()


class Pushed(State):
    """The argument of a `Send` or of a `@task`."""

    __slots__ = ()


def _message(message: BaseMessage) -> object:
    if not isinstance(message, AIMessage):
        return message.type, message.content
    # The same call with other words around it is still the same call.
    return [_tool_call(call) for call in message.tool_calls] or str(message.text)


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
    Pulled: Compared(lambda _: None),
    Pushed: Compared(lambda pushed: _payload(pushed.value)),
    Send: Compared(lambda send: (send.node, _payload(send.arg))),
    Command: Compared(lambda command: (command.goto, command.update)),
}

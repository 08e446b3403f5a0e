"""What counts as a change in AutoGen's values: not the ids, times and usage that it adds."""

from __future__ import annotations

from functools import cache
from typing import Any

from autogen_core import FunctionCall

from stallwatch.adapter import compare_by


def _content(message: Any) -> object:
    return message.content


def register_core() -> None:
    compare_by(FunctionCall, lambda call: (call.name, call.arguments))


@cache
def register_models() -> None:
    from autogen_core import models

    for kind in (
        models.SystemMessage,
        models.UserMessage,
        models.AssistantMessage,
        models.FunctionExecutionResultMessage,
    ):
        compare_by(kind, _content, message=True)
    compare_by(models.CreateResult, _content)
    compare_by(models.FunctionExecutionResult, lambda result: (result.name, result.content))


@cache
def register_chat() -> None:
    from autogen_agentchat.base import Response, TaskResult
    from autogen_agentchat.messages import BaseAgentEvent, BaseChatMessage

    incidental = {"id", "created_at", "models_usage", "context", "tool_calls", "results"}

    def fields(message: Any) -> object:
        return [value for name, value in vars(message).items() if name not in incidental]

    compare_by(BaseChatMessage, fields, message=True)
    compare_by(BaseAgentEvent, fields, message=True)
    compare_by(Response, lambda response: response.chat_message)
    compare_by(TaskResult, lambda result: result.messages)

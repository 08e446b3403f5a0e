"""The adapter, and what its modules share."""

from collections.abc import Callable
from typing import Any

from stallwatch.adapter import Adapter, Step

adapter = Adapter(
    "classic AutoGen",
    package="stallwatch_autogen",
    versions={"pyautogen": ">=0.2.35", "ag2": ">=0.9.10"},
)
Method = Callable[..., Any]

AGENT = "autogen.agentchat.conversable_agent:ConversableAgent"
WRAPPER = "autogen.oai.client:OpenAIWrapper"

clients_of = adapter.private(f"{WRAPPER}._clients", "watching model calls")


def is_a(value: object, name: str) -> bool:
    """`isinstance` for AutoGen's class of this name."""
    bases = type(value).__mro__
    return any(base.__name__ == name and base.__module__.startswith("autogen.") for base in bases)


def is_selecting(step: Step | None) -> bool:
    """Whether this step chooses a group chat's next speaker."""
    return step is not None and step.kind == "selection"

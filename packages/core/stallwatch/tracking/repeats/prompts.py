"""What a prompt shows the model that the model's own work has not put there.

A message is read as a role and a content. Two roles have a meaning: ASK, a reply that asks for
tools, whose content is their names and arguments; and RESULT, a tool's answer. Those are judged as
tool calls, so of a prompt only the messages after the last of them count.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from stallwatch.tracking.repeats.fingerprints import (
    MAX_PARTS,
    fingerprint,
    is_message,
    reducer_of,
    unique,
)
from stallwatch.tracking.repeats.outcomes import is_foreign

ASK, RESULT = "ask", "tool"
MAX_CALLS = 64  # in one reply


def is_action(text: str) -> bool:
    """A model with no tool calling asks for a tool in ReAct's words."""
    return "Action Input:" in text[:4000]


def read(message: Any) -> tuple[object, object]:
    """A message's role and content. Dicts may be in OpenAI's format or in Anthropic's."""
    if type(message) is not dict:
        reduce = reducer_of(type(message)) if is_message(message) else None
        role, content = reduce(message) if reduce else (None, message)
    elif calls := message.get("tool_calls"):
        return ASK, [_without_id(call) for call in calls[:MAX_CALLS]]
    elif is_message(message):
        role, content = message["role"], message["content"]
    else:
        return None, message
    if role == "assistant" and type(content) is str and is_action(content):
        return ASK, None
    if type(content) is list and content and type(last := content[-1]) is dict:
        if last.get("type") == "tool_result":
            return RESULT, last.get("content")
        if last.get("type") == "tool_use":
            return ASK, _without_id(last)
    return role, content


def _without_id(call: Any) -> object:
    return {key: item for key, item in call.items() if key != "id"} if type(call) is dict else call


def ends_in_result(prompt: Any) -> bool:
    if type(prompt) is not list or not prompt:
        return False
    last = prompt[-1]
    return (type(last) is dict and last.get("role") == RESULT) or read(last)[0] == RESULT


def is_in_another_language(prompt: Any) -> bool:
    """Whether a chat opens with a sentence or more, and with no common English word."""
    contents = [read(each)[1] for each in prompt[:2]] if type(prompt) is list else []
    text = " ".join(each[:200] for each in contents if type(each) is str)
    return text.count(" ") > 5 and is_foreign(text, presumed=True)


def last_call(prompt: list[Any]) -> tuple[object, object]:
    """What was asked of tools, and their last answer, in a prompt that `ends_in_result`."""
    asks = (content for role, content in map(read, prompt[: -MAX_CALLS - 2 : -1]) if role == ASK)
    return next(asks, None), read(prompt[-1])[1]


def fingerprint_prompt(prompt: Any, stale: Container[int], *, after_tools: bool) -> int:
    """`stale` holds the fingerprints of replies that were no news, and so are none here either."""
    if type(prompt) is not list:
        return fingerprint(prompt) or unique()
    half = MAX_PARTS // 2
    shown = set()
    for message in reversed(prompt if len(prompt) <= MAX_PARTS else prompt[:half] + prompt[-half:]):
        role, content = read(message)
        if after_tools and role in (ASK, RESULT):
            break
        if (each := fingerprint(content) or unique()) not in stale:
            shown.add(each)
    return hash(frozenset(shown))

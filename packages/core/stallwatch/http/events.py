"""What one event of a streamed reply means, whichever provider sent it.

An event is content unless it is known not to be, so a format that is new to us raises no false
alarm. Three kinds are known: pings and preambles, which go by their type; deltas with nothing but
blanks in them; and errors, which a provider has to send as an event once it has answered 200.
"""

from __future__ import annotations

import re
from typing import Any

PING = r"ping|keep[-_]?alive|heartbeat"
# What is sent before the model has produced anything: by Anthropic, Cohere, Bedrock and OpenAI.
_NO_CONTENT = re.compile(
    PING + r"|(message|content)[-_]?(block[-_]?)?start"
    r"|response\.(created|queued|in_progress|(output_item|\w+_part)\.added)",
    re.IGNORECASE,
)
# The fields that hold a delta: in OpenAI's chat format, in Gemini's, and in most others.
_DELTAS = ("choices", "candidates", "delta")
_OLLAMA_DELTAS = ("message", "response", "thinking")
# The fields of a delta that describe it, and are there even if it is empty.
_LABELS = {"role", "type", "index", "thought", "safetyRatings", "content_filter_results"}

_ERROR_TYPES = ("error", "response.failed")
_RATE_LIMIT = re.compile(r"rate_?limit|throttl", re.IGNORECASE)
_OUTAGE = re.compile(r"server|overload|api_error|timeout|unavailable|modelStream", re.IGNORECASE)


def is_ping_or_preamble(kind: object) -> bool:
    return isinstance(kind, str) and _NO_CONTENT.fullmatch(kind) is not None


def has_content(event: Any) -> bool:
    """Whether an event, decoded from JSON, brings anything new."""
    if not isinstance(event, dict):
        return True
    if not event or is_ping_or_preamble(event.get("type") or event.get("event")):
        return False
    fields = _OLLAMA_DELTAS if event.get("done") is False else _DELTAS
    deltas = [event[field] for field in fields if field in event]
    return _holds_something(deltas) if deltas else "usageMetadata" not in event


def _holds_something(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_holds_something(each) for key, each in value.items() if key not in _LABELS)
    if isinstance(value, list):
        return any(map(_holds_something, value))
    return bool(value.strip()) if isinstance(value, str) else value is not None


def error_status(event: Any) -> int:
    """The HTTP status that an error event stands for, or 0 for any other event."""
    if not isinstance(event, dict):
        return 0
    error = event.get("error")
    if not error and (event.get("type") in _ERROR_TYPES or event.get("object") == "error"):
        response = event.get("response")
        error = (response.get("error") if isinstance(response, dict) else None) or event
    if not isinstance(error, dict):
        return 500 if error else 0  # Ollama gives only a message
    names = [str(error.get(field) or "") for field in ("code", "type")]
    if re.fullmatch(r"[45]\d\d", names[0]):
        return int(names[0])
    return status_of(" ".join(name for name in names if name not in ("", *_ERROR_TYPES)))


def status_of(error_name: str) -> int:
    """An error is the caller's own mistake, unless its name blames the server or it has none."""
    if _RATE_LIMIT.search(error_name):
        return 429
    return 500 if not error_name or _OUTAGE.search(error_name) else 400

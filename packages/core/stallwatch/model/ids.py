"""The ids that find a conversation again: a thread's, a flow's, a trace's, and chosen metadata."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from uuid import UUID

from stallwatch.model.names import plain

MAX_IDS = 20


def chosen(
    ids: Mapping[str, object] | None, metadata: Mapping[str, object] | None, keys: Iterable[str]
) -> dict[str, object]:
    """The ids, and of the metadata only the given keys. A list or an object is never an id."""
    found = {key: metadata.get(key) for key in keys} if metadata else {}
    pairs = (*(ids or {}).items(), *found.items())
    return {key: value for key, value in pairs if isinstance(value, str | int | UUID)}


def shown(ids: Mapping[str, object]) -> dict[str, str]:
    return {plain(key): plain(value) for key, value in islice(ids.items(), MAX_IDS)}


def matches(wanted: str, ids: Mapping[str, str]) -> bool:
    """`wanted` is an id as an alert shows it, with or without its key: `thread_id=chat-17`."""
    key, _, value = wanted.partition("=")
    return plain(wanted.strip()) in ids.values() or ids.get(key.strip()) == plain(value.strip())


def listed(ids: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in ids.items())


def trace_id() -> str | None:
    """That of the caller's OpenTelemetry span, if the program has one."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    try:
        number = trace.get_current_span().get_span_context().trace_id
        return f"{number:032x}" if number else None
    except Exception:  # the module is half loaded, or a test has put a mock in its place
        return None

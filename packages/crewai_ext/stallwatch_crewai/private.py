"""CrewAI's private helpers, each looked up once. Without one, only its feature is lost."""

from __future__ import annotations

from contextvars import ContextVar
from functools import cache
from typing import Any

from stallwatch.adapter import Seams

seams = Seams("crewai")


@cache
def event_scopes() -> ContextVar[tuple[tuple[str, str], ...]]:
    """The events that have started and not yet ended, as (id, type)."""
    found = seams.get("crewai.events.event_context:_event_id_stack", "pairing stopped events")
    return found or ContextVar("no_event_scopes", default=())


@cache
def condition_events() -> Any:
    return seams.get("crewai.flow.runtime:_iter_condition_events", "finding dead ends")


@cache
def tool_call_info() -> Any:
    return seams.get("crewai.utilities.agent_utils:extract_tool_call_info", "comparing replies")

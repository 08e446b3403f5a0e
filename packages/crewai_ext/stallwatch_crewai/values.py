"""What counts as a change in CrewAI's values: not the ids and the token counts that it makes."""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from datetime import date
from enum import Enum
from itertools import islice
from queue import Queue, SimpleQueue
from typing import Any

from crewai import CrewOutput, TaskOutput
from crewai.flow.flow import Flow
from crewai.lite_agent_output import LiteAgentOutput
from pydantic import BaseModel

from stallwatch.adapter import UNKNOWN, State

MAX_KEYS = 500  # more than a fingerprint takes, so a larger state counts as changed

_DATA = (int, float, str, bytes, tuple, dict, set, deque, Enum, date)
_FLOWS_OWN = frozenset({*Flow.model_fields, *Flow.__private_attributes__})


class MethodInput(State):
    """A fallback gets what the method listened to, or else the state. Both are compared."""

    __slots__ = ("args", "flow")

    def __init__(self, flow: Any, args: tuple[Any, ...]) -> None:
        super().__init__(args[0] if args else flow.state)
        self.flow, self.args = flow, args


def method_input(given: MethodInput) -> object:
    flow = given.flow
    state = flow.state
    if not isinstance(state, Mapping):
        state = {**vars(state), **(getattr(state, "__pydantic_extra__", None) or {})}
    fields = {key: value for key, value in islice(state.items(), MAX_KEYS) if key != "id"}
    return given.args, State(fields), _counters(flow)


def _counters(flow: Any) -> list[object]:
    """Some flows keep their place in attributes of their own, beside clients and models."""
    attributes = {**vars(flow), **(flow.__pydantic_private__ or {})}
    return [_place(value) for name, value in attributes.items() if name not in _FLOWS_OWN]


def _place(value: Any) -> object:
    if value is None or callable(value):
        return None
    if isinstance(value, list):
        return len(value), value[-1:]
    if isinstance(value, Queue | SimpleQueue | asyncio.Queue):
        return value.qsize()
    if isinstance(value, Iterator):
        return UNKNOWN
    is_record = is_dataclass(value) or isinstance(value, BaseModel)
    if is_record and not any(kind.__module__.startswith("crewai.") for kind in type(value).__mro__):
        return value
    return value if isinstance(value, _DATA) else None


def as_reply(value: object) -> object:
    """A fallback may hand a model's work to another agent or crew."""
    return value.raw if isinstance(value, TaskOutput | CrewOutput | LiteAgentOutput) else value


def as_text(value: Any) -> str:
    if isinstance(value, BaseModel):
        return str(getattr(value, "raw", None) or value.model_dump_json())
    return str(value)

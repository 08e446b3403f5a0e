"""Exact fingerprints of steps' inputs and results, at a bounded cost.

A value whose change can't be seen cheaply has no fingerprint, and so counts as changed.
"""

from __future__ import annotations

import datetime
import itertools
from collections import deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

MAX_PARTS = 400
MAX_TEXT = 64_000
FLAT, FLAT_TEXT = 16, MAX_TEXT // 16
HISTORY_KEYS = ("messages", "history", "conversation", "transcript")
ROLES = ("system", "developer", "user", "assistant", "tool")

Reducer = Callable[[Any], Any]

UNKNOWN = object()  # as an input or a result: this step is unlike any other
SCALARS = frozenset({int, float, bool, type(None)})

_ATOMS = (Enum, UUID, Decimal, PurePath, datetime.date, datetime.time, datetime.timedelta)
unique = itertools.count(1 << 40).__next__
_reducers: dict[type, Reducer] = {}
_messages: set[Reducer] = set()
_resolved: dict[type, Reducer | None] = {}


def compare_by(kind: type, reducer: Reducer, *, message: bool = False) -> None:
    """Compare objects of this type by what `reducer` returns: all but ids and timestamps.

    For a `message` type that is a role and a content, as `prompts` describes.
    """
    _reducers[kind] = reducer
    _resolved.clear()
    if message:
        _messages.add(reducer)


class State:
    """Marks a graph's or a flow's state, of whose histories only the last entry counts."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


def fingerprint(value: Any, messages: bool = True, prose: bool = True) -> int | None:
    """A hash of all that is in a value, but for chat `messages` or `prose` if those are off."""
    kind = type(value)
    if kind is dict or kind is list:  # the short way for a flat one, as most arguments are
        if len(value) <= FLAT and prose and messages:
            for part in value.values() if kind is dict else value:
                if type(part) not in SCALARS and (type(part) is not str or len(part) > FLAT_TEXT):
                    break
            else:
                return hash((kind, *value.items()) if kind is dict else (kind, *value))
    elif kind in SCALARS or (kind is str and prose and len(value) <= MAX_TEXT):
        return hash((value,))
    parts: list[Any] = [value]  # the work list, in which each container gives way to its shape
    text, index = 0, -1
    for part in parts:
        index += 1
        kind = type(part)
        if kind is str:
            if prose or part.find(" ", 0, 100) < 0:
                text += len(part)
            else:
                parts[index] = None
        elif kind in SCALARS:
            pass
        elif not messages and is_message(part):
            parts[index] = None
        elif kind is dict:
            if len(parts) + len(part) > MAX_PARTS:
                return None
            parts[index] = tuple(part)
            parts += part.values()
        elif kind is list or kind is tuple:
            if len(parts) + len(part) > MAX_PARTS:
                return None
            if part and is_message(part[-1]) and is_message(part[0]):
                # A history is no different for growing by messages that it has already.
                distinct = frozenset(map(fingerprint, part if messages else ()))
                if None in distinct:
                    return None
                parts[index] = distinct
            else:
                parts[index] = len(part)
                parts += part
        elif kind is bytes:
            text += len(part)
        elif len(parts) < MAX_PARTS and (reduce := reducer_of(kind)):
            parts[index] = kind.__name__
            parts.append(reduce(part))
        else:
            return None
    return hash(tuple(parts)) if text <= MAX_TEXT else None


def is_message(value: Any) -> bool:
    """A record with a `role`, as of a member of staff, is no chat message."""
    kind = type(value)
    if kind is dict:
        return "content" in value and type(role := value.get("role")) is str and role in ROLES
    return (_resolved.get(kind) or reducer_of(kind)) in _messages


def _without_histories(state: State) -> object:
    value: Any = state.value
    if type(value) is not dict:
        if (reduce := reducer_of(type(value))) not in (vars, _fields):
            return _latest("", value)
        value = reduce(value)
    if len(value) > MAX_PARTS:
        return value
    return {key: _latest(key, item) if type(item) is list else item for key, item in value.items()}


def _latest(key: object, item: Any) -> object:
    if type(item) is list and item:
        last = item[-1]
        if type(last) is dict and "tool_call_id" in last:
            return last.get("content")
        if is_message(last) or (type(key) is str and key.endswith(HISTORY_KEYS)):
            return last
    return item


def reducer_of(kind: type) -> Reducer | None:
    """What turns an object of this type into plain data, if anything does."""
    try:
        return _resolved[kind]
    except KeyError:
        if len(_resolved) > 1000:  # some programs make classes without end
            _resolved.clear()
        reducer = _resolved[kind] = _find_reducer(kind)
        return reducer


def _find_reducer(kind: type) -> Reducer | None:
    for base in kind.__mro__:
        if base in _reducers:
            return _reducers[base]
    for base in _ATOMS:
        if issubclass(kind, base):
            return base.__str__
    if issubclass(kind, str):
        return str.__str__
    if issubclass(kind, dict):
        return _bounded(dict)
    if issubclass(kind, list | tuple | deque | set | frozenset):
        return _bounded(list)
    if "__dataclass_fields__" in dir(kind) and not kind.__dictoffset__:
        return _slots
    if hasattr(kind, "__pydantic_extra__"):
        return _fields
    return vars if hasattr(kind, "__dataclass_fields__") or kind is SimpleNamespace else None


def _bounded(copy: Callable[[Any], object]) -> Reducer:
    return lambda value: copy(value) if len(value) <= MAX_PARTS else UNKNOWN


def _fields(model: Any) -> Mapping[str, object]:
    return {**vars(model), **(model.__pydantic_extra__ or {})}


def _slots(value: Any) -> Mapping[str, object]:
    return {name: getattr(value, name, None) for name in value.__dataclass_fields__}


compare_by(State, _without_histories)

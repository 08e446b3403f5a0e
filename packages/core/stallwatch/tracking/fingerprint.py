"""Fingerprints of steps' inputs and outputs, at a bounded cost.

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
SHORT_HISTORY = 12  # up to this many messages are all compared
HISTORY_KEYS = ("messages", "history", "conversation", "transcript")

Reducer = Callable[[Any], object]

_SCALARS = frozenset({int, float, bool, type(None)})
_ATOMS = (Enum, UUID, Decimal, PurePath, datetime.date, datetime.time, datetime.timedelta)
unique = itertools.count(1 << 40).__next__
_reducers: dict[type, Reducer] = {}
_messages: tuple[type, ...] = ()
_resolved: dict[type, Reducer | None] = {}


def compare_by(kind: type, reducer: Reducer, *, message: bool = False) -> None:
    """Compare objects of this type by what `reducer` returns: all but ids and timestamps.

    A list of a `message` type is a history, which doesn't change by growing by the same messages.
    """
    global _messages
    _reducers[kind] = reducer
    _resolved.clear()
    if message:
        _messages += (kind,)


class State:
    """Marks a graph's or a flow's state, of whose histories only the last entry counts."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


def fingerprint(parts: list[Any]) -> int | None:
    """Hash the values in `parts`, which is used up as the work list."""
    text, index = 0, -1
    for value in parts:
        index += 1
        kind = type(value)
        if kind is str or kind is bytes:
            text += len(value)
        elif kind in _SCALARS:
            pass
        elif kind is dict:
            if len(parts) + len(value) > MAX_PARTS:
                return None
            parts[index] = tuple(value)
            parts += value.values()
        elif kind is list or kind is tuple:
            if value and _is_message(value[-1]):
                if (parts_of_history := _history(value)) is None:
                    return None
                parts[index], value = parts_of_history
            else:
                parts[index] = len(value)
            if len(parts) + len(value) > MAX_PARTS:
                return None
            parts += value
        elif len(parts) < MAX_PARTS and (reduce := _reducer(kind)):
            parts[index] = kind.__name__
            parts.append(reduce(value))
        else:
            return None
    return hash(tuple(parts)) if text <= MAX_TEXT else None


def mark_of(value: object) -> int:
    """A value's fingerprint, or else a number that nothing else has."""
    mark = fingerprint([value])
    return unique() if mark is None else mark


def _is_message(value: Any) -> bool:
    kind = type(value)
    return "role" in value if kind is dict else issubclass(kind, _messages)


def _history(messages: Any) -> tuple[object, tuple[object, ...]] | None:
    if len(messages) > SHORT_HISTORY:
        return None, (*messages[:2], *messages[-3:])
    distinct = frozenset([fingerprint([message]) for message in messages])
    return None if None in distinct else (distinct, ())


def _latest(state: State) -> object:
    value: Any = state.value
    if type(value) is not dict:
        if (reduce := _reducer(type(value))) not in (vars, _fields):
            return value
        value = reduce(value)
    if len(value) > MAX_PARTS:
        return value
    return {key: latest(key, item) for key, item in value.items()}


def latest(key: object, item: Any) -> object:
    """One field of a state. Of a history, only the last entry counts."""
    if type(item) is list and item:
        last = item[-1]
        if _is_message(last) or (type(key) is str and key.endswith(HISTORY_KEYS)):
            return last
    return item


def _reducer(kind: type) -> Reducer | None:
    if kind not in _resolved:
        if len(_resolved) > 1000:  # some programs make classes without end
            _resolved.clear()
        _resolved[kind] = _find_reducer(kind)
    return _resolved[kind]


def _find_reducer(kind: type) -> Reducer | None:
    for base in kind.__mro__:
        if base in _reducers:
            return _reducers[base]
    if issubclass(kind, _ATOMS):
        return hash
    if issubclass(kind, str):
        return str.__str__
    if issubclass(kind, dict):
        return _bounded(dict)
    if issubclass(kind, list | tuple | deque):
        return _bounded(list)
    if issubclass(kind, set | frozenset):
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


UNKNOWN = object()  # as an input or output: this step is unlike any other

compare_by(State, _latest)

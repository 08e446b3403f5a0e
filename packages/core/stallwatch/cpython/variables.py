"""Reads a frame's variables, and what objects hold, without changing them or running their code.

Before 3.13, `frame.f_locals` copies every variable into a dict that stays on the frame. The copy
keeps deleted objects alive, and rewrites the dict that `locals()` gave the program. So on those
versions a variable is read from its slot in the interpreter's own frame.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from inspect import CO_OPTIMIZED, getattr_static
from itertools import islice
from types import CellType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, TypeGuard, TypeVar

T = TypeVar("T")

MISSING: Any = object()
MAX_REACH = 500

_WORD = ctypes.sizeof(ctypes.c_void_p)
_F_FRAME = object.__basicsize__ + _WORD  # a frame object starts with `f_back`, and then `f_frame`
_Slots = ctypes.POINTER(ctypes.py_object)


def is_a(value: object, kind: type[T]) -> TypeGuard[T]:
    """`isinstance` that never asks the object, whose `__class__` may be a property."""
    return issubclass(type(value), kind)


def type_name(value: object) -> str:
    """Its class, as `module.Class`. A name still matches after gevent has replaced the class."""
    kind = type(value)
    return f"{getattr(kind, '__module__', '')}.{kind.__qualname__}"


def _first_slot(marker: object) -> int | None:
    """Where a frame's variables start, found from this call's own. It reads addresses only."""
    frame = sys._getframe()
    words = ctypes.POINTER(ctypes.c_size_t).from_address(id(frame) + _F_FRAME)
    header = range(FrameType.__basicsize__ // _WORD)
    addresses = [id(marker), id(frame)]
    found = next((n for n in header if [words[n], words[n + 1]] == addresses), None)
    del frame
    return found


_HAS_SLOTS = sys.version_info < (3, 13) and sys.implementation.name == "cpython"
_FIRST_SLOT = _first_slot(object()) if _HAS_SLOTS else None


def _names(frame: FrameType) -> tuple[str, ...]:
    """A function's variables, in the order of their slots."""
    code = frame.f_code
    if not code.co_flags & CO_OPTIMIZED:  # a module's variables are its globals
        return ()
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def local(frame: FrameType, name: str, default: Any = None) -> Any:
    """One variable of a function's frame, which may be running on another thread."""
    code = frame.f_code
    if sys.version_info >= (3, 13):
        # Without the GIL, the frame's thread could free a value while it is being read.
        readable = code.co_flags & CO_OPTIMIZED and sys._is_gil_enabled()
        return frame.f_locals.get(name, default) if readable else default
    if _FIRST_SLOT is None or name not in (names := _names(frame)):
        return default
    # This pointer is the frame object's own `f_frame` field, not a copy of it. The subscript
    # follows it and takes a reference in one C call, so it is right even if the function has just
    # returned and its slots have moved.
    slots = _Slots.from_address(id(frame) + _F_FRAME)
    try:
        value = slots[_FIRST_SLOT + names.index(name)]
        is_cell = type(value) is CellType and (name in code.co_cellvars or name in code.co_freevars)
        return value.cell_contents if is_cell else value
    except ValueError:  # not set, or deleted
        return default


def variables(frame: FrameType) -> list[Any]:
    """The values of all of a function's variables."""
    values = (local(frame, name, MISSING) for name in _names(frame))
    return [value for value in values if value is not MISSING]


def attribute(owner: Any, path: str) -> Any:
    """`owner.a.b` for the path "a.b", or MISSING. A property is returned, not called."""
    for name in path.split("."):
        if owner is MISSING:
            break
        owner = owner.get(name, MISSING) if type(owner) is dict else _attribute(owner, name)
    return owner


def _attribute(owner: Any, name: str) -> Any:
    value = getattr_static(owner, name, MISSING)
    if value is MISSING and name.startswith("_") and not name.startswith("__"):
        private = _attribute(owner, "__pydantic_private__")
        return private.get(name, MISSING) if type(private) is dict else MISSING
    if type(value) is MemberDescriptorType and not is_a(owner, type):
        try:
            return value.__get__(owner)
        except AttributeError:
            return MISSING
    return value


def closure_of(function: Any) -> dict[str, Any]:
    found = {}
    if type(function) is FunctionType:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with suppress(ValueError):  # not set yet
                found[name] = cell.cell_contents
    return found


def used_by(frames: Iterable[FrameType]) -> list[Any]:
    """These frames' variables, and the globals that their code names."""
    values = []
    for frame in frames:
        values += variables(frame)
        values += (frame.f_globals.get(name) for name in frame.f_code.co_names)
    return values


def within_reach(values: list[Any], depth: int = 3, stop: tuple[type, ...] = ()) -> Iterator[Any]:
    """These values, what they hold, and so on, but not what a `stop` holds. Each level is cut at
    `MAX_REACH`."""
    for _ in range(depth - 1):
        yield from values
        opened = (value for value in values if not issubclass(type(value), stop))
        values = list(islice((part for value in opened for part in _parts(value)), MAX_REACH))
    yield from values


def _parts(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        return [*closure_of(value).values(), *(value.__defaults__ or ())]
    if is_a(value, dict):
        return list(islice(dict.values(value), MAX_REACH))
    kind: Any
    for kind in (list, tuple, set, frozenset, deque):
        if is_a(value, kind):
            return list(islice(kind.__iter__(value), MAX_REACH))
    if is_a(value, type) or is_a(value, ModuleType):
        return []
    held = gc.get_referents(value)[:MAX_REACH]  # its attributes, or else its `__dict__`
    return [part for each in held for part in (_parts(each) if type(each) is dict else [each])]

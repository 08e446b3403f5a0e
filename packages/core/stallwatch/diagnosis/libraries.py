"""Reads a whole stack for the library that a wait is in, which says more than the wait itself."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from itertools import groupby
from types import FrameType
from typing import NamedTuple, TypeVar

from stallwatch.cpython.frames import function_of, is_framework, is_third_party, package_of
from stallwatch.cpython.variables import MISSING, attribute, local
from stallwatch.model.libraries import Library, Lookup
from stallwatch.stacks.blocks import library_tail
from stallwatch.stacks.sockets import address, socket_block, socket_near

T = TypeVar("T")

_RETRYING = ("tenacity", "backoff")
_STANDARD_CLIENTS = ("ftplib", "imaplib", "poplib", "smtplib", "xmlrpc")


class Inside(NamedTuple):
    """The library code between the user's line and a wait."""

    function: str | None = None  # the one that the user called, as "package.Class.method"
    package: str | None = None  # the innermost, if it is no agent framework
    library: Library | None = None  # its row in the table
    caller: str | None = None  # the package that calls that library, if the user doesn't
    peer: str | None = None
    timeout: object = None
    retries: bool = False  # a library for retries is at work


def library_around(frames: list[FrameType], call: str | None, table: Iterable[Library]) -> Inside:
    """`call` is the C function that the last frame is in."""
    tail = library_tail(frames)
    runs = groupby(filter(_is_library, tail), package_of)
    entries = [min(run, key=_is_closure) for _, run in runs]  # a decorator's name says nothing
    others = [frame for frame in entries if not is_framework(package_of(frame))]
    named = others[:1] or entries[-1:]
    function = _name_of(named[0]) if named else None
    package = package_of(others[-1]) if others else None
    if (
        call
        and not named
        and (home := call.partition(".")[0]) not in (call, *sys.stdlib_module_names)
    ):
        function, package = call, home  # a library that is all C
    peer = socket_block(socket_near(list(filter(is_third_party, tail)))).peer if others else None
    names = [f"{function_of(frame)}." for frame in tail]
    for library in table:
        code = tuple(f"{each}." for each in library.code)
        own = [frame for frame, name in zip(tail, names, strict=True) if name.startswith(code)]
        if own or (call or "").startswith(code):
            before = filter(is_third_party, tail[: tail.index(own[0])] if own else tail)
            families = {each.partition(".")[0].partition("_")[0] for each in library.code}
            callers = [name for name in map(package_of, before) if name not in families]
            return Inside(
                function or call,
                package,
                library,
                callers[-1] if callers else None,
                _first(library.peer, own, _as_peer) or socket_block(socket_near(own)).peer or peer,
                _first(library.timeout, own, _as_timeout),
            )
    retries = any(package_of(frame) in _RETRYING for frame in tail)
    return Inside(function, package, peer=peer, retries=retries)


def _is_library(frame: FrameType) -> bool:
    return is_third_party(frame) or package_of(frame) in _STANDARD_CLIENTS


def _is_closure(frame: FrameType) -> bool:
    return "<locals>" in frame.f_code.co_qualname


def _name_of(frame: FrameType) -> str:
    return f"{package_of(frame)}.{frame.f_code.co_qualname.rpartition('<locals>.')[2]}"


def _first(
    lookups: Iterable[Lookup], frames: list[FrameType], convert: Callable[[object], T | None]
) -> T | None:
    for lookup in lookups:
        for frame in reversed(frames):
            value = (
                _read(frame, lookup) if isinstance(lookup, str) else lookup(partial(_read, frame))
            )
            if (found := convert(value)) is not None:
                return found
    return None


def _read(frame: FrameType, path: str) -> object:
    """A field of a class written in C is read too. A property is not, as that would run code."""
    name, *steps = path.split(".")
    value = local(frame, name, MISSING)
    for step in steps:
        owner, value = value, attribute(value, step)
        if type(value).__name__ in ("getset_descriptor", "_tuplegetter"):
            value = value.__get__(owner)
    return None if value is MISSING or type(value) is property else value


def _as_peer(value: object) -> str | None:
    parts = value[:2] if type(value) is tuple else (value,)
    if not all(type(part) in (str, bytes, int) for part in parts):
        return None
    texts = tuple(part.decode() if type(part) is bytes else part for part in parts)
    return address(texts if type(value) is tuple else texts[0])


def _as_timeout(value: object) -> object:
    value = value.total_seconds() if type(value) is timedelta else value
    return value if value is True or (type(value) in (int, float) and value) else None

"""Where a frame stands: the call that it is in, and the blocks around that.

A blocking function written in C leaves no frame, so the call to it is all there is to read. The
bytecode gives expressions, and they are evaluated here without running any of the program's code.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from inspect import CO_GENERATOR
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from stallwatch.cpython.bytecode import Expression, function_for
from stallwatch.cpython.variables import MISSING, attribute, closure_of, is_a, local

MAX_NESTED = 4


class _Scope(NamedTuple):
    local: Callable[[str], Any]
    globals: dict[str, Any]
    builtins: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType) -> _Scope:
        return cls(partial(local, frame, default=MISSING), frame.f_globals, frame.f_builtins)


class Site(NamedTuple):
    """The call that a frame is in. Entering a `with` and taking a `for` loop's next item count."""

    method: str  # "" unless it is written as `owner.method(...)`
    owners: list[Any]  # for `a.b.c(...)`: `a.b`, then `a`
    callee: Any
    maker: Any  # for `a(...).b(...)`: `a`
    arguments: list[Any]
    keywords: dict[str, Any] | None  # None if the arguments can't be told

    def argument(self, position: int, name: str) -> Any:
        """None if it wasn't passed, and MISSING if that can't be told."""
        if self.keywords is None:
            return MISSING
        given = self.arguments[position:]
        return given[0] if given else self.keywords.get(name)


def site_of(frame: FrameType) -> Site | None:
    function, scope = function_for(frame.f_code), _Scope.of(frame)
    if (call := function.calls.get(function.offset_of(frame))) is None:
        return None
    owners, owner = [], call.callee
    while owner and owner[0] == "attr":
        owner = owner[1]
        owners.append(_evaluate(owner, scope))
    values = [_evaluate(each, scope) for each in call.arguments or ()]
    split = len(values) - len(call.keywords)
    keywords = dict(zip(call.keywords, values[split:], strict=True))
    return Site(
        call.callee[2] if call.callee and owners else "",
        owners,
        _evaluate(call.callee, scope),
        _evaluate(owner[1], scope) if owner and owner[0] == "new" else MISSING,
        values[:split],
        None if call.arguments is None else keywords,
    )


def entered_by(frame: FrameType) -> list[Any]:
    """The context managers that a frame is inside of.

    A generator that it loops over, or has entered as a `@contextmanager`, is paused at a `yield`.
    So those that the generator is inside of at every `yield` count too.
    """
    function = function_for(frame.f_code)
    blocks = function.blocks.get(function.offset_of(frame), ())
    return [each for block in blocks for each in _managers(block, _Scope.of(frame), MAX_NESTED)]


def acquired_by(frame: FrameType) -> list[Any]:
    """Each `x` of an `x.acquire()`, `try`, `finally: x.release()` that the frame is inside of."""
    if "release" not in frame.f_code.co_names:
        return []
    function, scope = function_for(frame.f_code), _Scope.of(frame)
    return [_evaluate(each, scope) for each in function.acquired_at(function.offset_of(frame))]


def _managers(block: Expression, scope: _Scope, depth: int) -> Iterator[Any]:
    match block:
        case (_, ("new", callee, *arguments)) if depth:
            called = _evaluate(callee, scope)
            if type(called) is not FunctionType:
                return
            values = [_evaluate(each, scope) for each in arguments]
            if (
                callee[0] == "attr"
                and attribute(type(owner := _evaluate(callee[1], scope)), callee[2]) is called
            ):
                values.insert(0, owner)
            if called.__code__.co_qualname == "contextmanager.<locals>.helper":
                called = closure_of(called)["func"]
            yield from _managers_at_yield(called, values, depth - 1)
        case ("exit", manager):
            yield _evaluate(manager, scope)


def _managers_at_yield(generator: Any, arguments: list[Any], depth: int) -> Iterator[Any]:
    if type(generator) is FunctionType and (code := generator.__code__).co_flags & CO_GENERATOR:
        function = function_for(code)
        given = dict(zip(code.co_varnames[: code.co_argcount], arguments, strict=False))
        known = {
            n: v for n, v in (closure_of(generator) | given).items() if n not in function.assigned
        }
        scope = _Scope(lambda name: known.get(name, MISSING), generator.__globals__, {})
        first, *others = [function.blocks.get(offset, ()) for offset in function.yields] or [()]
        for block in first:
            if all(block in each for each in others):
                yield from _managers(block, scope, depth)


def _evaluate(expression: Expression, scope: _Scope) -> Any:
    match expression:
        case ("const", value):
            return value
        case ("local", name):
            return scope.local(name)
        case ("global", name):
            return scope.globals.get(name, scope.builtins.get(name, MISSING))
        case ("attr", ("new", kind, *_), name):  # `Event().wait`: only the method can be known
            return attribute(kind, name) if is_a(kind := _evaluate(kind, scope), type) else MISSING
        case ("attr", owner, name):
            owner = _evaluate(owner, scope)
            return MISSING if type(owner) is dict else attribute(owner, name)
        case ("item", table, key):
            table, key = _evaluate(table, scope), _evaluate(key, scope)
            if type(table) in (dict, defaultdict, OrderedDict) and type(key) in (str, int):
                return table.get(key, MISSING)
            if type(table) in (list, tuple) and type(key) is int:
                return table[key] if -len(table) <= key < len(table) else MISSING
    return MISSING

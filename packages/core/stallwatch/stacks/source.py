"""What a frame's source says: the call that it is in, and the locks that it holds.

A blocking function written in C leaves no frame, so the line that calls it is all there is to read.
"""

from __future__ import annotations

import ast
import dis
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

import executing

from stallwatch.cpython.frames import is_a

UNRESOLVED: Any = object()


class Site(NamedTuple):
    """The operation that a frame is in the middle of."""

    action: str  # a function's or method's name, or "__enter__", or "__next__"
    owners: list[Any]  # for `a.b.c(...)`: `a.b`, then `a`
    callee: Any
    arguments: list[Any]
    keywords: dict[str | None, Any]


def site_of(frame: FrameType) -> Site | None:
    node: Any = executing.Source.executing(frame).node
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return Site(
            name,
            _owners(getattr(node.func, "value", None), frame),
            resolve(node.func, frame),
            [resolve(argument, frame) for argument in node.args],
            {keyword.arg: resolve(keyword.value, frame) for keyword in node.keywords},
        )
    for statement in _statements(frame):
        if isinstance(statement, ast.With) and (item := _entering(statement, frame)):
            return Site("__enter__", _owners(item.context_expr, frame), UNRESOLVED, [], {})
        if isinstance(statement, ast.For):
            return Site("__next__", _owners(statement.iter, frame), UNRESOLVED, [], {})
    return None


def held_by(frame: FrameType) -> Iterator[Any]:
    """The objects whose `with` block the frame stands in, or that a `finally` will release."""
    line = frame.f_lineno or 0
    for node in _statements(frame)[:1]:
        while node is not None and not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if isinstance(node, ast.With | ast.AsyncWith):
                entering = _entering(node, frame)
                inside = line >= node.body[0].lineno
                for item in node.items if entering or inside else ():
                    if item is entering:
                        break
                    yield resolve(item.context_expr, frame)
            elif isinstance(node, ast.Try) and _after_acquire(node, line):
                yield resolve(_receiver(node.finalbody, "release"), frame)
            node = getattr(node, "parent", None)


def mentions(frame: FrameType, text: str) -> bool:
    return text in executing.Source.for_frame(frame).text


def _statements(frame: FrameType) -> list[Any]:
    found = executing.Source.for_frame(frame).statements_at_line(frame.f_lineno or 0)
    return sorted(found, key=lambda statement: statement.col_offset)


def _after_acquire(block: ast.Try, line: int) -> bool:
    """`x.acquire()`, and then `try: ... finally: x.release()` with this line in its body."""
    released = _receiver(block.finalbody, "release")
    siblings = getattr(getattr(block, "parent", None), "body", [])
    if released is None or line >= block.finalbody[0].lineno or block not in siblings:
        return False
    acquired = _receiver(siblings[: siblings.index(block)], "acquire")
    return acquired is not None and ast.dump(acquired) == ast.dump(released)


def _receiver(statements: list[ast.stmt], method: str) -> ast.expr | None:
    for statement in reversed(statements):
        call = statement.value if isinstance(statement, ast.Expr) else None
        call = call.value if isinstance(call, ast.Await) else call
        function = call.func if isinstance(call, ast.Call) else None
        if isinstance(function, ast.Attribute) and function.attr == method:
            return function.value
    return None


def _entering(statement: ast.With | ast.AsyncWith, frame: FrameType) -> ast.withitem | None:
    """The item of a `with` that the frame is entering, known by where its expression ends."""
    end = _end_of_context(frame.f_code, frame.f_lasti)
    ends = {(i.context_expr.end_lineno, i.context_expr.end_col_offset): i for i in statement.items}
    return ends.get(end) if end else None


@lru_cache(maxsize=1024)
def _end_of_context(code: CodeType, offset: int) -> tuple[int | None, int | None] | None:
    before = [each for each in dis.get_instructions(code) if each.offset <= offset][::-1]
    awaiting = {"YIELD_VALUE", "SEND", "LOAD_CONST", "GET_AWAITABLE", "RESUME"}
    for index, instruction in islice(enumerate(before), 6):
        if instruction.opname in ("BEFORE_WITH", "BEFORE_ASYNC_WITH"):
            place = before[index + 1].positions
            return (place.end_lineno, place.end_col_offset) if place else None
        if instruction.opname not in awaiting:
            break
    return None


def _owners(node: ast.expr | None, frame: FrameType) -> list[Any]:
    owners = []
    while node is not None:
        owners.append(resolve(node, frame))
        node = node.value if isinstance(node, ast.Attribute) else None
    return owners


def resolve(node: ast.expr | None, frame: FrameType) -> Any:
    """The value of a name, an attribute or a plain subscript, found without running anything."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        for scope in (frame.f_locals, frame.f_globals, frame.f_builtins):
            if node.id in scope:
                return scope[node.id]
    elif isinstance(node, ast.Attribute):
        name = node.attr
        if name.startswith("__") and not name.endswith("__"):
            name = "_" + ["", *frame.f_code.co_qualname.split(".")][-2].lstrip("_") + name
        return attribute(resolve(node.value, frame), name)
    elif isinstance(node, ast.Subscript):
        table, key = resolve(node.value, frame), resolve(node.slice, frame)
        if type(table) in (dict, defaultdict, OrderedDict) and type(key) in (str, int):
            return table.get(key, UNRESOLVED)
        if type(table) in (list, tuple) and type(key) is int and -len(table) <= key < len(table):
            return table[key]
    return UNRESOLVED


def attribute(owner: Any, name: str) -> Any:
    value = inspect.getattr_static(owner, name, UNRESOLVED)
    if value is UNRESOLVED and name.startswith("_"):  # where pydantic keeps private attributes
        private = inspect.getattr_static(owner, "__pydantic_private__", None)
        private = private.__get__(owner) if is_a(private, MemberDescriptorType) else private
        return private.get(name, UNRESOLVED) if type(private) is dict else UNRESOLVED
    if is_a(value, MemberDescriptorType) and not is_a(owner, type):
        try:
            return value.__get__(owner)
        except AttributeError:
            return UNRESOLVED
    return value


def closure_of(function: Any) -> dict[str, Any]:
    if not is_a(function, FunctionType):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}

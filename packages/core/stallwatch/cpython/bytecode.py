"""Runs a function on paper, to learn at each instruction what is called and which blocks are open.

Its stack holds expressions such as `self.locks[key]` in place of values, and None for whatever is
more than a name, a constant, an attribute, a subscript or a call.

Source is not used. It may be absent or newer than the process, and parsing it holds the GIL.
"""

from __future__ import annotations

import dis
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

MAX_CODE = 60_000  # bytes; about 1,500 lines in one function
MAX_CACHED = 512

# ("local", name), ("global", name), ("const", value), ("attr", owner, name), ("item", table, key),
# ("new", callee, *arguments) for what a call has returned, ("iter", items) for a `for` loop, and
# for a `with`, ("exit", manager) below ("enter", manager), which goes once it is entered.
Expression = tuple[Any, ...] | None
Stack = tuple[Expression, ...]

_NULL = ("null",)
_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# These leave no new value on top of the stack.
_NO_RESULT = (
    "POP_", "STORE_", "DELETE_", "JUMP", "NOP", "NOT_TAKEN", "RESUME", "EXTENDED_ARG", "END_FOR",
    "KW_NAMES", "PRECALL", "GET_AWAITABLE",
)  # fmt: skip


class _Call(NamedTuple):
    callee: Expression
    arguments: Stack | None = ()  # None if they are unpacked from `*args` or `**kwargs`
    keywords: tuple[str, ...] = ()  # the names of the last arguments

    @property
    def positional(self) -> Stack:
        return self.arguments[: len(self.arguments) - len(self.keywords)] if self.arguments else ()


class Function:
    """The stack before each instruction of a code object, and the calls among them."""

    def __init__(self, code: CodeType) -> None:
        self.code = code  # kept, so that no other can have its id
        self.stacks: dict[int, Stack] = {}
        self.blocks: dict[int, Stack] = {}  # the "exit" and "iter" of those that it is inside of
        self.calls: dict[int, _Call] = {}
        bytecode: Any = dis.Bytecode(code)
        self._instructions = list(bytecode) if len(code.co_code) <= MAX_CODE else []
        self._handlers = bytecode.exception_entries
        self._starts = [each.start for each in self._handlers]
        self.offsets = [each.offset for each in self._instructions]
        self.yields = [each.offset for each in self._instructions if each.opname == "YIELD_VALUE"]
        stores = (each for each in self._instructions if each.opname.startswith("STORE_"))
        self.assigned = {name for each in stores for name in _names(each)}
        self._run()
        # For each handler, what it releases before any branch, as a plain `finally` does.
        self._releases = {h.target: list(self._released_from(h.target)) for h in self._handlers}
        self._instructions = []

    def offset_of(self, frame: FrameType) -> int:
        index = bisect_right(self.offsets, frame.f_lasti) - 1  # it may be in an inline cache
        return self.offsets[index] if index >= 0 else -1

    def _run(self) -> None:
        pending: list[tuple[int, Stack]] = [(0, ())] if self.offsets else []
        while pending:
            offset, stack = pending.pop()
            if (known := self.stacks.get(offset)) is not None:
                # Reached in two ways: only what both agree on is known.
                stack = tuple(a if a == b else None for a, b in zip(known, stack, strict=False))
                if stack == known:
                    continue
            self.stacks[offset] = stack
            index = bisect_right(self.offsets, offset) - 1
            instruction = self._instructions[index]
            self.blocks[offset] = _open_blocks(instruction, stack)
            if handler := self._handler_of(offset):
                raised = (None,) * (1 + handler.lasti)
                pending.append((handler.target, stack[: handler.depth] + raised))
            if call := self._call(index, stack):
                self.calls[offset] = call
            after = partial(_after, instruction, stack, call.positional if call else ())
            if instruction.opcode in _JUMPS:
                pending.append((instruction.argval, after(jump=True)))
            if not instruction.opname.startswith((*_ENDS, *_GOTOS)):
                pending.append((self.offsets[index + 1], after(jump=False)))

    def _call(self, index: int, stack: Stack) -> _Call | None:
        instruction = self._instructions[index]
        name = instruction.opname
        if name == "BEFORE_WITH":
            return _Call(("attr", stack[-1], "__enter__"))
        if name == "FOR_ITER":
            return _Call(("attr", stack[-1][1], "__next__")) if stack[-1] else None
        if name not in _CALLS and name != "PRECALL":
            return None
        slots = stack[-_taken(instruction) :]
        callee = _callee(slots)
        if callee and callee[0] == "enter":
            return _Call(("attr", callee[1], "__enter__"))
        if name == "CALL_FUNCTION_EX":
            return _Call(callee, None)
        if name == "CALL_KW":
            return _Call(callee, slots[2:-1], slots[-1][1]) if slots[-1] else _Call(callee, None)
        before = self._instructions[index - 1]
        before = self._instructions[index - 2] if before.opname == "PRECALL" else before
        named = before.opname == "KW_NAMES"
        return _Call(callee, slots[2:], self.code.co_consts[before.arg] if named else ())

    def _handler_of(self, offset: int) -> Any:
        index = bisect_right(self._starts, offset) - 1
        return self._handlers[index] if index >= 0 and offset < self._handlers[index].end else None

    def _handlers_around(self, offset: int) -> list[int]:
        targets: list[int] = []
        while (handler := self._handler_of(offset)) and handler.target not in targets:
            targets.append(offset := handler.target)
        return targets

    def _released_from(self, offset: int) -> Iterator[Expression]:
        for index in range(bisect_right(self.offsets, offset), len(self._instructions)):
            instruction = self._instructions[index]
            if instruction.opcode in _JUMPS or instruction.opname in _ENDS:
                return
            match self.calls.get(instruction.offset):
                case _Call(("attr", lock, "release")) if instruction.opname == "CALL":
                    yield lock

    def acquired_at(self, offset: int) -> Iterator[Expression]:
        earlier = sorted(each for each in self.calls if each < offset)
        for target in self._handlers_around(offset):
            for lock in self._releases[target]:
                held = False
                for at in earlier:
                    if self.calls[at].callee == ("attr", lock, "release"):
                        held = False
                    elif self.calls[at].callee == ("attr", lock, "acquire"):
                        # One inside the `try` may be the very call that the frame waits in.
                        held = held or target not in self._handlers_around(at)
                if held:
                    yield lock


def _open_blocks(instruction: dis.Instruction, stack: Stack) -> Stack:
    """Not one that the instruction is entering, leaving or advancing."""
    name = instruction.opname
    if name in _CALLS or name == "PRECALL":
        entering = (_callee(stack[-_taken(instruction) :]) or _NULL)[0] == "enter"
        stack = stack[: -_taken(instruction)]
    else:
        entering = any(each and each[0] == "enter" for each in stack)
    blocks = tuple(each for each in stack if each and each[0] in ("exit", "iter"))
    return blocks[:-1] if entering or name in ("FOR_ITER", "WITH_EXCEPT_START") else blocks


def _names(instruction: dis.Instruction) -> tuple[Any, ...]:
    value = instruction.argval
    return value if type(value) is tuple else (value,)  # 3.13 does two variables in one


def _callee(slots: Stack) -> Expression:
    return slots[1] if slots[0] is _NULL else slots[0]


def _taken(call: dis.Instruction) -> int:
    """How many slots a call takes from the stack: two for the callee, and its arguments."""
    if call.opname in ("CALL", "PRECALL"):
        return (call.arg or 0) + 2
    return 1 - dis.stack_effect(call.opcode, call.arg)


def _after(instruction: dis.Instruction, stack: Stack, positional: Stack, *, jump: bool) -> Stack:
    """`positional` has the arguments of a call that are passed by position."""
    name, value = instruction.opname, instruction.argval
    effect = (
        0 if name == "PRECALL" else dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)
    )
    names = _names(instruction)
    if name == "STORE_FAST_LOAD_FAST":
        return (*(_without(each, value[:1]) for each in stack[:-1]), ("local", value[1]))
    if name.startswith(("STORE_", "DELETE_")):
        stack = tuple(_without(each, names) for each in stack)
    if name.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return (*stack, *(("local", each) for each in names))
    if name in ("LOAD_GLOBAL", "LOAD_NAME"):
        return (*stack, *[_NULL] * (effect - 1), ("global", value))
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return (*stack, ("const", value))
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return (*stack[:-1], ("attr", stack[-1], value), *[_NULL] * effect)
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
        return (*stack[:-2], ("item", *stack[-2:]))
    if name == "GET_ITER":
        return (*stack[:-1], ("iter", stack[-1]), *[None] * effect)
    if name == "PUSH_NULL":
        return (*stack, _NULL)
    if name == "COPY":
        return (*stack, stack[-value])
    if name == "SWAP":
        return (*stack[:-value], stack[-1], *stack[1 - value : -1], stack[-value])
    if name in ("BEFORE_WITH", "BEFORE_ASYNC_WITH"):
        return (*stack[:-1], ("exit", stack[-1]), ("enter", stack[-1]))
    if name == "LOAD_SPECIAL":
        return (
            *stack[:-1],
            ("exit" if "exit" in instruction.argrepr else "enter", stack[-1]),
            _NULL,
        )
    if name in _CALLS:
        taken = _taken(instruction)
        callee = _callee(stack[-taken:])
        result = callee if callee and callee[0] == "enter" else ("new", callee, *positional)
        return (*stack[:-taken], result)
    stack = stack[:effect] if effect < 0 else stack + (None,) * effect
    no_result = name.startswith(_NO_RESULT) or (name == "FOR_ITER" and jump)
    return stack if no_result or not stack else (*stack[:-1], None)


def _without(expression: Expression, names: tuple[object, ...]) -> Expression:
    """Once a name is assigned to, an expression that has it may mean another object."""
    match expression:
        case ("local" | "global", name) | ("attr", _, name) if name in names:
            return None
        case ("attr", owner, name):
            return "attr", _without(owner, names), name
        case ("item" | "new" | "iter" | "exit" | "enter" as kind, *parts):
            return kind, *(_without(part, names) for part in parts)
    return expression


_functions: dict[int, Function] = {}


def function_for(code: CodeType) -> Function:
    if (function := _functions.get(id(code))) is None:
        if len(_functions) >= MAX_CACHED:
            _functions.clear()
        function = _functions[id(code)] = Function(code)
    return function

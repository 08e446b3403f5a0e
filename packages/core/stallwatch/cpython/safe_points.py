"""Which instructions an exception from outside may be raised at.

Code is written to survive an exception from a call that waits, and little else. One that comes
between taking a lock and the `try` after it leaves the lock held for ever, and one in the middle of
a library's bookkeeping leaves that half done. So the fit places are, best first:

1. a call that waits;
2. the end of a lap of a loop in the user's own code;
3. if neither comes up for a while: anywhere else in the user's code, the end of a lap of a
   library's loop that has been running all that time, or library code with nothing to clean up.

A place where a lock is being taken is never among them.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Container, Iterable
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stallwatch.cpython.frames import is_ours, is_users
from stallwatch.cpython.interrupts import Place

_TAKING = ("acquire", "__enter__")
_NO_WORK = ("NOP", "JUMP", "NOT_TAKEN", "EXTENDED_ARG")  # which the compiler may leave uncovered
_TAKING_OR_GIVING_BACK = (*_TAKING, "release", "__exit__", "close", "__del__")

Block = tuple[CodeType, int]  # a `try` or `with` block, by where its handler starts


class _Code(NamedTuple):
    instructions: dict[int, dis.Instruction]
    handlers: list[Any]

    def at(self, offset: int) -> dis.Instruction:
        while offset not in self.instructions:  # a frame may point into an instruction's cache
            offset -= 2
        return self.instructions[offset]

    def handler_of(self, offset: int) -> int | None:
        return next((h.target for h in self.handlers if h.start <= offset < h.end), None)


@lru_cache(maxsize=256)
def _read(code: CodeType) -> _Code:
    bytecode: Any = dis.Bytecode(code)
    return _Code({each.offset: each for each in bytecode}, bytecode.exception_entries)


def _called_names(place: Place) -> list[str]:
    """The names in the expression that the thread is evaluating."""
    code = _read(place.top.f_code)
    here = code.at(place.offset)
    first, last = _span(here)
    before = (each for each in code.instructions.values() if each.offset < here.offset)
    within = takewhile(lambda each: first <= _span(each)[0] <= last, reversed(list(before)))
    return [each.argrepr for each in within if each.opname.startswith("LOAD_")]


def _span(instruction: dis.Instruction) -> tuple[int, int]:
    positions = instruction.positions
    return (positions.lineno or 0, positions.end_lineno or 0) if positions else (0, 0)


def calls(place: Place, *words: str) -> bool:
    """Whether the thread is at a call; with `words`, one that has any of them in its names."""
    operation = _read(place.top.f_code).at(place.offset).opname
    if not words:
        return "JUMP" not in operation and operation != "RESUME"  # an operator can block too
    names = _called_names(place) if "CALL" in operation else []
    return any(word in name for name in names for word in words)


def takes_a_lock(place: Place) -> bool:
    """Whether an exception here could come with a lock taken, and no handler to give it back.

    Before 3.14, `with lock:` is no call, and an exception can only surface inside its block.
    """
    return calls(place, *_TAKING)


def _backward_jump(code: _Code, offset: int) -> dis.Instruction | None:
    here = code.at(offset)
    if here.opname == "COMPARE_OP" and sys.version_info < (3, 12):  # it makes the next jump too
        here = next(each for each in code.instructions.values() if each.offset > here.offset)
    return here if "JUMP_BACKWARD" in here.opname else None


def _reaches_its_handler(code: _Code, jump: dis.Instruction) -> bool:
    """The interpreter may look for the handler just outside the `try` that a loop is in."""
    blamed = jump.argval - 2 if sys.version_info < (3, 13) else jump.argval
    lap = [each for each in code.instructions.values() if jump.argval <= each.offset < jump.offset]
    working = [each for each in lap if not each.opname.startswith(_NO_WORK)] or [*lap, jump]
    return code.handler_of(blamed) in {code.handler_of(each.offset) for each in working}


def is_fit(place: Place, *, lasting: Container[FrameType] | None = None) -> bool:
    """For a thread that is running. With the frames that it had a while ago, rule 3 applies too."""
    top = place.top
    if is_ours(top):
        return False
    code = _read(top.f_code)
    if (jump := _backward_jump(code, place.offset)) and not _reaches_its_handler(code, jump):
        return False
    if jump and (is_users(top) or (lasting is not None and top in lasting)):
        return True
    if lasting is None or takes_a_lock(place):
        return False
    library = list(takewhile(lambda frame: not is_users(frame), reversed(place.frames)))
    if any(f.f_code.co_name in _TAKING_OR_GIVING_BACK for f in library or [top]):
        return False
    return not any(frame.f_code.co_exceptiontable for frame in library)


def blocks_open_in(frames: Iterable[FrameType]) -> set[Block]:
    """The user's `try` and `with` blocks that these frames are inside."""
    found = set()
    for frame in (each for each in frames if each.f_code.co_exceptiontable and is_users(each)):
        code, seen = _read(frame.f_code), set()
        handler = code.handler_of(frame.f_lasti)
        while handler is not None and handler not in seen:
            seen.add(handler)
            if code.at(handler).opname == "PUSH_EXC_INFO":  # others are the compiler's own
                found.add((frame.f_code, handler))
            handler = code.handler_of(handler)
    return found

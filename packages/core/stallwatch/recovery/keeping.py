"""Keeps the results of finished tools, so that a retry of the step around them repeats none.

What is kept is a copy of a call's arguments and result, so no object of the program lives longer,
and a later change to one doesn't show. Only plain data is copied: a connection or a file stands for
more than its value, and so does an object whose copying would run the program's code.

After a restart, the kept calls are *owed*. While any is, a tool call gets the result of an equal
one, in any order. Any other call may be an owed one in other words, so it aborts the run.

A kept result says that its effect stands. The clean-up of a block that holds both the call and the
hang may undo that effect, as a rollback does, so such a step is not retried.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections import deque
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from functools import lru_cache
from itertools import dropwhile, takewhile
from types import FrameType
from typing import Any

from stallwatch.cpython.coroutines import coroutines_of, frames_of
from stallwatch.cpython.frames import is_framework, own_stack
from stallwatch.cpython.safe_points import blocks_open_in
from stallwatch.recovery.finished import Kept
from stallwatch.recovery.stops import state_of
from stallwatch.tracking.repeats.fingerprints import SCALARS, reducer_of
from stallwatch.tracking.steps import Step
from stallwatch.tracking.stoppable import Job
from stallwatch.tracking.tree import label

MAX_SIZE = 1_000_000  # of all that one step keeps, in characters and bytes
_OBJECT = 100  # what each object counts for
_CONTAINERS = (dict, list, set, deque)  # which are copied through their own methods
_COPYING = (
    "__new__", "__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__",
    "__getattr__", "__getattribute__",
)  # fmt: skip


def around_tool(step: Step, awaited: bool) -> Job:
    """The first job of a tool's step: the call, whose result is noted, or else a kept result."""
    assert step.job is not None
    for each in step.ancestry():
        if each is not step and each.recovery is not None and state_of(each).owed:
            return (_areplay if awaited else _replay), (step, each), {}
    return ((_anote if awaited else _note), (step, step.job), {}) if is_of_use(step) else step.job


def is_of_use(step: Step) -> bool:
    """Whether any step around this one could still be retried."""
    around = (state_of(each) for each in step.ancestry() if each is not step and each.job)
    return any(not (state.no_retry or state.has_effects) for state in around)


def _note(step: Step, job: Job) -> Any:
    state_of(step).returned = (result := job[0](*job[1], **job[2]),)
    return result


async def _anote(step: Step, job: Job) -> Any:
    state_of(step).returned = (result := await job[0](*job[1], **job[2]),)
    return result


def _replay(step: Step, retried: Step) -> Any:
    state, around = state_of(step), state_of(retried)
    state.no_retry = state.replayed = True
    with suppress(Exception):  # a call that can't be compared is another call
        tool, call = _identity(step)
        for kept in list(around.owed) if _size(call) is not None else ():
            if kept.tool() is tool and kept.call == call:
                with suppress(ValueError):  # a call beside this one has taken it
                    around.owed.remove(kept)
                    state.kept.append(kept)
                    break
    assert around.retry is not None
    if not state.kept:
        name = label(retried.name, retried.agent)
        stop = around.retry.abort_instead(f"The retry of {name} makes other tool calls than before")
        raise stop.error_out_of(step)
    around.retry.report("reused the result of", step)
    result = deepcopy(state.kept[0].result)
    return step.origin.from_kept(result) if step.origin else result


async def _areplay(step: Step, retried: Step) -> Any:
    return _replay(step, retried)


def keep(step: Step, result: object) -> list[Kept] | None:
    """A copy of a tool's call, if one can be made."""
    with suppress(Exception):
        tool, call = _identity(step)
        can_keep = step.origin is None or step.origin.can_keep(result)
        if can_keep and (size := _size((call, result))) is not None:
            call, result = deepcopy(call), deepcopy(result)
            return [Kept(weakref.ref(tool), call, result, size)]
    return None


def note_blocks(step: Step, calls: list[Kept]) -> None:
    """Add the blocks between a closing step and the one around it, which may be waiting in another
    task. Those on another thread can't be read from here."""
    around = step.parent or step.run.outer
    blocks = None
    if around and (around.task or around.thread == step.thread):
        task = around.task if around.task is not step.task else None
        stacks = own_stack(), frames_of(coroutines_of(task)) if task else []
        blocks = blocks_open_in(f for each in stacks for f in takewhile(_is_inside, reversed(each)))
    for call in calls:
        call.blocks = None if blocks is None or call.blocks is None else call.blocks | blocks


def _is_inside(frame: FrameType) -> bool:
    return frame.f_code is not Step.attempt.__code__ and frame.f_code is not Step.aattempt.__code__


def may_be_undone(step: Step, frames: list[FrameType]) -> bool:
    """Whether unwinding these frames would run the clean-up around one of a step's kept calls."""
    state = state_of(step)
    blocks = blocks_open_in([*dropwhile(_is_inside, frames)] or frames)
    calls = (*state.kept, *state.owed) if blocks else ()
    return any(each.blocks is None or blocks & each.blocks for each in calls)


def _identity(step: Step) -> tuple[object, object]:
    """The object that is called, and all else that makes the call what it is."""
    if step.origin is not None:
        return step.origin.owner, (step.name, step.input)
    assert step.job is not None
    function, args, kwargs = step.job
    return getattr(function, "__self__", function), (step.name, args, kwargs)


def _size(value: object) -> int | None:
    """None unless it is plain data throughout, and within the limit."""
    parts: list[Any] = [value]
    size = 0
    for part in parts:
        kind: Any = type(part)
        if kind is str or kind is bytes:
            size += len(part)
        elif kind not in SCALARS and not issubclass(kind, type | Enum):
            if not _is_plain(kind):
                return None
            if issubclass(kind, _CONTAINERS) and _OBJECT * len(part) > MAX_SIZE:
                return None
            parts += gc.get_referents(part)
        if size + _OBJECT * len(parts) > MAX_SIZE:
            return None
    return size + _OBJECT * len(parts)


@lru_cache(maxsize=1000)
def _is_plain(kind: type) -> bool:
    if reducer_of(kind) is None or hasattr(kind, "__del__"):
        return False
    involved = [kind] if issubclass(kind, _CONTAINERS) else [getattr(kind, n, 0) for n in _COPYING]
    packages = ((getattr(e, "__module__", None) or "builtins").partition(".")[0] for e in involved)
    return all(
        each in sys.stdlib_module_names
        or each.startswith(("pydantic", "namedtuple_"))
        or is_framework(each)
        for each in packages
    )

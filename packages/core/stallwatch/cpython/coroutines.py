"""The private parts of asyncio that say what a task awaits, and what an event loop will do next."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Iterator
from contextlib import _GeneratorContextManagerBase
from contextvars import Context
from itertools import pairwise
from types import (
    AsyncGeneratorType,
    BuiltinMethodType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
)
from typing import Any, NamedTuple

from stallwatch.cpython.variables import attribute, closure_of, is_a, variables

MAX_DEPTH = 1000

_LINKS: dict[type, tuple[str, str]] = {
    CoroutineType: ("cr_frame", "cr_await"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
}
_WRAPPERS = {
    "async_generator_asend",
    "async_generator_athrow",
    "coroutine_wrapper",
    "anext_awaitable",
}
_EXITS = ("__exit__", "__aexit__")


def coroutines_of(task: asyncio.Task[Any]) -> list[Any]:
    """The coroutines and generators that a task is suspended in, outermost first."""
    found: list[Any] = []
    link: Any = task.get_coro()
    for _ in range(MAX_DEPTH):
        if names := _LINKS.get(type(link)):
            found.append(link)
            link = getattr(link, names[1])
        elif type(link).__name__ in _WRAPPERS:
            link = next(iter(gc.get_referents(link)), None)
        else:
            break
    return found


def frames_of(coroutines: list[Any]) -> list[FrameType]:
    frames = (getattr(each, _LINKS[type(each)][0]) for each in coroutines)
    return [frame for frame in frames if frame is not None]


def awaited_by(task: asyncio.Task[Any]) -> Any:
    """The future that will wake a task, or None if the task is ready to run."""
    return task._fut_waiter  # type: ignore[attr-defined]


def tasks_awaiting(future: Any) -> list[asyncio.Task[Any]]:
    owners = (
        callback.__self__
        for callback, _ in future._callbacks or ()
        if type(callback) in (MethodType, BuiltinMethodType)
    )
    return [owner for owner in owners if is_a(owner, asyncio.Task)]


def context_of(task: asyncio.Task[Any]) -> Context | None:
    return next((each for each in gc.get_referents(task) if type(each) is Context), None)


def managers_of(coroutine: Any) -> Iterator[Any]:
    """The context managers that a suspended coroutine is in, or is entering.

    Each has its exit method on the coroutine's stack: bound, or from 3.14 on, followed by `self`.
    One made by `@contextmanager` gives way to those that it is in at its `yield`, and a generator
    that is being looped over adds its own.
    """
    held: list[Any] = [*gc.get_referents(coroutine), None]
    for value, after in pairwise(held):
        kind: type = type(value)
        if kind is MethodType and type(value.__func__) is FunctionType:
            name, manager = value.__func__.__name__, value.__self__
        elif kind is BuiltinMethodType:
            name, manager = value.__name__, value.__self__
        elif kind is FunctionType or kind is MethodDescriptorType:
            name, manager = value.__name__, after
        else:
            if kind in (GeneratorType, AsyncGeneratorType) and _is_looped_over(value, coroutine):
                yield from managers_of(value)
            continue
        if name not in _EXITS:
            continue
        if not is_a(manager, _GeneratorContextManagerBase):
            yield manager
        elif getattr(generator := manager.gen, "ag_await", None) is None:
            yield from managers_of(generator)


def _is_looped_over(generator: Any, coroutine: Any) -> bool:
    """Paused at a `yield`, and in no variable, through which another task could move it on."""
    busy = generator.ag_running if type(generator) is AsyncGeneratorType else generator.gi_running
    own = (value for frame in frames_of([coroutine]) for value in variables(frame))
    is_awaited = getattr(coroutine, _LINKS[type(coroutine)][1]) is generator
    return not busy and not is_awaited and not any(value is generator for value in own)


def parts_of(future: Any) -> list[Any] | None:
    """The futures of a `gather`, or the tasks of a `TaskGroup`."""
    if type(future).__name__ == "_GatheringFuture":
        return list(future._children)
    return list(future._tasks) if is_a(future, asyncio.TaskGroup) else None


def is_in_as_completed(frames: list[FrameType]) -> bool:
    return any(frame.f_code.co_name == "_wait_for_one" for frame in frames)


def source_of(future: Any) -> tuple[Any, bool] | None:
    """The future whose result this one copies, and whether cancelling this one cancels that.

    Libraries copy asyncio's `_chain_future`, so it is known by its name and not by its module.
    """
    if is_a(future, asyncio.Future):
        callbacks = [callback for callback, _ in future._callbacks or ()]
    else:
        callbacks = list(future._done_callbacks)
    for callback in callbacks:
        cells = closure_of(callback)
        maker = callback.__qualname__.partition(".")[0] if cells else ""
        if maker == "_chain_future" and cells.get("source", future) is not future:
            return cells["source"], True
        if maker == "shield" and cells.get("inner", future) is not future:
            return cells["inner"], False
    return None


def error_of(future: Any) -> BaseException | None:
    """Not `exception()`, which would silence asyncio's own report."""
    error: BaseException | None = future._exception
    return error


def thread_of(loop: Any) -> int | None:
    """None if the loop isn't running, or doesn't say, as uvloop doesn't."""
    ident = attribute(loop, "_thread_id")
    return ident if type(ident) is int else None


def is_about_to_start(future: object, loop: Any) -> bool:
    """Whether `run_coroutine_threadsafe` has left the future's coroutine for this loop to start."""
    handles = list(getattr(loop, "_ready", ()))
    return any(closure_of(handle._callback).get("future") is future for handle in handles)


class Timer(NamedTuple):
    """What a loop will call later."""

    held: list[Any]  # the callback and its arguments
    context: Context | None


def timers_of(loop: Any) -> Iterator[Timer]:
    if is_a(loop, asyncio.BaseEventLoop):
        handles = list(loop._scheduled)  # type: ignore[attr-defined]
    else:  # uvloop has them in a set that only the collector is told of
        sets = (list(each) for each in gc.get_referents(loop) if type(each) is set)
        handles = [h for each in sets for h in each if type(h).__name__ == "TimerHandle"]
    return map(timer_of, handles)


def timer_of(handle: Any) -> Timer:
    held = [
        each
        for each in gc.get_referents(handle)
        if not issubclass(type(each), asyncio.AbstractEventLoop)
    ]
    context = next((each for each in held if type(each) is Context), None)
    return Timer([each for each in held if each is not context], context)


def handle_of(timeout: asyncio.Timeout) -> Any:
    return timeout._timeout_handler  # type: ignore[attr-defined]


def lock_of(manager: Any) -> Any:
    """A condition's lock. Anything else stands for itself."""
    is_condition = any(kind.__name__ == "Condition" for kind in type(manager).__mro__)
    return attribute(manager, "_lock") if is_condition else manager


def child_behind(owner: Any) -> Any:
    """The `Popen` of an asyncio process, or of a stream to one. Anything else if there is none."""
    child = attribute(owner, "_transport._proc")
    if type(child).__name__ != "Popen":  # a pipe's transport knows its process through its protocol
        child = attribute(owner, "_transport._protocol.proc._proc")
    return child

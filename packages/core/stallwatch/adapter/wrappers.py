"""Wrappers for `Seams.wrap`, for a call that needs a step and none of a spec's hooks.

`begin` gets the call's arguments. If it returns None or fails, the call runs unwatched.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

from stallwatch.adapter.seams import Wrapper
from stallwatch.model.guard import fault
from stallwatch.tracking.steps import Step, current
from stallwatch.tracking.streams import arelay, relay

T = TypeVar("T")
Begin = Callable[..., Step | None]
Function = Callable[..., Any]


def begun(begin: Callable[..., T], /, *args: Any, **kwargs: Any) -> T | None:
    try:
        return begin(*args, **kwargs)
    except Exception as error:
        fault("opening a step", error)
        return None


def as_step(begin: Begin, *, awaited: bool = False) -> Wrapper:
    """For a function, sync or async. Recovery may run it again, or replace its result.

    `awaited` is for a method that a subclass may write as a plain one that returns an awaitable.
    """

    def wrapper(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (step := begun(begin, *args, **kwargs)) is None:
                return original(*args, **kwargs)
            return step.call(original, *args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            if (step := begun(begin, *args, **kwargs)) is None:
                return await original(*args, **kwargs)
            return await step.acall(original, *args, **kwargs)

        return acall if awaited or inspect.iscoroutinefunction(original) else call

    return wrapper


def as_scope(begin: Begin) -> Wrapper:
    """For a whole graph, crew or flow, which is never run again: it holds finished work."""

    def wrapper(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with begun(begin, *args, **kwargs) or nullcontext():
                return original(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            with begun(begin, *args, **kwargs) or nullcontext():
                return await original(*args, **kwargs)

        return acall if inspect.iscoroutinefunction(original) else call

    return wrapper


def as_stream(begin: Function, *, awaited: bool = True) -> Wrapper:
    """For a generator function, sync or async. `begin` gets a function that starts the stream,
    and then the call's arguments. It returns the watched stream, or None."""

    def wrapper(original: Function) -> Function:
        def stream(*args: Any, **kwargs: Any) -> Any:
            start = partial(original, *args, **kwargs)
            return begun(begin, start, *args, **kwargs) or start()

        return arelay(stream) if awaited else relay(stream)

    return wrapper


def inside(around: Callable[..., AbstractContextManager[object]]) -> Wrapper:
    """In a watched run, makes the call inside the context manager `around(step, *args)`."""

    def wrapper(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (step := current()) is None:
                return original(*args, **kwargs)
            with around(step, *args):
                return original(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            if (step := current()) is None:
                return await original(*args, **kwargs)
            with around(step, *args):
                return await original(*args, **kwargs)

        return acall if inspect.iscoroutinefunction(original) else call

    return wrapper

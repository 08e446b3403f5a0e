"""Wraps a method in a class and in all its subclasses, those yet to be defined too.

Agents, tools and model clients override their bases' methods, so wrapping a base is not enough.
Families go by name, which imports nothing: `install` runs in the middle of AutoGen's own imports.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from stallwatch import Step
from stallwatch.adapter import closing_stream, guarded

Wrapper = Callable[[Any], Any]

_WRAPPED = "_stallwatch_wrapped"


def belongs_to(kind: type, family: str) -> bool:
    """Whether a class is, or derives from, AutoGen's class of this name."""
    return any(
        base.__name__ == family and base.__module__.startswith("autogen_") for base in kind.__mro__
    )


def wrap_methods(kind: type, wrappers: Mapping[str, Wrapper]) -> None:
    """Wrap what a class defines or inherits, unless that is wrapped already."""
    for name, wrapper in wrappers.items():
        method = inspect.getattr_static(kind, name, None)
        if not inspect.isfunction(method) or getattr(method, "__isabstractmethod__", False):
            continue
        # `functools.wraps` copies attributes, so the flag holds the function that it is true of.
        if getattr(method, _WRAPPED, None) is not method:
            wrapped = functools.wraps(method)(wrapper(method))
            setattr(wrapped, _WRAPPED, wrapped)
            setattr(kind, name, wrapped)


def for_each_subclass(root: Any, visit: Callable[[type], None]) -> None:
    """Visit a class's subclasses now, bases first, and each later one as it is defined."""
    own = vars(root).get("__init_subclass__")

    def on_subclass(kind: Any, /, **options: Any) -> None:
        following = own.__get__(None, kind) if own else super(root, kind).__init_subclass__
        following(**options)
        with guarded("wrapping a class"):
            visit(kind)

    root.__init_subclass__ = classmethod(on_subclass)
    found = list(root.__subclasses__())
    for kind in found:
        found += kind.__subclasses__()
    for kind in sorted(set(found), key=lambda kind: len(kind.__mro__)):
        with guarded("wrapping a class"):
            visit(kind)


def as_step(begin: Callable[..., Step | None]) -> Wrapper:
    """Runs a coroutine method as the step that `begin` makes of its arguments, if any."""

    def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        async def call(*args: Any, **kwargs: Any) -> Any:
            step = None
            with guarded("opening a step"):
                step = begin(*args, **kwargs)
            if step is None:
                return await original(*args, **kwargs)
            return await step.acall(original, *args, **kwargs)

        return call

    return wrapper


def as_stream(begin: Callable[..., AsyncIterator[Any] | None]) -> Wrapper:
    """For a streaming method. `begin` gets a function that starts the stream, and then the
    method's arguments. It returns the watched stream, or None."""

    def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            make, watched = functools.partial(original, *args, **kwargs), None
            with guarded("opening a step"):
                watched = begin(make, *args, **kwargs)
            async with closing_stream(watched or make()) as items:
                async for item in items:
                    yield item

        return stream

    return wrapper

"""`watched`: makes a step of any callable."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CoroutineType
from typing import Any, TypeVar, cast, overload

from stallwatch.tracking.steps import Step, current
from stallwatch.tracking.streams import aiterate, arelay, iterate, relay
from stallwatch.watchdog import Watchdog, default_watchdog

F = TypeVar("F", bound=Callable[..., Any])


@overload
def watched(fn: F, /, *, name: str | None = None, watchdog: Watchdog | None = None) -> F: ...
@overload
def watched(*, name: str | None = None, watchdog: Watchdog | None = None) -> Callable[[F], F]: ...
def watched(
    fn: F | None = None, /, *, name: str | None = None, watchdog: Watchdog | None = None
) -> F | Callable[[F], F]:
    """Make each call a step of the current run. Outside a run, each call is a run of its own.

    The step's input is its only argument, or else a tuple of the positional arguments, or a dict
    of the keyword arguments, or a pair of both. Each item of a generator is progress.
    """
    if fn is None:
        return lambda fn: watched(fn, name=name, watchdog=watchdog)
    if not callable(fn):
        raise TypeError(f"watched takes a callable, got {type(fn).__name__}; pass a name as name=")
    inner = fn.func if isinstance(fn, functools.partial) else fn
    title = name or str(getattr(inner, "__name__", type(inner).__name__))

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        if kwargs:
            given: object = (args, kwargs) if args else kwargs
        else:
            given = args[0] if len(args) == 1 else args or None
        parent = current()
        if parent is None or (watchdog is not None and parent.run.host is not watchdog.engine):
            run = (watchdog or default_watchdog()).run(title)
            run.input = given
            return run
        return Step(title, parent, "tool", None, given)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = begin(args, kwargs).call(fn, *args, **kwargs)
        return finish([result], args, kwargs) if type(result) is CoroutineType else result

    async def finish(made: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a plain function that returns a coroutine, as many decorators do."""
        return await begin(args, kwargs).acall(lambda: made.pop() if made else fn(*args, **kwargs))

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await begin(args, kwargs).acall(fn, *args, **kwargs)

    def stream(read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        step = begin(args, kwargs)
        return read(step, lambda: fn(*args, **kwargs), lambda _: step.progress())

    shells: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.iscoroutinefunction, acall),
        (inspect.isasyncgenfunction, arelay(functools.partial(stream, aiterate))),
        (inspect.isgeneratorfunction, relay(functools.partial(stream, iterate))),
    ]
    method = type(inner).__call__
    shell = next((shell for fits, shell in shells if fits(fn) or fits(method)), call)
    return cast(F, functools.wraps(fn)(shell))

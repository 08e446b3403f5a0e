"""Runs a generator as a step.

The step is current, and can be interrupted, only while the generator runs. Between items it is
parked: a reader that is slow is no stall. Until its first item is out, it can be retried, and a
fallback's value stands as its only item. What the reader sends or throws reaches the generator.
"""

from __future__ import annotations

import sys
from asyncio import CancelledError
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable
from types import AsyncGeneratorType
from typing import Any, Generic, Self, TypeVar

from stallwatch.tracking.steps import CURRENT, Step

T = TypeVar("T")

_END: Any = object()


class _Source:
    """The generator of the latest attempt."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make
        self.items: Any = None
        self.result: Any = None
        self.next: Any = None  # the job that gets its next item, with no Python frame of its own

    def _run(self, items: Any) -> Generator[Any, Any, None]:
        self.result = yield from items

    def first(self) -> Any:
        self.items = self._run(self.make())
        self.next = (next, (self.items, _END), {})
        return next(self.items, _END)

    async def afirst(self) -> Any:
        self.items = aiter(self.make())
        # `anext` with a default restarts the awaitable of a hand-written iterator at each wake.
        native = type(self.items) is AsyncGeneratorType
        call = (anext, (self.items, _END)) if native else (_apull, (anext, self.items))
        self.next = (*call, {})
        return await _apull(_first_anext, self.items)


def _pull(advance: Callable[..., Any], *args: Any) -> Any:
    try:
        return advance(*args)
    except StopIteration:
        return _END


async def _apull(advance: Callable[..., Any], *args: Any) -> Any:
    try:
        return await advance(*args)
    except StopAsyncIteration:
        return _END


class _Running:
    """Entered for each stretch in which the generator runs."""

    __slots__ = ("clock", "closing", "run", "step", "token")

    def __init__(self, step: Step) -> None:
        self.step, self.run, self.clock, self.closing = step, step.run, step.run.clock, False

    def __enter__(self) -> None:
        step, run = self.step, self.run
        if step.parked:
            now = self.clock()
            if step is run:  # the reader's time doesn't count, but an item is no progress in itself
                moved = run.moved
                run.moved = now if moved >= step.alive else moved + now - step.alive
            step.alive = now
            step.parked = False
            if now + run.settle < run.due:
                run.look_by(now + run.settle)
        if step.recovery is not None and not self.closing:
            step.heartbeat()
        self.token = step.bind()

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        step = self.step
        step.job = None  # an item that is out can't be taken back
        step.alive = now = self.clock()
        if step.parent is not None:
            step.parent.alive = now
        step.parked = True
        if kind is not GeneratorExit:
            CURRENT.reset(self.token)


def iterate(
    step: Step,
    make: Callable[[], Iterable[T]],
    each: Callable[[T], object] | None = None,
    *,
    retry: bool = True,
) -> Generator[T, Any, Any]:
    """Yield the items of `make()` as `step`, showing each to `each` first."""
    source, running, origin = _Source(make), _Running(step), step.origin
    job: Any = (source.first, (), {})
    step.job = first = job if retry else None
    step.open()
    try:
        try:
            while True:
                with running:
                    out = [step.attempt(job)]  # in a list, to keep no item alive once it is out
                if out[0] is _END:
                    break
                if each is not None:
                    each(out[0])
                if origin is not None and origin.restartable:
                    step.job = first
                if step.recovery is not None and step.recovery.replaced:
                    yield out.pop()
                    break
                try:
                    sent = yield out.pop()
                except GeneratorExit:
                    raise
                except BaseException as thrown:
                    job = (_pull, (source.items.throw, thrown), {})
                else:
                    job = source.next
                    if sent is not None:
                        job = (_pull, (source.items.send, sent), {})
        finally:
            if source.items is not None:
                running.closing = True
                with running:
                    source.items.close()
    except BaseException as error:
        step.close(None if isinstance(error, GeneratorExit) else error)
        raise
    step.close()
    return source.result


async def aiterate(
    step: Step,
    make: Callable[[], AsyncIterable[T]],
    each: Callable[[T], object] | None = None,
    *,
    retry: bool = True,
) -> AsyncGenerator[T, Any]:
    source, running, origin = _Source(make), _Running(step), step.origin
    job: Any = (source.afirst, (), {})
    step.job = first = job if retry else None
    step.open()
    try:
        try:
            while True:
                with running:
                    out = [await step.aattempt(job)]
                if out[0] is _END:
                    break
                if each is not None:
                    each(out[0])
                if origin is not None and origin.restartable:
                    step.job = first
                if step.recovery is not None and step.recovery.replaced:
                    yield out.pop()
                    break
                try:
                    sent = yield out.pop()
                except GeneratorExit:
                    raise
                except BaseException as thrown:
                    if not hasattr(source.items, "athrow"):
                        raise
                    job = (_apull, (source.items.athrow, thrown), {})
                else:
                    job = source.next
                    if sent is not None:
                        job = (_apull, (source.items.asend, sent), {})
        finally:
            running.closing = True
            with running:
                await _aclose(source.items)
    except BaseException as error:
        step.close(None if isinstance(error, GeneratorExit) else error)
        raise
    step.close()


def relay(start: Callable[..., Iterable[T]]) -> Callable[..., Generator[T, Any, Any]]:
    """A generator function that stands for whichever stream `start` makes of its arguments."""

    def stream(*args: Any, **kwargs: Any) -> Generator[T, Any, Any]:
        return (yield from start(*args, **kwargs))

    return stream


def arelay(start: Callable[..., AsyncIterable[T]]) -> Callable[..., AsyncGenerator[T, Any]]:
    """`relay` for async generators, which have no `yield from`."""

    async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[T, Any]:
        items: Any = aiter(start(*args, **kwargs))
        try:
            coming = _first_anext(items)
            while True:
                try:
                    out = [await coming]
                except StopAsyncIteration:
                    return
                try:
                    sent = yield out.pop()
                except GeneratorExit:
                    raise
                except BaseException as thrown:
                    if not hasattr(items, "athrow"):
                        raise
                    coming = items.athrow(thrown)
                else:
                    coming = items.__anext__() if sent is None else items.asend(sent)
        finally:
            await _aclose(items)

    return stream


def _first_anext(items: Any) -> Any:
    """Start a generator that ours will close. asyncio would close it too, at the same time."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return items.__anext__()
    finally:
        sys.set_asyncgen_hooks(*hooks)


async def _aclose(items: Any) -> None:
    if hasattr(items, "aclose") and not getattr(items, "ag_running", False):
        await items.aclose()


class closing_stream(Generic[T]):
    """`contextlib.aclosing` for a generator that another one passes on."""

    def __init__(self, items: AsyncIterable[T]) -> None:
        self.items = aiter(items)
        self.started = False

    async def __aenter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[T]:
        if self.started:
            return self.items.__anext__()
        self.started = True
        first: Awaitable[T] = _first_anext(self.items)
        return first

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        items: Any = self.items
        # asyncio cancels a generator that is left behind as its loop ends, and allows it no wait.
        if isinstance(error, CancelledError) and getattr(items, "ag_frame", None):
            await items.athrow(error)
        await _aclose(items)

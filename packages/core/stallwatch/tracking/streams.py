"""Runs a generator as a step.

The step is current, and can be interrupted, only while the generator runs. Between items it is
parked: a reader that is slow is no stall. Until its first item is out, it can be retried.
"""

from __future__ import annotations

import sys
from asyncio import CancelledError
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

from stallwatch.tracking.steps import CURRENT, Job, Step

T = TypeVar("T")


class _Source:
    """The generator of the latest attempt."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make
        self.items: Any = None
        self.result: Any = None

    def first(self) -> tuple[Any, ...]:
        self.items = iter(self.make())
        return self.pull(next, self.items)

    def pull(self, advance: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        try:
            return (advance(*args),)
        except StopIteration as end:
            self.result = end.value
            return ()

    async def afirst(self) -> tuple[Any, ...]:
        self.items = aiter(self.make())
        return await self.apull(_first_anext, self.items)

    async def apull(self, advance: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        try:
            return (await advance(*args),)
        except StopAsyncIteration:
            return ()

    def replaced_by(self, adopt: Callable[[Any], Any] | None, empty: Any) -> Callable[[Any], Any]:
        """A fallback's value stands as the stream's only item."""

        def only_item(value: Any) -> tuple[Any, ...]:
            self.items = empty()
            return (adopt(value) if adopt else value,)

        return only_item


def _nothing() -> Iterator[Any]:
    yield from ()


async def _anothing() -> AsyncGenerator[Any, None]:
    for item in _nothing():
        yield item


@contextmanager
def _opened(step: Step) -> Iterator[None]:
    step.open()
    try:
        yield
    except GeneratorExit:
        step.close()
        raise
    except BaseException as error:
        step.close(error)
        raise
    step.close()


class _Turn:
    """One stretch in which the generator runs."""

    __slots__ = ("closing", "step", "token")

    def __init__(self, step: Step, closing: bool) -> None:
        self.step, self.closing = step, closing

    def __enter__(self) -> None:
        step = self.step
        run = step.run
        if step.parked:
            now = run.clock()
            if step is run:  # the reader's time doesn't count, but an item is no progress in itself
                run.moved += now - max(run.moved, step.alive)
            step.alive = now
            step.parked = False
            if now + run.settle < run.due:
                run.look_by(now + run.settle)
        if step.order is not None and not self.closing:
            step.heartbeat()
        self.token = step.bind()

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        step = self.step
        step.job = None  # an item that is out can't be taken back
        step.alive = step.run.clock()
        if step.parent is not None:
            step.parent.alive = step.alive
        step.parked = True
        if not isinstance(error, GeneratorExit):
            CURRENT.reset(self.token)


def iterate(
    step: Step,
    make: Callable[[], Iterable[T]],
    each: Callable[[T], object] | None = None,
    *,
    retry: bool = True,
) -> Generator[T, Any, Any]:
    """Yield the items of `make()` as `step`, showing each to `each` first."""
    source = _Source(make)
    step.adopt = source.replaced_by(step.adopt, _nothing)
    job: Job = (source.first, (), {})
    step.job = job if retry else None
    with _opened(step):
        try:
            while True:
                with _Turn(step, closing=False):
                    got = step.attempt(job)
                if not got:
                    return source.result
                if each is not None:
                    each(got[0])
                try:
                    sent = yield got[0]
                except Exception as thrown:
                    job = (source.pull, (source.items.throw, thrown), {})
                else:
                    args = (next, source.items) if sent is None else (source.items.send, sent)
                    job = (source.pull, args, {})
        finally:
            if hasattr(source.items, "close"):
                with _Turn(step, closing=True):
                    source.items.close()


async def aiterate(
    step: Step,
    make: Callable[[], AsyncIterable[T]],
    each: Callable[[T], object] | None = None,
    *,
    retry: bool = True,
) -> AsyncGenerator[T, Any]:
    source = _Source(make)
    step.adopt = source.replaced_by(step.adopt, _anothing)
    job: Job = (source.afirst, (), {})
    step.job = job if retry else None
    with _opened(step):
        try:
            while True:
                with _Turn(step, closing=False):
                    got = await step.aattempt(job)
                if not got:
                    return
                if each is not None:
                    each(got[0])
                try:
                    sent = yield got[0]
                except (Exception, CancelledError) as thrown:
                    job = (source.apull, (source.items.athrow, thrown), {})
                else:
                    args = (anext, source.items) if sent is None else (source.items.asend, sent)
                    job = (source.apull, args, {})
        finally:
            with _Turn(step, closing=True):
                await _aclose(source.items)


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

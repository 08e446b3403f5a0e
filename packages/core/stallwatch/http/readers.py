"""The two ways to wait on a request, and the body that its response hands to the caller."""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from stallwatch.http.attempts import Attempts
from stallwatch.http.content import EVENT_ENDS
from stallwatch.tracking.steps import current
from stallwatch.tracking.streams import closing_stream


class Reader(ABC):
    """The waits of one attempt, and then the body of its response."""

    def __init__(self, attempts: Attempts) -> None:
        self.attempts, self.exchange = attempts, attempts.exchange
        self.held: list[bytes] = []  # read before the caller got the response
        self.finished = False
        self._stream: Any = None
        self._source: Any = None  # the one iterator over the stream

    @abstractmethod
    async def wait(self, call: Callable[..., Any], *args: Any) -> Any:
        """Make one of the library's calls, within the deadlines."""

    @abstractmethod
    async def _next(self) -> Any: ...

    @abstractmethod
    async def drop(self) -> None: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    def attach(self, stream: Any) -> None:
        self._stream = stream

    async def pull(self) -> bytes | None:
        """The next chunk, or None at the end."""
        self.exchange.busy = True
        chunk: bytes | None = await self._next()
        self.exchange.busy = False
        self.note(chunk)
        return chunk

    def note(self, chunk: bytes | None) -> None:
        exchange = self.exchange
        if chunk is not None:
            exchange.saw(chunk)
            if exchange.pieces == 1:
                self.attempts.content_began()
        elif exchange.aborted:  # a socket that was shut down reads like the end
            raise self.attempts.library.ReadError("stallwatch stopped the step of this request")
        else:
            self.finished = True
            exchange.ended()

    @contextmanager
    def _handing_over(self) -> Iterator[list[bytes]]:
        """Around the caller's reading of the body. Gives the chunks that come first."""
        self.exchange.join(current())
        self.exchange.thread = threading.get_ident()
        held, self.held = self.held, []
        try:
            yield held
            if not self.finished:
                self.note(None)
        except GeneratorExit:
            raise
        except BaseException as error:
            if (raised := self.attempts.cut(error)) is error:
                raise
            raise raised from None
        finally:
            self._source = None  # dropping it frees the connection, as it would without us
            self.attempts.closed()


class BlockingReader(Reader):
    async def wait(self, call: Callable[..., Any], *args: Any) -> Any:
        deadlines = self.exchange.deadlines
        return call(*args) if deadlines is None else deadlines.block(call, *args)

    def _chunks(self) -> Iterator[bytes]:
        source: Iterator[bytes] = self._source or iter(self._stream)
        self._source = source
        if (deadlines := self.exchange.deadlines) is None:
            return source
        return iter(functools.partial(deadlines.block, next, source, None), None)

    async def _next(self) -> Any:
        return next(self._chunks(), None)

    async def drop(self) -> None:
        self._stream.close()

    async def sleep(self, seconds: float) -> None:
        threading.Event().wait(seconds)  # which recovery can wake, unlike time.sleep

    def __iter__(self) -> Iterator[bytes]:
        exchange = self.exchange
        with self._handing_over() as held:
            yield from held
            exchange.busy = True
            for chunk in () if self.finished else self._chunks():
                exchange.busy = False
                if monotonic() > exchange.burst_until or not chunk.endswith(EVENT_ENDS):
                    self.note(chunk)
                yield chunk
                exchange.busy = True

    def close(self) -> None:
        self.attempts.closed()
        self._stream.close()


class AwaitingReader(Reader):
    async def wait(self, call: Callable[..., Any], *args: Any) -> Any:
        deadlines = self.exchange.deadlines
        return await (call(*args) if deadlines is None else deadlines.ablock(call, *args))

    def _chunks(self) -> Any:
        self._source = self._source or aiter(self._stream)
        return self._source if self.exchange.deadlines is None else _Bounded(self, self._source)

    async def _next(self) -> Any:
        return await anext(self._chunks(), None)

    async def drop(self) -> None:
        async with closing_stream(self._source):
            await self._stream.aclose()

    async def sleep(self, seconds: float) -> None:
        import anyio

        await anyio.sleep(seconds)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        exchange = self.exchange
        with self._handing_over() as held:
            for early in held:
                yield early
            if self.finished:
                return
            exchange.busy = True
            async for chunk in self._chunks():
                exchange.busy = False
                if monotonic() > exchange.burst_until or not chunk.endswith(EVENT_ENDS):
                    self.note(chunk)
                yield chunk
                exchange.busy = True

    async def aclose(self) -> None:
        self.attempts.closed()
        await self._stream.aclose()


class _Bounded:
    """An async iterator whose every step keeps the deadlines."""

    def __init__(self, reader: Reader, source: AsyncIterator[bytes]) -> None:
        self._reader, self._source = reader, source

    def __aiter__(self) -> _Bounded:
        return self

    def __anext__(self) -> Any:
        return self._reader.wait(anext, self._source)


@functools.cache
def reader_class(reader: Any, byte_stream: Any) -> type[Reader]:
    """Each library accepts only its own kind of stream as a body."""
    return type(reader.__name__, (reader, byte_stream), {})

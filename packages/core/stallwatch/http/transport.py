"""Sends a request through a transport of httpx or httpx2, sync or async.

`_send` is the one course of events. It awaits only its `Reader`, and the blocking reader never
suspends, so a thread runs the same coroutine to its end in one go.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

from stallwatch.engine.engine import Engine
from stallwatch.http.attempts import Attempts
from stallwatch.http.deadlines import reach_sockets
from stallwatch.http.exchange import KEY
from stallwatch.http.readers import AwaitingReader, BlockingReader, Reader, reader_class
from stallwatch.http.rules import Rules, rules_of
from stallwatch.model.guard import guarded
from stallwatch.tracking.steps import current

MAX_HELD = 32 << 20  # bytes; the rest of a longer reply goes to the caller as it comes

Send = Callable[[Any], Any]


async def _send(attempts: Attempts, send: Send, request: Any, kind: type[Reader]) -> Any:
    while (instead := attempts.begin()) is None:
        reader, exchange = kind(attempts), attempts.exchange
        try:
            response = await _attempt(reader, send, request)
        except BaseException as error:
            pause, response = attempts.broke(error), None
        else:
            body = b"".join(reader.held) if reader.finished and exchange.status >= 400 else None
            pause = attempts.rejected(response, body) if exchange.status >= 400 else None
        if pause is None:
            return attempts.outcome() if response is None else response
        if response is not None:
            await reader.drop()
        with attempts.backing_off():
            await reader.sleep(0 if attempts.is_shut_out else pause)
    return instead


async def _attempt(reader: Reader, send: Send, request: Any) -> Any:
    attempts, exchange, own = reader.attempts, reader.exchange, request.extensions
    request.extensions = exchange.extensions(own, awaited=isinstance(reader, AwaitingReader))
    try:
        response = await reader.wait(send, request)
    finally:
        request.extensions = own
    exchange.responded(response)
    reader.attach(response.stream)
    if response.is_closed or exchange.status == 101:  # from a mock, or no longer HTTP
        reader.note(None)
        if not exchange.refused:
            attempts.closed()
        return response
    response.stream = reader
    if attempts.holds_back:
        try:
            await _hold(reader, response)
        except BaseException:
            await reader.drop()
            raise
    return response


async def _hold(reader: Reader, response: Any) -> None:
    """Read up to the first real content, or all of a reply that the caller reads in one piece."""
    exchange, target, size = reader.exchange, reader.attempts.target, 0
    is_json = response.headers.get("content-type", "").lower().startswith("application/json")
    whole = exchange.status >= 400 or (is_json and target.sdk and not target.wants_stream)
    while (whole or not exchange.pieces) and size < MAX_HELD:
        if (chunk := await reader.pull()) is None:
            break
        reader.held.append(chunk)
        size += len(chunk) + 64  # what a dripped byte takes up in the list


def _attempts(
    library: Any, transport: Any, request: Any, rules: Rules | None, engine: Engine | None
) -> Attempts | None:
    """None for a request that is no business of ours, or that an outer transport has in hand."""
    step = current()
    if (step is None and rules is None) or KEY in request.extensions:
        return None
    with guarded("looking at a request"):
        if step is not None:
            own = cast(Engine, step.run.host)
            engine, rules = engine or own, rules or rules_of(own)
        if rules is not None:
            reach_sockets(library.__name__)
        return Attempts(library, transport, request, step, rules, engine)
    return None


def handler(
    library: Any, original: Any, rules: Rules | None = None, engine: Engine | None = None
) -> Callable[[Any, Any], Any]:
    """A transport's `handle_request`, watched."""
    kind = reader_class(BlockingReader, library.SyncByteStream)

    @functools.wraps(original)
    def handle_request(self: Any, request: Any) -> Any:
        if (attempts := _attempts(library, self, request, rules, engine)) is None:
            return original(self, request)
        try:
            _send(attempts, functools.partial(original, self), request, kind).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a blocking reader never suspends")

    return handle_request


def async_handler(
    library: Any, original: Any, rules: Rules | None = None, engine: Engine | None = None
) -> Callable[[Any, Any], Any]:
    """A transport's `handle_async_request`, watched."""
    kind = reader_class(AwaitingReader, library.AsyncByteStream)

    @functools.wraps(original)
    async def handle_async_request(self: Any, request: Any) -> Any:
        if (attempts := _attempts(library, self, request, rules, engine)) is None:
            return await original(self, request)
        return await _send(attempts, functools.partial(original, self), request, kind)

    return handle_async_request

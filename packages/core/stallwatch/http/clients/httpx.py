"""httpx and httpx2, sync and async. The hook is the transport, which every client goes through."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stallwatch.cpython.patches import replaced
from stallwatch.http import errors, sending
from stallwatch.http.attempts import Attempts
from stallwatch.http.deadlines import Deadlines
from stallwatch.http.exchange import Exchange
from stallwatch.http.rules import Rules
from stallwatch.http.target import Target
from stallwatch.http.waiting import block, suspend
from stallwatch.tracking.steps import current
from stallwatch.tracking.streams import closing_stream

KEY = "stallwatch"  # the request extension that holds its exchange

_PHASES = {
    "connect_tcp.started": "connect",
    "connect_unix_socket.started": "connect",
    "start_tls.started": "tls",
    "send_connection_init.started": "sending",
    "send_request_headers.started": "sending",
    "receive_response_headers.started": "reply",
}
_TIMEOUTS = {"pool": "PoolTimeout", "connect": "ConnectTimeout", "tls": "ConnectTimeout"}


@contextmanager
def patched(library: Any) -> Iterator[None]:
    blocking, awaiting = library.HTTPTransport, library.AsyncHTTPTransport
    handle = handler(library, blocking.handle_request)
    handle_async = async_handler(library, awaiting.handle_async_request)
    with (
        replaced(blocking, "handle_request", handle),
        replaced(awaiting, "handle_async_request", handle_async),
    ):
        yield


def handler(library: Any, original: Any, rules: Rules | None = None) -> Callable[[Any, Any], Any]:
    """A transport's `handle_request`, watched."""
    kind = _request_class(library, _BlockingBody)

    @functools.wraps(original)
    def handle_request(self: Any, request: Any) -> Any:
        if rules is not None or current() is not None:
            ours = kind(original, self, request)
            if attempts := sending.attempts_for(ours, rules):
                return sending.send_blocking(ours, attempts)
        return original(self, request)

    return handle_request


def async_handler(
    library: Any, original: Any, rules: Rules | None = None
) -> Callable[[Any, Any], Any]:
    """A transport's `handle_async_request`, watched."""
    kind = _request_class(library, _AwaitedBody)

    @functools.wraps(original)
    async def handle_async_request(self: Any, request: Any) -> Any:
        if rules is not None or current() is not None:
            ours = kind(original, self, request)
            if attempts := sending.attempts_for(ours, rules):
                return await sending.send(ours, attempts)
        return await original(self, request)

    return handle_async_request


@functools.cache
def _request_class(library: Any, body: Any) -> Any:
    blocking = body is _BlockingBody
    stream = library.SyncByteStream if blocking else library.AsyncByteStream
    names = ("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError")
    members = {
        "library": library,
        "blocking": blocking,
        "body": type(body.__name__, (body, stream), {}),  # it accepts only its own kind of stream
        "network_errors": tuple(getattr(library, name) for name in names),
        "timeout_errors": (library.TimeoutException,),
    }
    return type("Request", (_Request,), members)


class _Request(sending.Request):
    library: Any
    body: type[_Body]

    def __init__(self, handle: Any, transport: Any, request: Any) -> None:
        self._handle, self._transport, self._request = handle, transport, request

    def target(self, *, in_model_step: bool) -> Target:
        request, url = self._request, self._request.url
        host, path = url.netloc.decode("ascii"), url.raw_path.decode("ascii")
        headers, body = dict(request.headers.items()), getattr(request, "_content", None)
        return Target(
            request.method, url.scheme, host, path, headers, body, in_model_step=in_model_step
        )

    async def send(self, attempts: Attempts) -> tuple[Any, sending.Reply]:
        request, exchange, own = self._request, attempts.exchange, self._request.extensions
        if (pool := getattr(self._transport, "_pool", None)) is not None:
            exchange.phase, exchange.pool_holders = "pool", functools.partial(_holders, pool)
        request.extensions = _extensions(exchange, own)
        try:
            if self.blocking:
                response = block(exchange, self._handle, self._transport, request)
            else:
                response = await suspend(exchange, self._handle, self._transport, request)
        finally:
            request.extensions = own
        body = self.body(attempts, response, self.library)
        if response.is_closed or exchange.status == 101:  # from a mock, or no longer HTTP
            body.note(None)
        else:
            response.stream = body
        return response, body

    def native(self, error: Exception, phase: str) -> Exception:
        if isinstance(error, TimeoutError):
            name = _TIMEOUTS.get(phase, "ReadTimeout")
        else:
            name = "ConnectError" if isinstance(error, errors.CircuitOpen) else "ReadError"
        return errors.also(getattr(self.library, name), error)

    def response(self, status: int, headers: dict[str, str], body: bytes) -> Any:
        return self.library.Response(status, headers=headers, content=body)


def _holders(pool: Any) -> list[Exchange | None]:
    requests = [each for each in list(pool._requests) if each.connection is not None]
    return [each.request.extensions.get(KEY) for each in requests]


def _extensions(exchange: Exchange, own: dict[str, Any]) -> dict[str, Any]:
    """The request's extensions, with httpcore's `trace` set to report the phases."""
    exchange.timeouts, own_trace = own.get("timeout", {}), own.get("trace")

    def trace(event: str, info: dict[str, Any]) -> Any:
        protocol, _, name = event.partition(".")
        if phase := _PHASES.get(name):
            at_proxy = getattr(info.get("request"), "method", None) == b"CONNECT"
            exchange.shared = protocol == "http2"
            exchange.enter("connect" if at_proxy else phase)
        return None if own_trace is None else own_trace(event, info)

    async def atrace(event: str, info: dict[str, Any]) -> None:
        if (theirs := trace(event, info)) is not None:
            await theirs

    extensions = {**own, KEY: exchange, "trace": trace if exchange.blocking else atrace}
    if exchange.deadlines is not None:
        extensions["timeout"] = _Timeouts(exchange.timeouts, exchange.deadlines)
    return extensions


class _Timeouts(dict[str, Any]):
    """httpcore's `timeout` extension. It reads through, since an SDK may change its own later."""

    def __init__(self, own: dict[str, Any], deadlines: Deadlines) -> None:
        super().__init__(own)
        self._own, self._deadlines = own, deadlines

    def get(self, name: str, default: Any = None) -> Any:
        timeout, deadlines = self._own.get(name, default), self._deadlines
        if name not in ("pool", "connect"):
            return timeout
        return deadlines.shorten(timeout, deadlines.limits.connect if name == "connect" else None)


class _Body(sending.Reply):
    """Takes the place of a response's stream."""

    def __init__(self, attempts: Attempts, response: Any, library: Any) -> None:
        super().__init__(attempts, response, response.status_code, library)
        self._stream = response.stream
        self._held: list[bytes] = []  # read before the caller got the response
        self._source: Any = None  # the one iterator over the stream

    def _keep(self, chunk: bytes | None) -> bool:
        self.note(chunk)
        if chunk is not None:
            self._held.append(chunk)
        return True

    @contextmanager
    def _handing_over(self) -> Iterator[list[bytes]]:
        """Around the caller's reading of the body. Gives the chunks that come first."""
        self.attempts.join(current())
        held, self._held = self._held, []
        try:
            yield held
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


class _BlockingBody(_Body):
    def _chunks(self) -> Iterator[bytes]:
        source: Iterator[bytes] = self._source or iter(self._stream)
        self._source, exchange = source, self.exchange
        if exchange.deadlines is None and not exchange.shared:
            return source
        return iter(functools.partial(block, exchange, next, source, None), None)

    async def read_ahead(self) -> bool:
        return self._keep(next(self._chunks(), None))

    async def drop(self) -> None:
        self.exchange.socket = None
        self._stream.close()

    def __iter__(self) -> Iterator[bytes]:
        exchange = self.exchange
        with self._handing_over() as held:
            yield from held
            exchange.busy = True
            for chunk in () if self.finished else self._chunks():
                exchange.busy = False
                if not exchange.is_in_burst(chunk):
                    self.note(chunk)
                yield chunk
                exchange.busy = True
                if exchange.stopped:
                    break

    def close(self) -> None:
        self.attempts.closed()
        self._stream.close()


class _AwaitedBody(_Body):
    def _chunks(self) -> Any:
        self._source = self._source or aiter(self._stream)
        bounded = self.exchange.deadlines is not None
        return _Bounded(self.exchange, self._source) if bounded else self._source

    async def read_ahead(self) -> bool:
        return self._keep(await anext(self._chunks(), None))

    async def drop(self) -> None:
        async with closing_stream(self._source):
            await self._stream.aclose()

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
                if not exchange.is_in_burst(chunk):
                    self.note(chunk)
                yield chunk
                exchange.busy = True

    async def aclose(self) -> None:
        self.attempts.closed()
        await self._stream.aclose()


class _Bounded:
    """An async iterator whose every step keeps the deadlines."""

    def __init__(self, exchange: Exchange, source: AsyncIterator[bytes]) -> None:
        self._exchange, self._source = exchange, source

    def __aiter__(self) -> _Bounded:
        return self

    def __anext__(self) -> Any:
        return suspend(self._exchange, anext, self._source)

"""aiohttp 3.12 and later, and with it async Gemini and async LiteLLM.

The hook is a client middleware, placed innermost, so that it gets each request that goes on the
wire. A body is watched through its timer, which aiohttp enters around each wait for more of it and
consults before each read.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from types import SimpleNamespace
from typing import Any

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy

from stallwatch.cpython.patches import replaced
from stallwatch.http import errors, sending
from stallwatch.http.attempts import Attempts
from stallwatch.http.deadlines import Expired
from stallwatch.http.target import Target
from stallwatch.http.waiting import WAITING, suspend
from stallwatch.model.guard import guarded
from stallwatch.tracking.steps import current


@contextmanager
def patched(library: Any) -> Iterator[None]:
    session, connector = library.ClientSession, library.BaseConnector
    if not hasattr(library, "ClientMiddlewareType"):
        yield
        return
    request, wait_in_pool = session._request, connector._wait_for_available_connection

    @functools.wraps(request)
    async def _request(self: Any, *args: Any, **options: Any) -> Any:
        if current() is not None:
            own = (
                self._middlewares if options.get("middlewares") is None else options["middlewares"]
            )
            options["middlewares"] = (*(own or ()), functools.partial(_middleware, self, options))
        return await request(self, *args, **options)

    @functools.wraps(wait_in_pool)
    async def _wait_for_available_connection(*args: Any, **options: Any) -> Any:
        if (exchange := WAITING.get()) is None:
            return await wait_in_pool(*args, **options)
        exchange.enter("pool")
        result = await wait_in_pool(*args, **options)
        exchange.enter("connect")
        return result

    with (
        replaced(session, "_request", _request),
        replaced(connector, "_wait_for_available_connection", _wait_for_available_connection),
    ):
        yield


async def _middleware(session: Any, options: dict[str, Any], request: Any, handler: Any) -> Any:
    ours = _Request(session, options, request, handler)
    attempts = sending.attempts_for(ours)
    return await (handler(request) if attempts is None else sending.send(ours, attempts))


class _Request(sending.Request):
    blocking = False
    timeout_errors = (TimeoutError,)
    network_errors = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError)

    def __init__(self, session: Any, options: dict[str, Any], request: Any, handler: Any) -> None:
        self._session, self._request, self._handler = session, request, handler
        unpacks, timeout = options.get("auto_decompress"), options.get("timeout", session.timeout)
        self._unpacks = session.auto_decompress if unpacks is None else unpacks
        if timeout is None or isinstance(timeout, int | float):
            timeout = aiohttp.ClientTimeout(total=timeout)
        self._timeout = timeout if isinstance(timeout, aiohttp.ClientTimeout) else session.timeout

    def target(self, *, in_model_step: bool) -> Target:
        request, url, payload = self._request, self._request.url, self._request.body
        headers = {name.lower(): value for name, value in request.headers.items()}
        body = payload._value if isinstance(payload, aiohttp.BytesPayload) else payload
        return Target(
            request.method,
            url.scheme,
            url.host_port_subcomponent,
            url.raw_path_qs,
            headers,
            body if isinstance(body, bytes) else None,
            in_model_step=in_model_step,
        )

    async def send(self, attempts: Attempts) -> tuple[Any, sending.Reply]:
        request, exchange, timeout = self._request, attempts.exchange, self._timeout
        exchange.unpacked = self._unpacks
        exchange.timeouts = {
            "pool": timeout.connect,
            "connect": timeout.sock_connect or timeout.connect,
            "read": timeout.sock_read,
            "total": timeout.total,
        }

        def sent(_: object) -> None:
            if exchange.phase == "sending":
                exchange.enter("reply")

        async def send(connection: Any) -> Any:
            exchange.enter("sending")
            response = await type(request).send(request, connection)
            if response._writer is None:
                sent(None)
            else:
                response._writer.add_done_callback(sent)
            return response

        exchange.enter("connect")
        request.send = send
        try:
            response = await suspend(exchange, self._handler, request)
        finally:
            del request.send
        return response, _Reply(attempts, response)

    def native(self, error: Exception, phase: str) -> Exception:
        if not isinstance(error, TimeoutError):
            return errors.also(aiohttp.ClientConnectionError, error)
        if phase in ("pool", "connect"):
            return errors.also(aiohttp.ConnectionTimeoutError, error)
        return errors.also(aiohttp.SocketTimeoutError, error)

    def response(self, status: int, headers: dict[str, str], body: bytes) -> Any:
        request, loop = self._request, asyncio.get_running_loop()
        known = {
            "method": request.method,
            "url": request.url,
            "request_info": request.request_info,
            "loop": loop,
            "session": self._session,
            "traces": [],
            "stream_writer": SimpleNamespace(output_size=0),
        }
        names = inspect.signature(aiohttp.ClientResponse).parameters  # they differ by version
        response: Any = aiohttp.ClientResponse(**{name: known.get(name) for name in names})  # type: ignore[arg-type]
        response.version, response.status, response.reason = request.version, status, "stallwatch"
        _set_headers(response, CIMultiDict(headers))
        response.content = aiohttp.StreamReader(_NO_CONNECTION, len(body) + 1, loop=loop)
        response.content.feed_data(body)
        response.content.feed_eof()
        return response

    def forbid_retry(self, response: Any) -> None:
        headers = response.headers.copy()
        headers["x-should-retry"] = "false"
        _set_headers(response, headers)


_NO_CONNECTION: Any = SimpleNamespace(_reading_paused=False, resume_reading=lambda **_: None)


def _set_headers(response: Any, headers: CIMultiDict[str]) -> None:
    response._cache.pop("headers", None)
    response._headers = CIMultiDictProxy(headers)
    if not response._raw_headers:
        response._raw_headers = tuple((k.encode(), v.encode()) for k, v in headers.items())


class _Reply(sending.Reply):
    """Stands in for the timer of a response's `StreamReader`, until the connection is let go."""

    def __init__(self, attempts: Attempts, response: Any) -> None:
        # Whoever asks for a body that is still packed, as LiteLLM does, has httpx unpack it.
        super().__init__(attempts, response, response.status, sys.modules.get("httpx"))
        self._content, self._close = response.content, response.close
        self._seen = 0  # bytes
        self._alarm: asyncio.TimerHandle | None = None
        self._holding = False
        if response.status != 101 and response.content is not aiohttp.EMPTY_PAYLOAD:
            with guarded("watching a body of aiohttp's"):
                self._look()
                if response.connection is not None:
                    self._timer, self._content._timer = self._content._timer, self
                    response.connection.add_callback(self._released)
                return
        self.note(None)

    def _look(self) -> None:
        """Note what has come since the last look. It is at the end of the reader's buffer."""
        content = self._content
        if unseen := content.total_bytes - self._seen:
            self._seen, chunks = content.total_bytes, []
            for chunk in reversed(content._buffer):
                chunks.append(chunk[-unseen:])
                if (unseen := unseen - len(chunk)) <= 0:
                    break
            if chunks and not self.exchange.is_in_burst(data := b"".join(reversed(chunks))):
                self.note(data)
        if content.is_eof():
            self.note(None)

    def _released(self) -> None:
        content = self._content
        content._timer = self._timer
        self._look()
        if isinstance(content.exception(), aiohttp.ClientPayloadError) and not self._holding:
            self.attempts.cut(content.exception())
        self.attempts.closed()

    def assert_timeout(self) -> None:
        self._timer.assert_timeout()
        if self._content.total_bytes != self._seen:
            self._look()

    def __enter__(self) -> None:
        self._timer.__enter__()
        exchange = self.exchange
        if (step := current()) is not exchange.step:
            self.attempts.join(step)
        exchange.busy = True
        if (deadlines := exchange.deadlines) is not None:
            deadlines.__enter__()
            if (left := deadlines.nearest()[0]) < inf:
                self._alarm = asyncio.get_running_loop().call_later(left, self._expire)

    def _expire(self) -> None:
        if (waiter := self._content._waiter) is not None and not waiter.done():
            waiter.set_exception(_TimeIsUp())

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.exchange.busy = False
        if self._alarm is not None:
            self._alarm.cancel()
        if self.exchange.deadlines is not None:
            self.exchange.deadlines.__exit__()
        try:
            self._timer.__exit__(kind, error, traceback)
        except TimeoutError as own:  # the client's total timeout
            self._fail(own)
            raise
        if error is None:
            self._look()
        elif isinstance(error, _TimeIsUp):
            self._fail(Expired())
        elif isinstance(error, Exception):  # after a cancellation, the caller may read on
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        raised = error if self._holding else self.attempts.cut(error)
        if isinstance(error, Expired) and not self._holding:
            self._content.set_exception(raised)  # so that a later read doesn't wait again
        if raised is not error or isinstance(error, Expired):
            raise raised from None

    async def read_ahead(self) -> bool:
        content = self._content
        if (error := content.exception()) is not None:
            raise error
        if content._protocol._reading_paused:
            return False
        self._holding = True
        await content._wait("stallwatch")
        self._holding = False
        return True

    async def drop(self) -> None:
        self._holding = True
        self._close()


class _TimeIsUp(Exception):
    """Wakes the reader at a deadline."""

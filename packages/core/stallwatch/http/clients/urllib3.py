"""urllib3 2, and with it requests and botocore.

The hook is the pool's `_make_request`, which sends one request on one connection. urllib3's own
retries and redirects lie outside it. The response is read through a tap on the socket, below all
the ways in which a caller can read a body, and so the tap sees each byte when it arrives.
"""

from __future__ import annotations

import functools
import http.client
import io
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import urllib3
from urllib3 import exceptions

from stallwatch.cpython.patches import replaced
from stallwatch.http import sending
from stallwatch.http.attempts import Attempts
from stallwatch.http.clients.framing import Framing
from stallwatch.http.deadlines import Expired
from stallwatch.http.exchange import Exchange
from stallwatch.http.target import Target
from stallwatch.http.waiting import read_within_deadlines
from stallwatch.tracking.steps import current

READ_SIZE = 1 << 16


def patched(library: Any) -> Any:
    if int(library.__version__.partition(".")[0]) != 2:
        return nullcontext()
    original = library.HTTPConnectionPool._make_request

    @functools.wraps(original)
    def make_request(pool: Any, connection: Any, *args: Any, **options: Any) -> Any:
        # A recorder such as vcrpy brings connections of its own, which have no socket.
        if current() is not None and isinstance(connection, http.client.HTTPConnection):
            ours = _Request(original, pool, connection, args, options)
            if attempts := sending.attempts_for(ours):
                return ours.preloaded(sending.send_blocking(ours, attempts))
        return original(pool, connection, *args, **options)

    return replaced(library.HTTPConnectionPool, "_make_request", make_request)


class _Request(sending.Request):
    blocking = True
    timeout_errors = (TimeoutError, exceptions.TimeoutError)
    network_errors = (
        *timeout_errors,
        ConnectionError,
        http.client.HTTPException,
        exceptions.ProxyError,
    )

    def __init__(
        self, original: Any, pool: Any, connection: Any, args: Any, options: dict[str, Any]
    ) -> None:
        self._original, self._pool, self._connection = original, pool, connection
        self._args, self._options = args, options
        self._tunnelled = bool(connection._tunnel_host)

    def target(self, *, in_model_step: bool) -> Target:
        method, path = self._args
        pool, body = self._pool, self._options.get("body") or b""
        scheme, port = pool.scheme, pool.port
        host = pool.host if port in (None, {"http": 80}.get(scheme, 443)) else f"{pool.host}:{port}"
        if not path.startswith("/"):  # the pool is a proxy's
            url = urllib3.util.parse_url(path)
            scheme, host, path = url.scheme, url.netloc, url.request_uri
        given = self._options.get("headers") or {}
        headers = {_text(name).lower(): _text(value) for name, value in given.items()}
        body = body if isinstance(body, bytes | str) else None
        target = Target(method, scheme, host, path, headers, body, in_model_step=in_model_step)
        history = getattr(self._options.get("retries"), "history", ())
        target.sdk_retries += sum(not each.redirect_location for each in history)
        return target

    async def send(self, attempts: Attempts) -> tuple[Any, sending.Reply]:
        exchange, pool, connection = attempts.exchange, self._pool, self._connection
        own = pool._get_timeout(self._options.get("timeout", pool.timeout))
        own.start_connect()
        seconds = urllib3.Timeout.resolve_default_timeout
        connect = seconds(own.connect_timeout)
        exchange.timeouts = {
            "connect": connect,
            "write": connect,
            "read": seconds(own.read_timeout),
        }
        options = {**self._options, "preload_content": False}
        try:
            with _reporting(connection, exchange, tls=pool.scheme == "https"):
                if self._tunnelled and connection.is_closed:  # by an earlier attempt
                    pool._prepare_proxy(connection)
                response = self._original(pool, connection, *self._args, **options)
        except BaseException:
            connection.close()
            raise
        return response, _Reply(attempts, response, connection)

    def preloaded(self, response: Any) -> Any:
        """Read the body if the caller asked for that, as urllib3 would have done at once."""
        if self._options.get("preload_content", True):
            response.read(cache_content=True)
        return response

    def native(self, error: Exception, phase: str) -> Exception:
        """Ours are `OSError`s, which urllib3 reports as a lost connection, so a timeout isn't."""
        if not isinstance(error, TimeoutError):
            return error
        native: Exception = exceptions.ReadTimeoutError(self._pool, "", str(error))
        if phase in ("connect", "tls"):
            native = exceptions.ConnectTimeoutError(str(error))
        native.__cause__ = error
        return native

    def response(self, status: int, headers: dict[str, str], body: bytes) -> Any:
        if self._options.get("response_conn") is not None:  # a response hands it back when read
            self._pool._put_conn(self._connection)
        return urllib3.HTTPResponse(
            io.BytesIO(body),
            headers,
            status,
            preload_content=False,
            decode_content=self._options.get("decode_content", True),
            retries=self._options.get("retries"),
        )


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


@contextmanager
def _reporting(connection: Any, exchange: Exchange, *, tls: bool) -> Iterator[None]:
    """Have this one connection report its phases, keep the deadlines, and tap its response."""
    kind, deadlines = type(connection), exchange.deadlines

    def enter(phase: str) -> None:
        exchange.enter(phase)
        exchange.socket = connection.sock
        if exchange.stopped:
            raise Expired
        if deadlines is not None and phase != "reply":
            connection.timeout = deadlines.shorten(exchange.timeouts["connect"])
            if connection.sock is not None:
                connection.sock.settimeout(connection.timeout)

    def _new_conn() -> Any:
        enter("connect")
        sock = kind._new_conn(connection)
        exchange.enter("tls" if tls else "connect")
        return sock

    def connect() -> None:
        kind.connect(connection)
        enter("sending")

    def getresponse() -> Any:
        enter("reply")
        with replaced(connection, "response_class", tapped(connection.response_class)):
            return kind.getresponse(connection)

    def tapped(response_class: Any) -> Callable[..., Any]:
        def make(sock: Any, *args: Any, **options: Any) -> Any:
            response = response_class(sock, *args, **options)
            if type(raw := getattr(response.fp, "raw", None)) is socket.SocketIO:
                raw.__class__ = _Tap
                vars(raw).update(exchange=exchange, held=bytearray())
            return response

        return make

    hooks = {"_new_conn": _new_conn, "connect": connect, "getresponse": getresponse}
    if connection.sock is not None:
        enter("sending")
    hooks = {name: hook for name, hook in hooks.items() if name not in vars(connection)}
    vars(connection).update(hooks)
    try:
        yield
    finally:
        for name in hooks:
            del vars(connection)[name]


class _Tap(socket.SocketIO):
    """What a response's raw file turns into. It stays the same object, since clients such as
    Docker's and botocore reach for it and for its socket."""

    _sock: Any
    exchange: Exchange
    held: bytearray  # read from the socket, but not yet by the caller
    reply: _Reply | None = None  # set once the headers have been read
    muted = False

    def readinto(self, buffer: Any) -> int | None:
        if self.muted:
            return None
        if data := self.held[: len(buffer)]:
            buffer[: len(data)] = data
            del self.held[: len(data)]
            return len(data)
        if self.reply is None or self.reply.finished:
            return self.receive(buffer)
        return self.reply.read_for_caller(buffer)

    def receive(self, buffer: Any) -> int | None:
        if self.exchange.deadlines is None:
            return super().readinto(buffer)
        own = getattr(self._sock, "socket", self._sock).gettimeout()  # pyOpenSSL wraps it

        def read(timeout: float | None) -> int | None:
            self._sock.settimeout(timeout)
            try:
                return socket.SocketIO.readinto(self, buffer)
            finally:
                self._sock.settimeout(own)

        with self.exchange.deadlines:
            return read_within_deadlines(self.exchange, read, own, TimeoutError)

    def close(self) -> None:
        if (reply := self.reply) is not None:
            self.reply = None
            reply.attempts.closed()
        super().close()


class _Reply(sending.Reply):
    def __init__(self, attempts: Attempts, response: Any, connection: Any) -> None:
        super().__init__(attempts, response, response.status, urllib3)
        # Weak, since a response that the caller drops must close its socket at once.
        self._response, self._connection = weakref.ref(response), connection
        inner = response._original_response
        self._tap: Any = getattr(getattr(inner, "fp", None), "raw", None)
        if not isinstance(self._tap, _Tap) or response.status == 101:
            self.note(None)
            return
        self._framing = Framing(chunked=bool(inner.chunked), length=inner.length)
        self._tap.muted = True  # so that `peek` gives only what came with the headers
        early = inner.fp.peek()
        self._tap.reply, self._tap.muted = self, False
        self._see(early)

    def _see(self, data: bytes) -> None:
        if (body := self._framing(data)) and not self.exchange.is_in_burst(body):
            self.note(body)
        if self._framing.ended:
            self.note(None)

    def _receive(self, buffer: Any) -> int | None:
        if size := self._tap.receive(buffer):
            self._see(bytes(buffer[:size]))
        elif size == 0 and not (self._framing.ends_at_close or self.exchange.stopped):
            raise _CutShort("the connection closed in the middle of the response")
        elif size == 0:
            self.note(None)
        return size  # type: ignore[no-any-return]

    async def read_ahead(self) -> bool:
        size = self._receive(buffer := bytearray(READ_SIZE))
        self._tap.held += buffer[: size or 0]
        return size is not None

    async def drop(self) -> None:
        self.exchange.socket = None
        if (response := self._response()) is not None:
            response._connection = None  # the next attempt needs it
            response.close()
        self._connection.close()

    def read_for_caller(self, buffer: Any) -> int | None:
        exchange = self.exchange
        if (step := current()) is not exchange.step:
            self.attempts.join(step)
        exchange.busy = True
        try:
            if exchange.stopped:
                raise Expired
            return self._receive(buffer)
        except BaseException as error:
            if (raised := self.attempts.cut(error)) is not error:
                raise raised from raised.__cause__
            if isinstance(error, _CutShort):
                return 0  # http.client says so in its own words
            raise
        finally:
            exchange.busy = False


class _CutShort(ConnectionError):
    pass

"""The blocking waits of httpcore, which lies under httpx. They keep the deadlines of their request.

A stop wakes a thread by shutting its socket down, but an HTTP/2 connection carries other requests
too. There a thread waits in slices, for data and for its turn to read, and checks in between.
"""

from __future__ import annotations

import functools
import selectors
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from typing import Any

from stallwatch.cpython.patches import replaced
from stallwatch.cpython.threads import monotonic
from stallwatch.http.exchange import Exchange
from stallwatch.http.waiting import SLICE, WAITING, read_within_deadlines


@contextmanager
def patched(library: Any) -> Iterator[None]:
    backend, lock = library._backends.sync, library._synchronization.Lock
    with ExitStack() as stack:
        for stream in (backend.SyncStream, backend.TLSinTLSStream):
            read = _read(stream.read, library.ReadTimeout, polls=stream is backend.SyncStream)
            stack.enter_context(replaced(stream, "read", read))
            stack.enter_context(replaced(stream, "write", _write(stream.write)))
        stack.enter_context(replaced(lock, "__enter__", _acquire(lock.__enter__)))
        yield


def _read(original: Any, timed_out: type[Exception], *, polls: bool) -> Callable[..., bytes]:
    @functools.wraps(original)
    def read(stream: Any, max_bytes: int, timeout: float | None = None) -> Any:
        if (exchange := WAITING.get()) is None:
            return original(stream, max_bytes, timeout)
        _note_socket(exchange, stream)
        if exchange.shared and polls and not _becomes_readable(exchange, stream._sock, timeout):
            raise timed_out("timed out")
        call = functools.partial(original, stream, max_bytes)
        return read_within_deadlines(exchange, call, timeout, timed_out)

    return read


def _write(original: Any) -> Callable[..., None]:
    @functools.wraps(original)
    def write(stream: Any, buffer: bytes, timeout: float | None = None) -> None:
        if (exchange := WAITING.get()) is not None:
            _note_socket(exchange, stream)
            if exchange.deadlines is not None and not exchange.shared:
                timeout = exchange.deadlines.shorten(timeout)
        original(stream, buffer, timeout)

    return write


def _note_socket(exchange: Exchange, stream: Any) -> None:
    if not exchange.shared:
        exchange.socket = stream._sock
        if exchange.stopped:  # too early to have had its socket shut
            exchange.check()


def _becomes_readable(exchange: Exchange, sock: Any, timeout: float | None) -> bool:
    """The socket's own timeout can't make the slices, since it holds for other threads' writes."""
    if sock.fileno() < 0 or (hasattr(sock, "pending") and sock.pending()):
        return True
    end = inf if timeout is None else monotonic() + timeout
    with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
        selector.register(sock, selectors.EVENT_READ)
        while not selector.select(min(SLICE, end - monotonic())):
            exchange.check()
            if monotonic() >= end:
                return False
    return True


def _acquire(original: Any) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def acquire(lock: Any) -> Any:
        if (exchange := WAITING.get()) is None or not exchange.shared:
            return original(lock)
        while not lock._lock.acquire(timeout=SLICE):
            exchange.check()
        return lock

    return acquire

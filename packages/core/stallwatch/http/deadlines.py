"""The deadlines of one request, and the two ways to end a wait at them.

A thread gives each socket read the time that is left, so dripped bytes gain nothing. A task waits
in a cancel scope. Neither closes a socket under its reader, so no deadline looks like a clean end.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from math import inf
from time import monotonic
from typing import Any, TypeVar

from stallwatch.model.guard import guarded
from stallwatch.model.http_limits import HttpLimits

T = TypeVar("T")

EARLY = 0.02  # a socket's timer may ring this much before ours
SLACK = 0.25  # httpcore's own connect timeout goes first, since it closes the half-made connection

_blocking: ContextVar[Deadlines | None] = ContextVar("stallwatch_deadlines", default=None)


class Expired(BaseException):
    """Not an Exception, which httpcore would take for the end of a shared HTTP/2 connection."""


class Deadlines:
    def __init__(self, limits: HttpLimits, call_began: float) -> None:
        self._limits, self._call_began = limits, call_began
        self._quiet_since = self._left_at = monotonic()
        self._quiet_limit = "first_byte"
        self._connecting: float | None = None
        self._connected = False
        self._scope: Any = None

    def enter(self, phase: str) -> None:
        """Time in the pool or in an upload isn't the server's silence, so its clock starts anew."""
        self._connected = phase in ("sending", "reply")
        if self._connected:
            self._connecting, self._quiet_since = None, monotonic()
        elif self._connecting is None:
            self._connecting = self._quiet_since = monotonic()
        if self._scope is not None:
            self._aim(self._scope)

    def content(self) -> None:
        self._quiet_limit = "idle"
        self._quiet_since = self._left_at = monotonic()

    def nearest(self) -> tuple[float, str]:
        """The seconds left until the next deadline, and its name."""
        clocks = (
            ("connect", self._connecting),
            (self._quiet_limit, self._quiet_since),
            ("total", self._call_began),
        )
        now = monotonic()
        return min(
            (inf if since is None else since + (getattr(self._limits, name) or inf) - now, name)
            for name, since in clocks
        )

    @property
    def passed(self) -> bool:
        return self.nearest()[0] <= EARLY

    def shorten(self, timeout: float | None, limit: float | None = None) -> float | None:
        """The client's own timeout, or the time that is left if that is less."""
        left = min(max(self.nearest()[0], 0.001), limit or inf)
        return timeout if left >= (inf if timeout is None else timeout) else left

    def timeouts(self, own: dict[str, float | None]) -> _Timeouts:
        return _Timeouts(own, self, self._limits.connect)

    def block(self, wait: Callable[..., T], *args: Any) -> T:
        """Make a call that reads from a socket. Raises `Expired`."""
        self._quiet_since += monotonic() - self._left_at  # a slow reader isn't a silent server
        token = _blocking.set(self)
        try:
            return wait(*args)
        finally:
            _blocking.reset(token)
            self._left_at = monotonic()

    async def ablock(self, wait: Callable[..., Awaitable[T]], *args: Any) -> T:
        import anyio

        self._quiet_since += monotonic() - self._left_at
        with anyio.CancelScope() as self._scope:
            try:
                self._aim(self._scope)
                return await wait(*args)
            finally:
                self._scope, self._left_at = None, monotonic()
        raise Expired

    def _aim(self, scope: Any) -> None:
        import anyio

        slack = 0 if self._connected else SLACK
        scope.deadline = anyio.current_time() + self.nearest()[0] + slack


class _Timeouts(dict[str, Any]):
    """httpcore's `timeout` extension. It reads through, since an SDK may change its own later."""

    def __init__(self, own: dict[str, Any], deadlines: Deadlines, connect: float | None) -> None:
        super().__init__(own)
        self._own, self._deadlines, self._connect = own, deadlines, connect

    def get(self, name: str, default: Any = None) -> Any:
        timeout: float | None = self._own.get(name, default)
        if name not in ("pool", "connect"):
            return timeout
        return self._deadlines.shorten(timeout, self._connect if name == "connect" else None)


@functools.cache
def reach_sockets(library_name: str) -> None:
    """Have httpcore's blocking streams keep the deadlines of the request that uses them."""
    with guarded("setting deadlines on blocking sockets"):
        backend = importlib.import_module(f"{library_name.replace('x', 'core')}._backends.sync")
        for stream in (backend.SyncStream, backend.TLSinTLSStream):
            stream.read = _bounded_read(stream.read, backend.ReadTimeout)
            stream.write = _bounded_write(stream.write)


def _bounded_read(read: Callable[..., bytes], timed_out: type[Exception]) -> Callable[..., bytes]:
    @functools.wraps(read)
    def bounded(stream: Any, max_bytes: int, timeout: float | None = None) -> bytes:
        if (deadlines := _blocking.get()) is None:
            return read(stream, max_bytes, timeout)
        if deadlines.nearest()[0] > 0:
            try:
                return read(stream, max_bytes, deadlines.shorten(timeout))
            except timed_out:
                if not deadlines.passed:
                    raise
        raise Expired

    return bounded


def _bounded_write(write: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(write)
    def bounded(stream: Any, buffer: bytes, timeout: float | None = None) -> None:
        deadlines = _blocking.get()
        write(stream, buffer, timeout if deadlines is None else deadlines.shorten(timeout))

    return bounded

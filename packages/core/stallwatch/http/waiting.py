"""How a thread and a task wait on a request, within its deadlines.

A thread gives each socket read the time that is left, so dripped bytes gain nothing. A task waits
in a cancel scope. Neither closes a socket under its reader, so no deadline looks like a clean end.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from stallwatch.cpython.threads import monotonic
from stallwatch.http.deadlines import Expired
from stallwatch.http.exchange import Exchange

T = TypeVar("T")

SLACK = 0.25  # a library's own connect timeout goes first, since it closes the half-made connection
SLICE = 0.2  # how often a thread that can't be woken checks whether its step is being stopped

# The exchange that the calling code waits on, for the hooks deep inside its library.
WAITING: ContextVar[Exchange | None] = ContextVar("stallwatch_exchange", default=None)


def block(exchange: Exchange, wait: Callable[..., T], *args: Any) -> T:
    """Make a call that blocks on the exchange's connection."""
    token = WAITING.set(exchange)
    try:
        with exchange.deadlines or nullcontext():
            return wait(*args)
    finally:
        WAITING.reset(token)


def read_within_deadlines(
    exchange: Exchange,
    read: Callable[[float | None], T],
    own_timeout: float | None,
    timed_out: type[Exception],
) -> T:
    """Call `read` with a timeout for its socket. Raises `Expired` at a deadline."""
    if (deadlines := exchange.deadlines) is None:
        return read(own_timeout)
    exchange.check()
    try:
        return read(deadlines.shorten(own_timeout))
    except timed_out:
        if not deadlines.passed:
            raise
    raise Expired


async def suspend(exchange: Exchange, wait: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Await a call on the exchange's connection. Raises `Expired` at a deadline."""
    if (deadlines := exchange.deadlines) is None:
        return await wait(*args)
    import anyio  # here, so that a program which only observes never loads it

    ahead = anyio.current_time() - monotonic()

    def aim() -> None:
        """A phase may also end in a loop's callback, where anyio can't tell the time."""
        slack = SLACK if exchange.phase in ("pool", "connect", "tls") else 0
        scope.deadline = monotonic() + ahead + deadlines.nearest()[0] + slack

    with deadlines, anyio.CancelScope() as scope:
        try:
            exchange.on_phase = aim
            aim()
            return await wait(*args)
        finally:
            exchange.on_phase = None
    raise Expired

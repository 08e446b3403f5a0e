"""The errors of an enforced limit, in the form that each kind of caller passes on intact."""

from __future__ import annotations

from functools import cache
from typing import Any


class DeadlineExceeded(TimeoutError):
    """A request passed one of the deadlines of `HttpLimits`. The message names it and the host."""


class CircuitOpen(ConnectionError):
    """A request was not sent, because the circuit breaker for its origin is open."""


class AttemptsUsedUp(ConnectionError):
    """A request was not sent, because it repeats a call that has had all its attempts."""


_STATUSES: dict[type[Exception], int] = {DeadlineExceeded: 504}


def as_response(library: Any, error: Exception) -> Any:
    """An SDK hides the message of an exception and retries it. This it raises as it is, at once."""
    body = {"type": "error", "error": {"type": type(error).__name__, "message": str(error)}}
    status = _STATUSES.get(type(error), 503)
    return library.Response(status, headers={"x-should-retry": "false"}, json=body)


def as_native(library: Any, error: Exception, native: str) -> Exception:
    """The error as one of the library's own too, so that `except httpx.HTTPError` catches it."""
    ours: Any = type(error)
    return _both(getattr(library, native), ours)(str(error))


@cache
def _both(native: type[Exception], ours: type[Exception]) -> type[Exception]:
    members = {"__module__": __name__, "__reduce__": lambda self: (ours, self.args)}
    return type(ours.__name__, (native, ours), members)

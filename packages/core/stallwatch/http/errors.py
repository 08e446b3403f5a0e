"""The errors of an enforced limit, in the form that each kind of caller passes on intact."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from functools import cache
from typing import Any


class DeadlineExceeded(TimeoutError):
    """A request passed one of the deadlines of `HttpLimits`. The message names it and the host."""


class CircuitOpen(ConnectionError):
    """A request was not sent, because the circuit breaker for its origin is open."""


class AttemptsUsedUp(ConnectionError):
    """A request was not sent, because it repeats a call that has had all its attempts."""


class Library(ABC):
    """How an HTTP library tells its callers of a failure."""

    blocking: bool
    network_errors: tuple[type[BaseException], ...]
    timeout_errors: tuple[type[BaseException], ...]

    @abstractmethod
    def native(self, error: Exception, phase: str) -> Exception:
        """The error as one of the library's own, so that the handlers of its callers catch it."""

    @abstractmethod
    def response(self, status: int, headers: dict[str, str], body: bytes) -> Any:
        """A response that no server has sent."""


def as_response(library: Library, error: Exception, *, botocore: bool, final: bool) -> Any:
    """An SDK hides the message of an exception and retries it. A status it reports as it is.

    If it is `final`, the SDK doesn't retry it. botocore goes by the status alone for that.
    """
    name, message = type(error).__name__, str(error)
    usual, never_retried = (504, 408) if isinstance(error, TimeoutError) else (503, 424)
    headers = {"content-type": "application/json", "x-should-retry": str(not final).lower()}
    body: dict[str, Any] = {"type": "error", "error": {"type": name, "message": message}}
    if botocore:
        body = {"__type": name, "message": message}
    status = never_retried if botocore and final else usual
    return library.response(status, headers, json.dumps(body).encode())


def also(native: Any, error: Exception) -> Exception:
    """The same error, of a class that is `native` too."""
    ours: Any = type(error)
    return _both(native, ours)(str(error))


@cache
def _both(native: type[Exception], ours: type[Exception]) -> type[Exception]:
    members = {"__module__": __name__, "__reduce__": lambda self: (ours, self.args)}
    return type(ours.__name__, (native, ours), members)

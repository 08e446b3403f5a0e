"""What a caller gets for a request that has failed. Each function raises it or returns it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stallwatch.http import errors
from stallwatch.http.errors import Library
from stallwatch.http.exchange import Exchange
from stallwatch.http.target import Target

SDK_RETRIES = 2  # their default; an SDK that goes on for longer is told to stop


def ours(error: Exception, phase: str, final: bool, library: Library, target: Target) -> Any:
    """One of the errors of `HttpLimits`."""
    if target.sdk:
        return errors.as_response(library, error, botocore=target.botocore, final=final)
    native = library.native(error, phase)
    raise native from native.__cause__


def stopped(error: BaseException, library: Library, target: Target) -> Any:
    """Recovery has stopped the step. An SDK would take its ordinary error as a reason to retry."""
    if target.sdk and isinstance(error, Exception):
        told = errors.DeadlineExceeded(f"stallwatch: {target} was stopped, as its step is stuck")
        return ours(told, "reply", True, library, target)
    raise error


def theirs(error: BaseException, sent: int, library: Library, target: Target) -> Any:
    """An SDK that runs out of retries raises its own kind of error, which its user may catch."""
    if target.sdk_retries <= SDK_RETRIES or not target.sdk:
        raise error.with_traceback(None)
    message = f"stallwatch: {target} failed on all {sent} attempts ({type(error).__name__})"
    return ours(errors.AttemptsUsedUp(message), "reply", True, library, target)


def copier(
    exchange: Exchange, headers: Any, body: bytes | None
) -> Callable[[Library, Target], Any]:
    """Makes copies of a final error response that ask for neither a pause nor a retry."""
    names = ["x-amzn-errortype"]
    if body is not None:
        names += ["content-type"] if exchange.unpacked else ["content-type", "content-encoding"]
    kept = {name: headers[name] for name in names if name in headers} | {"x-should-retry": "false"}
    status = 200 if exchange.error_inside and body else exchange.status
    return lambda library, _: library.response(status, kept, body or b"")

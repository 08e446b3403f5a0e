"""One call, across all its attempts: ours, the SDK's and the framework's.

An SDK's retry says so in a header. A framework's is the same request in the same model step, or in
a fresh step after library code caught the error. Once the user's own code has caught it, the same
request is a new call.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from stallwatch.cpython.frames import is_users
from stallwatch.http.headers import Target
from stallwatch.http.traffic import Traffic
from stallwatch.tracking.steps import Step

REMEMBERED = 60.0  # seconds after a failure in which a framework's retry belongs to the same call

_last: ContextVar[Call | None] = ContextVar("stallwatch_call", default=None)


class Call:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.began = self.failed_at = time.monotonic()
        self.sent = 0
        self.spent = False  # no further request may be sent for it
        self.reason = ""
        self.repeat: Callable[[], Any] | None = None  # gives the last outcome once more
        self.raised: Exception | None = None  # what its step failed with

    @staticmethod
    def of(target: Target, step: Step | None) -> Call:
        """The call that this request is another attempt at, or else a new one."""
        call = _last.get() if target.sdk_retries else _retried_by_framework(target, step)
        if _last.get() is not None:
            _last.set(None)
        if call is None or call.target.mark != target.mark:
            return Call(target)
        call.target, call.raised = target, None
        if not target.sdk_retries:  # a framework may have done other work in between
            call.began = time.monotonic()
        return call

    def remember(self, traffic: Traffic | None) -> None:
        """It has failed, so the next request may be a retry of it."""
        _last.set(self)
        if traffic is not None and self.target.model:
            traffic.last_call = self


def _retried_by_framework(target: Target, step: Step | None) -> Call | None:
    if step is None or not target.model:
        return None
    call = step.io.last_call if step.kind == "model" and isinstance(step.io, Traffic) else None
    for each in step.lineage():
        if call is None and isinstance(each.io, Traffic):
            failed = each.io.failed_calls.pop(target.mark, None)
            call = failed if failed and not _caught_by_user(failed.raised) else None
    return call if call and time.monotonic() - call.failed_at < REMEMBERED else None


def _caught_by_user(error: Exception | None) -> bool:
    """A traceback starts at the frame that caught the error."""
    return error is None or error.__traceback__ is None or is_users(error.__traceback__.tb_frame)

"""One call, across all its attempts: ours, the SDK's and the framework's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stallwatch.cpython.threads import monotonic
from stallwatch.http.errors import Library
from stallwatch.http.target import Target

Key = tuple[int, int]  # a request's fingerprint, and its account


class Call:
    def __init__(self, target: Target, key: Key) -> None:
        self.target, self.key = target, key
        self.began = self.failed_at = monotonic()
        self.sent = 0
        self.spent = False  # no further request may be sent for it
        self.reason = ""
        # Raises or returns the last failure once more, for the request that is given.
        self.repeat: Callable[[Library, Target], Any] | None = None
        self.raised: Exception | None = None  # what its step failed with

"""The deadlines of one attempt at a request."""

from __future__ import annotations

from math import inf

from stallwatch.cpython.threads import monotonic
from stallwatch.model.http_limits import HttpLimits

EARLY = 0.02  # a socket's timer may ring this much before ours


class Expired(BaseException):
    """Ends a wait, at a deadline or because its step is being stopped. No caller ever sees it.

    It is not an Exception, which httpcore would take for the end of a shared HTTP/2 connection.
    """


class Deadlines:
    def __init__(self, limits: HttpLimits, call_began: float) -> None:
        self.limits, self._call_began = limits, call_began
        self._quiet_since = self._left_at = monotonic()
        self._quiet_limit = "first_byte"
        self._connecting: float | None = None

    def enter(self, phase: str) -> None:
        """Time in the pool or in an upload isn't the server's silence, so its clock starts anew."""
        if phase not in ("connect", "tls"):
            self._connecting, self._quiet_since = None, monotonic()
        elif self._connecting is None:
            self._connecting = self._quiet_since = monotonic()
        self._left_at = monotonic()

    def content(self) -> None:
        self._quiet_limit = "idle"
        self._quiet_since = self._left_at = monotonic()

    def __enter__(self) -> None:
        """Around each wait. The time between two of them is a slow reader's, not the server's."""
        self._quiet_since += monotonic() - self._left_at

    def __exit__(self, *error: object) -> None:
        self._left_at = monotonic()

    def nearest(self) -> tuple[float, str]:
        """The seconds left until the next deadline, and its name."""
        limits, name = self.limits, self._quiet_limit
        end = self._quiet_since + (getattr(limits, name) or inf)
        if limits.total and self._call_began + limits.total < end:
            end, name = self._call_began + limits.total, "total"
        if self._connecting is not None and self._connecting + (limits.connect or inf) <= end:
            end, name = self._connecting + (limits.connect or inf), "connect"
        return end - monotonic(), name

    @property
    def passed(self) -> bool:
        return self.nearest()[0] <= EARLY

    def shorten(self, timeout: float | None, limit: float | None = None) -> float | None:
        """The client's own timeout, or the time that is left if that is less."""
        left = min(max(self.nearest()[0], 0.001), limit or inf)
        return timeout if left >= (inf if timeout is None else timeout) else left

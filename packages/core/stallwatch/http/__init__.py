"""Watches requests made with httpx, aiohttp or urllib3, and enforces `HttpLimits` on them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stallwatch.http.errors import AttemptsUsedUp, CircuitOpen, DeadlineExceeded
from stallwatch.model.http_limits import HttpLimits

if TYPE_CHECKING:
    from stallwatch.http.explicit import protect

__all__ = ["AttemptsUsedUp", "CircuitOpen", "DeadlineExceeded", "HttpLimits", "protect"]


def __getattr__(name: str) -> Any:
    """`import stallwatch` loads this package, and most programs never need the rest of it."""
    if name != "protect":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stallwatch.http.explicit import protect

    return protect

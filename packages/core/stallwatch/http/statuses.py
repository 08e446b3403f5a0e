"""What a response's status and headers say about trying again."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any


def is_refusal(status: int) -> bool:
    """Whether a status is the server's trouble, rather than the caller's own mistake."""
    return status >= 500 or status in (408, 429)


def retry_after(headers: Any) -> float:
    """The pause that a response asks for, in seconds; 0 if it asks for none that makes sense."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            pause = float(headers.get(name, "")) * unit
            return pause if 0 < pause < math.inf else 0.0
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(mktime_tz(date) - time.time(), 0.0)
    return 0.0

"""Reading and writing lengths of time."""

from __future__ import annotations

import math
from datetime import timedelta

Duration = float | timedelta | str


def seconds(value: object) -> float:
    """A positive number of seconds from a number, a `timedelta` or text such as `90s` and `5m`."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, str):
        import pytimeparse2

        number = pytimeparse2.parse(number.strip())
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < math.inf:
        raise ValueError(f"expected a positive duration such as 90, '90s' or '5m', got {value!r}")
    return float(number)


def spoken(length: float) -> str:
    if length < 59.95:
        return f"{max(length, 0):.1f}s"
    minutes, rest = divmod(round(length), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"

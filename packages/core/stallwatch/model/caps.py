"""The `caps` setting: ceilings on one run."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from stallwatch.model.durations import seconds, spoken


class Caps(NamedTuple):
    time: float = inf
    model_calls: float = inf
    tool_calls: float = inf
    tokens: float = inf

    @classmethod
    def parse(cls, table: Mapping[str, Any]) -> Caps | None:
        values = {}
        for given, value in table.items():
            name = given.strip().lower().replace("-", "_").replace(" ", "_")
            if name not in cls._fields:
                raise ValueError(f"{given!r} is no cap; there are {', '.join(cls._fields)}")
            try:
                if value is not None:
                    values[name] = float(seconds(value)) if name == "time" else _count(value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return cls(**values) if values else None

    def __str__(self) -> str:
        counts = [f"{name}: {cap:,}" for name, cap in self._asdict().items() if type(cap) is int]
        return ", ".join([f"time: {spoken(self.time)}", *counts] if self.time < inf else counts)


def _count(value: Any) -> int:
    try:
        count = float(value.replace(",", "") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        count = 0.0
    if isinstance(value, bool) or count < 1 or not count.is_integer():
        raise ValueError(f"expected a whole number from 1, got {value!r}")
    return int(count)

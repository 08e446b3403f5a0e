"""The limits that stallwatch enforces on calls to a model API."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class HttpLimits:
    pass

from __future__ import annotations

from stallwatch.settings import Settings


def plugins(settings: Settings) -> list[object]:
    return []

"""Tells the watchdog thread whether an event loop has really run out of work for a step."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context


class Idle:
    """For `Run.idle`. Seen from another thread, a loop that is held up between two callbacks
    looks idle too, so each yes after the first needs the loop to have agreed with the last."""

    def __init__(self, looks_idle: Callable[[], bool]) -> None:
        self._looks_idle = looks_idle
        self._loop = asyncio.get_running_loop()
        self._agreed = True

    def __call__(self) -> bool:
        if not self._loop.is_running() or not self._looks_idle():
            return False
        agreed, self._agreed = self._agreed, False
        self._loop.call_soon_threadsafe(self._check, context=Context())
        return agreed

    def _check(self) -> None:
        self._agreed = self._looks_idle()

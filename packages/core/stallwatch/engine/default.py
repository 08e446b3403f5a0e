"""The process's default watchdog, for code below the facade that knows how to make it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from stallwatch.engine.engine import Engine


@runtime_checkable
class HasEngine(Protocol):
    """A `Watchdog`."""

    engine: Engine


class Default:
    make: Callable[[], HasEngine]
    watchdog: HasEngine | None = None

    def get(self) -> HasEngine:
        if self.watchdog is None:
            made = self.make()
            self.watchdog = self.watchdog or made  # another thread may have been quicker
        return self.watchdog


default = Default()


def engine_of(watchdog: object) -> Engine:
    """The engine of the watchdog that a user gave, or else of the default one."""
    if watchdog is None:
        return default.get().engine
    if not isinstance(watchdog, HasEngine):
        raise TypeError(f"expected a stallwatch.Watchdog, got {type(watchdog).__name__}")
    return watchdog.engine

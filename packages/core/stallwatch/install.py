"""Watches every graph, crew and team in a program that has no line of ours in it."""

from __future__ import annotations

from stallwatch.engine.default import default
from stallwatch.engine.plugins import on_import
from stallwatch.watchdog import Watchdog, default_watchdog


def install(watchdog: Watchdog | None = None) -> Watchdog:
    """Watch every graph, crew, flow, runtime and team from now on, and return the watchdog.

    A given watchdog becomes the process's default.
    """
    if watchdog is not None and not isinstance(watchdog, Watchdog):
        raise TypeError(f"expected a stallwatch.Watchdog, got {type(watchdog).__name__}")
    default.watchdog = watchdog = watchdog or default_watchdog()
    on_import("install")
    return watchdog

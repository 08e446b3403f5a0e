"""Watches every graph, crew and team in a program that has no line of ours in it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

from stallwatch.guard import guarded
from stallwatch.watchdog import Watchdog, default_watchdog, set_default_watchdog

ADAPTERS = "stallwatch.adapters"


def install(watchdog: Watchdog | None = None) -> Watchdog:
    """Watch every graph, crew, flow, runtime and team from now on, and return the watchdog.

    A given watchdog becomes the process's default.
    """
    if watchdog is not None and not isinstance(watchdog, Watchdog):
        raise TypeError(f"expected a stallwatch.Watchdog, got {type(watchdog).__name__}")
    set_default_watchdog(watchdog := watchdog or default_watchdog())
    attach_adapters()
    return watchdog


def attach_adapters() -> None:
    """Attach each adapter as soon as the program has imported its framework.

    An entry point in the group `stallwatch.adapters` is named for the module to wait for, and
    points to a function that takes no arguments and may be called more than once.
    """
    from importlib.metadata import entry_points

    import wrapt

    for entry in entry_points(group=ADAPTERS):
        wrapt.register_post_import_hook(partial(_attach, entry.load), entry.name)


def _attach(load: Callable[[], Callable[[], None]], framework: ModuleType) -> None:
    with guarded(f"attaching to {framework.__name__}"):
        load()()

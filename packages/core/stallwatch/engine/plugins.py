"""Finds a watchdog's plugins and calls their hooks, each apart from the others."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from stallwatch.cpython.loading import after_import
from stallwatch.engine import hooks
from stallwatch.model.errors import SettingError
from stallwatch.model.guard import fault, guarded

ADAPTERS = "stallwatch.adapters"

for_every_watchdog: list[object] = []  # the launcher's


class Plugins:
    def __init__(self, plugins: Iterable[object]) -> None:
        self.manager = pluggy.PluginManager("stallwatch")
        self.manager.add_hookspecs(hooks)
        for plugin in (*plugins, *for_every_watchdog):
            self.add(plugin)
        for name, plugin in _installed():
            with guarded(f"registering the plugin {name}"):
                self.add(plugin)

    def add(self, plugin: object) -> None:
        if self.manager.is_registered(plugin):
            return
        if isinstance(plugin, type):
            raise SettingError(f"plugins: pass an instance, as in {plugin.__name__}()")
        try:
            self.manager.register(plugin, f"{name_of(plugin)}-{id(plugin)}")
            self.manager.check_pending()
        except pluggy.PluginValidationError as error:
            self.manager.unregister(plugin)
            raise SettingError(f"plugins: {error}") from None
        if not self.manager.get_hookcallers(plugin):
            raise SettingError(f"plugins: {name_of(plugin)} has no @stallwatch.hookimpl method")

    def implementing(self, hook: str) -> list[pluggy.HookImpl]:
        caller: pluggy.HookCaller = getattr(self.manager.hook, hook)
        return caller.get_hookimpls()

    def call(self, hook: str, **arguments: object) -> None:
        for implementation in self.implementing(hook):
            call_one(implementation, **arguments)


def call(implementation: pluggy.HookImpl, **arguments: object) -> Any:
    return implementation.function(*[arguments[name] for name in implementation.argnames])


def call_one(implementation: pluggy.HookImpl, **arguments: object) -> None:
    """Call one plugin, whatever it raises. pluggy's own loop would end at the first fault."""
    try:
        call(implementation, **arguments)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        fault(f"the plugin {name_of(implementation.plugin)}", error)


def name_of(plugin: object) -> str:
    return str(getattr(plugin, "__name__", type(plugin).__name__))


@cache
def on_import(action: str) -> None:
    """Have each adapter "attach" or "install" as soon as the program has imported its framework.

    An entry point in the group `stallwatch.adapters` is named for the module to wait for, and
    points to the adapter's `install`. Its `attach`, if it has one, lies beside that.
    """

    def follow(entry: EntryPoint) -> None:
        with guarded(f"attaching to {entry.name}"):
            if action == "install":
                entry.load()()
            elif attach := getattr(import_module(entry.module), action, None):
                attach()

    for entry in _entry_points().select(group=ADAPTERS):
        after_import(entry.name, partial(follow, entry))


@cache
def _entry_points() -> Any:
    return entry_points()


@cache
def _installed() -> list[tuple[str, object]]:
    found = []
    for entry in _entry_points().select(group="stallwatch"):
        with guarded(f"loading the plugin {entry.name}"):
            found.append((entry.name, entry.load()))
    return found

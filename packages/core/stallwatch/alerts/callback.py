"""`on_incident`: the user's own function, sync or async."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable

from stallwatch.engine.hooks import hookimpl
from stallwatch.model.errors import SettingError
from stallwatch.model.incident import Incident


class Callback:
    __name__ = "on_incident"

    def __init__(self, function: Callable[[Incident], object]) -> None:
        if not callable(function):
            raise SettingError(f"on_incident: expected a callable, got {type(function).__name__}")
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise SettingError("on_incident: it must take one argument, the incident") from None
        except ValueError:
            pass  # some functions written in C have no signature
        self._function = function

    @hookimpl
    def stallwatch_incident(self, incident: Incident) -> None:
        result = self._function(incident)
        if inspect.iscoroutine(result):
            asyncio.run(result)

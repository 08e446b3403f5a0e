"""The exceptions that stallwatch raises."""

from __future__ import annotations

from typing import Any

from stallwatch.model.incident import Incident


class SettingError(ValueError):
    """A setting has a value that can't be used. The message names the setting."""


class StallError(RuntimeError):
    """A run was stopped by a recovery policy or by `Watchdog.cancel`. `incident` says why."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(str(incident))
        self.incident = incident

    def __reduce__(self) -> tuple[Any, ...]:
        return StallError, (self.incident,)


class Interrupted(BaseException):
    """Unwinds one attempt at a step. Like KeyboardInterrupt, `except Exception` lets it pass."""

"""The exceptions that stallwatch raises."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `stallwatch run` reads settings before the program starts, and must be quick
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


@cache
def timing_out(kind: Any) -> type[StallError]:
    """This kind of error, for a step that ends while its run may go on: a `TimeoutError` too."""
    return type("StallTimeout", (kind, TimeoutError), {"__module__": __name__})


class StepTimeout(TimeoutError):
    """Raised from the wait that a step is stuck in, as if the wait had had a timeout."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(args or ["stallwatch has stopped this step"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return StepTimeout, self.args


class Interrupted(BaseException):
    """Unwinds a step that went on after its timeout. `except Exception` lets it pass."""


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that it came on top of."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__

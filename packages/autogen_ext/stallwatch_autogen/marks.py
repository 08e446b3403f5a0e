"""Which runtimes, teams and agents are watched, and by which watchdog."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from uuid import UUID

from stallwatch import Step, Watchdog, default_watchdog
from stallwatch.adapter import chosen, guarded, scope

RunId = str | int | UUID | Callable[[Any], object]

_MARK = "_stallwatch_mark"

watch_everything = False


class Mark:
    def __init__(self, watchdog: Watchdog | None, run_id: RunId | None) -> None:
        if not (run_id is None or isinstance(run_id, str | int | UUID) or callable(run_id)):
            raise TypeError(f"run_id: expected text or a function, got {type(run_id).__name__}")
        self.watchdog, self.run_id = chosen(watchdog), run_id

    def __deepcopy__(self, memo: object) -> Mark:
        return self

    def put_on(self, target: object) -> None:
        object.__setattr__(target, _MARK, self)  # an agent may be a pydantic model

    def id_for(self, subject: object) -> Any:
        if not callable(self.run_id):
            return self.run_id
        with guarded("calling the run_id function"):
            return self.run_id(subject)
        return None


def mark_on(target: object) -> Mark | None:
    mark: Mark | None = getattr(target, _MARK, None)
    return mark


def watchdog_of(mark: Mark | None) -> Watchdog | None:
    if mark is not None:
        return mark.watchdog
    return default_watchdog() if watch_everything else None


def step_for(mark: Mark | None, name: str, kind: str, subject: object) -> Step | None:
    """The step or run for one call of a team or an agent, if it is watched."""
    return scope(name, kind, watchdog_of(mark), id=None if mark is None else mark.id_for(subject))

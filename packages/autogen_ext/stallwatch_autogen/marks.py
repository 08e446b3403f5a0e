"""Which runtimes, teams and agents are watched, and by which watchdog."""

from __future__ import annotations

from stallwatch import Step, Watchdog, default_watchdog
from stallwatch.adapter import Mark, scope

_MARK = "_stallwatch_mark"

watch_everything = False


def put_on(target: object, mark: Mark) -> None:
    object.__setattr__(target, _MARK, mark)  # an agent may be a pydantic model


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

"""Warns of a name in `on_stall` or `budgets` that no step has. It is most likely misspelt."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from stallwatch.model.guard import warn_once
from stallwatch.model.names import plain
from stallwatch.model.policy import INCIDENT, KIND, keys_of
from stallwatch.model.settings import Settings
from stallwatch.tracking.steps import Run, Step

PATIENCE = 1000  # runs; a process that ends sooner is warned as it ends
MAX_SEEN = 1000  # names that are kept, to suggest one


class UnmatchedNames:
    def __init__(self, settings: Settings) -> None:
        tables = {"budgets": settings.budgets, "on_stall": settings.on_stall.table}
        self.left = {
            key: setting
            for setting, table in tables.items()
            for key in table
            if not key.startswith(INCIDENT) and key not in (f"{KIND}tool", f"{KIND}model")
        }
        self._seen: set[str] = set()
        self._runs = 0

    def note(self, step: Step) -> None:
        for key in keys_of(step):
            self.left.pop(key, None)
            if len(self._seen) < MAX_SEEN:
                self._seen.add(key)
        if step.parent is None:
            self._runs += 1
            if self._runs == PATIENCE:
                self.warn()

    def warn(self, still_open: Iterable[Run] = ()) -> None:
        steps = (step for run in still_open for step in list(run.steps))
        seen = self._seen | {key for step in steps for key in keys_of(step)}
        while self._runs and self.left:
            key, setting = self.left.popitem()
            if key not in seen:
                close = get_close_matches(key, seen, n=1)
                hint = f'; did you mean "{plain(close[0])}"?' if close else ""
                warn_once(f'{setting}: no step, tool or agent so far is named "{plain(key)}"{hint}')

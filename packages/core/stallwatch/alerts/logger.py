"""The `stallwatch` logger. With no logging set up, Python prints its records on stderr."""

from __future__ import annotations

import logging
from collections.abc import Hashable

from stallwatch.alerts.causes import cause_of
from stallwatch.engine.hooks import hookimpl
from stallwatch.model.fields import TOP, URGENT
from stallwatch.model.guard import log
from stallwatch.model.incident import Incident
from stallwatch.model.text import title

IN_FULL = 3  # so many of one cause in a row; each of the rest is one line
CALM = 60.0  # a pause this long ends the row


class Logger:
    __name__ = "logger"

    def __init__(self) -> None:
        self._rows: dict[str, tuple[Hashable, float, int]] = {}  # by status

    @hookimpl
    def stallwatch_incident(self, incident: Incident) -> None:
        if not incident.is_news:
            return
        levels = {TOP: logging.CRITICAL, URGENT: logging.ERROR}
        level = levels.get(incident.priority, logging.WARNING)
        log.log(level, "stallwatch: %s", self._shown(incident), extra={"incident": incident})

    def _shown(self, incident: Incident) -> object:
        cause = cause_of(incident)
        before, at, count = self._rows.get(incident.status, (None, 0.0, 0))
        count = count + 1 if before == cause and incident.at < at + CALM else 1
        self._rows[incident.status] = cause, incident.at, count
        if count <= IN_FULL:
            return incident
        run = "" if incident.run_id is None else f"; run id {incident.run_id}"
        return f"{title(incident)} (the same cause, {count} in a row{run})"

"""The `stallwatch` logger. With no logging set up, Python prints its records on stderr."""

from __future__ import annotations

import logging

from stallwatch.guard import log
from stallwatch.hooks import hookimpl
from stallwatch.incident import TOP, URGENT, Incident


@hookimpl
def stallwatch_incident(incident: Incident) -> None:
    if not incident.is_news:
        return
    level = {TOP: logging.CRITICAL, URGENT: logging.ERROR}.get(incident.priority, logging.WARNING)
    log.log(level, "stallwatch: %s", incident, extra={"incident": incident})

"""Notices when a multi-agent program hangs, says who is stuck on what, and can free it."""

from stallwatch.engine.hooks import hookimpl
from stallwatch.install import install
from stallwatch.model.errors import SettingError, StallError
from stallwatch.model.fields import Culprit
from stallwatch.model.http_limits import HttpLimits
from stallwatch.model.incident import Incident
from stallwatch.model.policy import Recover
from stallwatch.signals import heartbeat, mark_progress, waiting_for_human, waiting_on
from stallwatch.tracking.steps import Run, Step
from stallwatch.watchdog import Watchdog, default_watchdog
from stallwatch.wrapper import watched

__all__ = [
    "Culprit",
    "HttpLimits",
    "Incident",
    "Recover",
    "Run",
    "SettingError",
    "StallError",
    "Step",
    "Watchdog",
    "default_watchdog",
    "heartbeat",
    "hookimpl",
    "install",
    "mark_progress",
    "waiting_for_human",
    "waiting_on",
    "watched",
]

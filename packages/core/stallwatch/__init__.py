"""Notices when a multi-agent program hangs, says who is stuck on what, and can free it."""

from stallwatch.errors import SettingError, StallError
from stallwatch.hooks import hookimpl
from stallwatch.http.limits import HttpLimits
from stallwatch.incident import Culprit, Incident
from stallwatch.install import install
from stallwatch.live.runs import Run
from stallwatch.live.steps import Step
from stallwatch.recovery.policy import Recover
from stallwatch.signals import heartbeat, mark_progress, waiting_for_human, waiting_on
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

"""Notices when a multi-agent program hangs, says who is stuck on what, and can free it."""

# A name is imported when it is first used. The launcher passes through here before the program's
# first line, where it must be quick and must not load what gevent has yet to patch.
_HOMES = {
    "engine.hooks": ("hookimpl",),
    "model.errors": ("SettingError", "StallError"),
    "model.fields": ("Culprit",),
    "model.http_limits": ("HttpLimits",),
    "model.incident": ("Incident",),
    "model.libraries": ("Library",),
    "model.policy": ("Recover",),
    "signals": ("heartbeat", "mark_progress", "waiting_for_human", "waiting_on"),
    "tracking.steps": ("Run", "Step"),
    "watchdog": ("Watchdog", "default_watchdog", "install"),
    "wrapper": ("watched",),
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stallwatch.engine.hooks import hookimpl
    from stallwatch.model.errors import SettingError, StallError
    from stallwatch.model.fields import Culprit
    from stallwatch.model.http_limits import HttpLimits
    from stallwatch.model.incident import Incident
    from stallwatch.model.libraries import Library
    from stallwatch.model.policy import Recover
    from stallwatch.signals import heartbeat, mark_progress, waiting_for_human, waiting_on
    from stallwatch.tracking.steps import Run, Step
    from stallwatch.watchdog import Watchdog, default_watchdog, install
    from stallwatch.wrapper import watched
else:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                module = __import__(f"{__name__}.{home}", fromlist=[name])
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Culprit",
    "HttpLimits",
    "Incident",
    "Library",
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

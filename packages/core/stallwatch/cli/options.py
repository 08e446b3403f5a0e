"""Every `Watchdog` setting as a flag, for the commands that make a watchdog."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from stallwatch.model.errors import SettingError
from stallwatch.model.settings import PARSERS, Settings, variable

Command = Callable[..., Any]

# Only for the help. A setting that isn't here has its flag too.
_FLAGS: dict[str, tuple[str, str]] = {
    "stall_after": ("TIME", "Alert when a run makes no progress this long: 90s, 5m. Default: 5m."),
    "silent_after": ("TIME", "Alert when one step is silent this long, or auto to learn that."),
    "human_limit": ("TIME", "Alert when a person is waited for this long. Default: never."),
    "budgets": ("JSON", 'How long named steps may be quiet: {"search": "20m"}.'),
    "caps": ("JSON", 'Ceilings on one run: {"time": "30m", "model_calls": 200, "tokens": 2e6}.'),
    "may_repeat": ("NAME", "A step or tool that is meant to repeat. May be repeated."),
    "on_stall": (
        "POLICY",
        "alert (the default), recover, abort, retry, or a JSON table of them.",
    ),
    "http": ("JSON", 'Limits on HTTP calls: {"first_byte": "60s", "idle": "30s"}.'),
    "notify": ("URL", "Push alerts to this Apprise URL. May be repeated."),
    "notifly_url": ("URL", "Push alerts to this Notifly or Gotify server."),
    "notifly_token": ("TOKEN", "Its token. Prefer the variable: others can see a command line."),
    "ping_url": ("URL", "Ping this outside dead man's switch when there is progress."),
    "ping_when_idle": ("", "Keep pinging while no run is open."),
    "incident_log": ("FILE", "Append incidents to this JSON Lines file."),
    "store": ("URL", "Share state between processes: local, sqlite:///path, redis://host or none."),
    "metadata_keys": ("KEYS", "Show these keys of a call's metadata in alerts: user_id,ticket."),
    "run_id": ("ID", "The id of this process's runs. Processes with equal ids share a run."),
}


def settings_options(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Add the flags. The command gets those given as `settings`, for `Watchdog(**settings)`.

    A `SettingError` from the command is shown as a usage error.
    """
    names = [name for name in PARSERS if name not in without]

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def command(*args: Any, **kwargs: Any) -> Any:
            flags = {name: kwargs.pop(name) for name in names}
            given = {name: value for name, value in flags.items() if value not in (None, ())}
            try:
                return function(*args, settings=given, **kwargs)
            except SettingError as error:
                raise click.UsageError(str(error)) from None

        for name in reversed(names):
            _option(name)(command)
        return command

    return decorate


def _option(name: str) -> Callable[[Command], Command]:
    metavar, meaning = _FLAGS.get(name, ("VALUE", "See the manual's page of settings."))
    default = getattr(Settings, name, None)
    flag, help = name.replace("_", "-"), f"{meaning} [{variable(name)}]"
    if isinstance(default, bool):
        return click.option(f"--{flag}/--no-{flag}", default=None, help=help)
    return click.option(
        f"--{flag}", metavar=metavar, multiple=isinstance(default, tuple), help=help
    )

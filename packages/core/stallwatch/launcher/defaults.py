"""The default watchdog of a process that the launcher or `STALLWATCH_AUTO` watches.

The program has no line of ours in it, so a bad variable must not raise there: it is said once and
left out.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from stallwatch.cpython.processes import NO_LATE_THREADS
from stallwatch.engine.default import default
from stallwatch.engine.hooks import hookimpl
from stallwatch.engine.plugins import for_every_watchdog, on_import
from stallwatch.model import settings
from stallwatch.model.errors import SettingError
from stallwatch.model.guard import warn_once
from stallwatch.model.settings import Settings, variable, variables
from stallwatch.watchdog import Watchdog, built_in

Variables = dict[str, str]

_NOTIFLY = (variable("notifly_url"), variable("notifly_token"))
_at_start: Variables = {}


class _Launch:
    def __init__(self, on_first_run: Callable[[], None]) -> None:
        self._on_first_run = on_first_run

    @hookimpl
    def stallwatch_first_run(self) -> None:
        self._on_first_run()


def set_up(at_start: Mapping[str, str], on_first_run: Callable[[], None]) -> None:
    _at_start.update(variables(at_start))
    settings.fallbacks["store"] = _local_if_usable  # a variable would win over `load_dotenv`
    for_every_watchdog.append(_Launch(on_first_run))
    default.make = lambda: _lenient().follow_variables()


def watch_frameworks() -> None:
    on_import("install")
    if NO_LATE_THREADS or variable("ping_when_idle") in os.environ:
        default.get()  # its threads can't wait for the first run


def _lenient() -> Watchdog:
    with suppress(SettingError):
        return Watchdog()
    now, usable = variables(), Variables()
    # A Notifly URL and its token are of use only together.
    for names in dict.fromkeys(_NOTIFLY if name in _NOTIFLY else (name,) for name in now):
        for source in (now, _at_start):
            tried = {name: source[name] for name in names if name in source}
            try:
                with _reading(tried):
                    list(built_in(Settings.load(), None))
            except SettingError as error:
                warn_once(f"{error}; going on without that value")
            else:
                usable |= tried
                break
    with _reading(usable):
        return Watchdog()


@contextmanager
def _reading(chosen: Variables) -> Iterator[None]:
    token = settings.environment.set(chosen)
    try:
        yield
    finally:
        settings.environment.reset(token)


def _local_if_usable() -> str:
    from stallwatch.store.urls import open_store

    try:
        open_store("local")
    except SettingError as error:
        warn_once(f"{error}; going on without a store")
        return ""
    return "local"

"""`stallwatch run`: watches a program that has no line of ours in it."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import click

from stallwatch.cli import URL_LIKE, HandOver, stray_url
from stallwatch.cli.launch import launch
from stallwatch.cli.options import settings_options
from stallwatch.engine.default import default
from stallwatch.engine.plugins import on_import
from stallwatch.model.errors import SettingError
from stallwatch.model.guard import guarded, warn_once
from stallwatch.model.settings import PARSERS, Settings, fallbacks, variable
from stallwatch.store.urls import anchored, open_store
from stallwatch.watchdog import Watchdog


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False},
    short_help="Run a Python program and watch it, with no change to its code.",
)
@click.option("-m", "module", is_flag=True, help="PROGRAM is a module, as in python -m.")
@settings_options()
@click.option("--no-store", is_flag=True, help="Use no store. The default here is --store local.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(
    program: str, arguments: tuple[str, ...], module: bool, no_store: bool, settings: dict[str, Any]
) -> None:
    """Run PROGRAM as python would, and watch every graph, crew, flow, runtime and team in it.

    Settings go before PROGRAM. All that follows it is the program's own.

    \b
      stallwatch run app.py --topic bees
      stallwatch run --stall-after 2m --on-stall retry -m myapp.worker
    """
    if URL_LIKE.match(program) and not os.path.exists(program):
        raise stray_url(program)
    if not module and not os.access(program, os.R_OK):
        cause = "permission denied" if os.path.exists(program) else "no such file"
        hint = f"; for a module, use -m {program}" if shutil.which(program) else ""
        if program.rstrip("0123456789.") == "python":
            hint = '; leave out "python"'
        raise click.UsageError(f"can't open {program!r}: {cause}{hint}")
    if no_store:
        if "store" in settings:
            raise click.UsageError("--store and --no-store exclude each other")
        os.environ.pop(variable("store"), None)
    loaded = Settings.load(**settings)  # so that an error names the flag rather than its variable
    if loaded.incident_log:  # the program may change directory
        settings["incident_log"] = str(loaded.incident_log)
    if loaded.store:
        settings["store"] = anchored(loaded.store)
    # As variables they also reach a watchdog that the program makes, and its child processes.
    for name, value in settings.items():
        os.environ[variable(name)] = value if isinstance(value, str) else json.dumps(value)
    _watch(local_store=not no_store)
    raise HandOver(partial(launch, program, arguments, module=module))


def _watch(local_store: bool) -> None:
    import wrapt

    if local_store:  # not as a variable, which `load_dotenv` would leave as it is
        fallbacks["store"] = _local_if_usable
    at_start, variables = _watchdog(local_store), _variables()

    def at_first_use() -> Watchdog:
        """The program may have set variables meanwhile, as `load_dotenv` does."""
        if _variables() != variables:
            try:
                updated = _watchdog(local_store)
            except SettingError as error:
                warn_once(f"{error}; going on with the settings that the program started with")
            else:
                at_start.close()
                return updated
        return at_start

    default.make = cache(at_first_use)
    on_import("install")
    wrapt.register_post_import_hook(partial(_follow_spawns, local_store), "multiprocessing.spawn")


def _variables() -> dict[str, str]:
    return {name: os.environ.get(variable(name), "").strip() for name in PARSERS}


def _watchdog(local_store: bool) -> Watchdog:
    return Watchdog(store=None if local_store else "")


def _local_if_usable() -> str:
    try:
        open_store("local")
    except SettingError as error:
        warn_once(f"{error}; going on without a store")
        return ""
    return "local"


def _follow_spawns(local_store: bool, spawn: ModuleType) -> None:
    """A forked worker inherits the watch. A spawned one gets it with its start-up data."""
    with guarded("following multiprocessing"):
        original: Callable[[str], dict[str, object]] = spawn.get_preparation_data
        vars(spawn)["get_preparation_data"] = lambda name: {
            **original(name),
            "stallwatch": _WatchWhenUnpickled(local_store),
        }


class _WatchWhenUnpickled:
    def __init__(self, local_store: bool) -> None:
        self.local_store = local_store

    def __reduce__(self) -> tuple[Any, ...]:
        return _watch_worker, (self.local_store,)


def _watch_worker(local_store: bool) -> None:
    with guarded("watching a worker process"):
        _watch(local_store)

"""`stallwatch check`: is everything in place for the day that something hangs?"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions, entry_points, version
from importlib.util import find_spec
from itertools import chain
from platform import python_version
from typing import Any

import click

from stallwatch.alerts.channels import push_channels
from stallwatch.alerts.jsonl import IncidentLog
from stallwatch.alerts.ping import Ping
from stallwatch.alerts.push import Push, Undelivered
from stallwatch.alerts.secrecy import masked
from stallwatch.cli.options import settings_options
from stallwatch.engine.plugins import ADAPTERS
from stallwatch.model import text
from stallwatch.model.durations import spoken
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain
from stallwatch.model.policy import WORDS, Policies, Recover
from stallwatch.model.settings import PARSERS, Settings, variable
from stallwatch.stacks.selftest import self_test
from stallwatch.store.base import StoreError
from stallwatch.store.urls import open_store
from stallwatch.watchdog import built_in


@click.command("check", short_help="Show the settings, the frameworks and the alert channels.")
@click.option(
    "--send", is_flag=True, help="Send each channel a test alert, ping, and try the store."
)
@settings_options()
def command(send: bool, settings: dict[str, Any]) -> None:
    """Show the settings in force, the frameworks found and the hooks relied on in each.

    Secrets are masked. The exit status is 1 if a hook is missing, a stack can't be read or a test
    alert fails.
    """
    loaded = Settings.load(**settings)
    list(built_in(loaded, None))  # a bad channel or store fails here as it would in a program
    click.echo(f"stallwatch {version('stallwatch')} on Python {python_version()}")
    _heading("Settings")
    for name in PARSERS:
        source = variable(name) if os.environ.get(variable(name), "").strip() else ""
        source = "flag" if name in settings else source
        value = plain(_shown(name, getattr(loaded, name)), 1000)
        value = f"auto, up to {value}" if name == "silent_after" and loaded.learns else value
        click.echo(f"  {name:16}{value}" + (f"  ({source})" if source else ""))
    _heading("Reading stacks")
    results = [_verdict(works, what, failure="UNKNOWN") for what, works in self_test().items()]
    if not all(results):
        click.echo(
            "  On this Python, hangs are still reported, but by the timer and in less detail."
        )
    _heading("Frameworks")
    results += [*_check_frameworks(), *_check_plugins()]
    _heading("Channels")
    click.echo("  the stallwatch logger")
    for name, deliver in _channels(loaded):
        if send:
            results.append(_attempt(f"sent to {name}", f"could not send to {name}", deliver))
        else:
            click.echo(f"  {name}")
    if send and loaded.store:
        _heading("Store")
        results.append(_attempt("it answers", "no answer", partial(_ask_store, loaded.store)))
    if not all(results):
        raise click.ClickException(f"{results.count(False)} of the checks failed")


def _heading(title: str) -> None:
    click.secho(f"\n{title}", bold=True)


def _shown(name: str, value: Any) -> str:
    if isinstance(value, Policies):
        named = (f"{step}: {_policy(policy)}" for step, policy in value.table.items())
        return ", ".join([_policy(value.default), *named])
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return spoken(value)
    if not value:
        return "none"
    if name == "budgets":
        return ", ".join(f"{step}: {spoken(length)}" for step, length in value.items())
    if name == "notify":
        return ", ".join(map(masked, value))
    if type(value) is tuple:
        return ", ".join(value)
    if name == "notifly_token":
        return "***"
    on_disk = name == "store" and value.lower().startswith(("local", "sqlite:"))
    secret = name.endswith("_url") or (name == "store" and not on_disk)
    return masked(value) if secret else str(value)


def _policy(policy: Recover | None) -> str:
    if policy is not None and policy.tells_model:
        return "recover"
    words = (word for word, meant in WORDS.items() if meant == policy and word != "retry")
    return next(words, f"retry ×{policy and policy.retries}")


def _check_frameworks() -> Iterator[bool]:
    for entry in entry_points(group=ADAPTERS):
        framework = entry.name.partition(".")[0]
        if find_spec(framework) is None:
            click.echo(f"  {framework} is not installed")
            continue
        # Its distribution may go by another name, as `autogen` comes from `ag2` or `pyautogen`.
        start = f"\n{framework}/__init__.py,"
        owners = (each for each in distributions() if start in f"\n{each.read_text('RECORD')}")
        owner = next(chain(distributions(name=framework), owners), None)
        click.echo(
            f"  {framework} {owner.version}" if owner else f"  {framework}, of unknown version"
        )
        try:
            adapter = importlib.import_module(entry.module)
            getattr(adapter, "probe", getattr(adapter.seams, "probe", adapter.attach))()
            found: dict[str, bool] = adapter.seams.found
        except Exception as error:
            yield _verdict(False, f"{entry.module} can't attach: {error!r}", indent=4)
        else:
            if unsupported := getattr(adapter.seams, "unsupported", None):
                yield _verdict(False, unsupported.partition(", so")[0], indent=4)
            for place, there in found.items():
                yield _verdict(there, place, failure="MISSING", indent=4)


def _channels(settings: Settings) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each channel's name, and how to send it a test in one attempt whose failure shows."""
    test = Incident(
        kind="test",
        run="stallwatch check",
        summary="Test alert from stallwatch check",
        advice="nothing. No run is stuck; a real alert would arrive like this one",
    )
    push = Push(text.title(test), text.body(test), test.priority, test.id)
    for channel in push_channels(settings):
        yield channel.name, partial(channel.send, push)
    if settings.ping_url:
        ping = Ping(settings.ping_url)
        yield ping.name, ping.send
    if path := settings.incident_log:
        yield f"the incident log {path}", partial(_write, IncidentLog(path), test)


def _write(log: IncidentLog, test: Incident) -> None:
    log.stallwatch_incident(test)
    log.stallwatch_incident(replace(test, status="resolved", outcome="It was a test."))


def _ask_store(url: str) -> None:
    with closing(open_store(url)) as store:
        store.leases()


def _check_plugins() -> Iterator[bool]:
    if installed := entry_points(group="stallwatch"):
        _heading("Plugins")
    for entry in installed:
        yield _attempt(f"{entry.name} ({entry.value})", f"{entry.name} can't be loaded", entry.load)


def _attempt(success: str, failure: str, deliver: Callable[[], object]) -> bool:
    try:
        deliver()
    except Exception as error:
        safe = isinstance(error, Undelivered | StoreError)  # other texts may quote a URL
        return _verdict(False, f"{failure}: {error if safe else type(error).__name__}")
    return _verdict(True, success)


def _verdict(good: bool, what: str, *, failure: str = "FAILED", indent: int = 2) -> bool:
    word = click.style(f"{'ok' if good else failure:8}", fg="green" if good else "red")
    click.echo(f"{' ' * indent}{word}{plain(what, 1000)}")
    return good

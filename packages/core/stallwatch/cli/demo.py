"""`stallwatch demo`."""

from __future__ import annotations

import asyncio
import importlib
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

import click

from stallwatch import Incident, StallError, Watchdog
from stallwatch.engine.plugins import ADAPTERS

_OFFLINE = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TESTING": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
_FRAMEWORKS = {"CrewAI": "crewai", "LangGraph": "langgraph", "AutoGen": "autogen_core"}


@click.command("demo")
def command() -> None:
    """Show four real hangs being caught. Needs no key and no network."""
    for name in [name for name in os.environ if name.startswith(("STALLWATCH_", "NOTIFLY_"))]:
        del os.environ[name]  # nobody is paged for a demo
    os.environ.update(_OFFLINE)
    logging.disable(logging.CRITICAL)  # the alerts are shown below, without the frameworks' chatter

    with _scene("A tool never answers", "LangGraph", "recover") as (demo, dog):
        answer = demo.hung_tool(dog)
    click.echo(f'  The tool ran once, and the agent finished its answer: "{answer}"')

    with _scene("One of five workers never reports back", "LangGraph", "retry") as (demo, dog):
        finished = demo.five_workers(dog)
    click.echo(f"  All five finished, and only the stuck one ran twice: {', '.join(finished)}")

    title = "The writer and the critic wait for each other"  # which is proved, and needs no limit
    with _scene(title, "AutoGen", "abort", limit=60) as (demo, dog):
        asyncio.run(demo.writer_and_critic(dog))

    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        _scene("The model API never answers", "CrewAI", "abort", limit=3) as (demo, dog),
    ):
        demo.silent_model(dog, f"http://127.0.0.1:{mute.getsockname()[1]}/v1")

    click.secho("\nNow watch your own program: stallwatch run app.py", bold=True)


@contextmanager
def _scene(
    title: str, framework: str, on_stall: str, limit: float = 2
) -> Iterator[tuple[Any, Watchdog]]:
    module = _FRAMEWORKS[framework]
    installed = find_spec(module) is not None
    where = framework if installed else f"plain Python, as {framework} isn't installed"
    click.secho(f'\n{title} ({where}; on_stall="{on_stall}")\n', bold=True)
    adapters = (e.module for e in entry_points(group=ADAPTERS) if e.name.split(".")[0] == module)
    package = next(adapters).partition(".")[0] if installed else "stallwatch"
    demo = importlib.import_module(f"{package}.demo")
    with (
        Watchdog(stall_after=limit, on_stall=on_stall, on_incident=_show) as watchdog,
        suppress(StallError),
    ):
        yield demo, watchdog


def _show(incident: Incident) -> None:
    title, *rest = str(incident).splitlines()
    click.secho(f"  {title}", fg="green" if incident.all_clear else "red")
    for line in rest:
        click.echo(f"  {line}")

"""`stallwatch monitor`."""

from __future__ import annotations

import signal
from typing import Any

import click

from stallwatch.cli.options import settings_options
from stallwatch.cli.stores import store_option


@click.command("monitor")
@store_option
@settings_options(without=("store", "on_stall", "http", "run_id", "human_limit", "metadata_keys"))
def command(store: str, settings: dict[str, Any]) -> None:
    """Watch all processes that share a store, from outside.

    Reports a process that is killed or frozen with a run open, and a deadlock that runs through
    several processes. Each process reports its own stalls; give a shorter limit here to hear of
    them sooner. Any number of monitors send one alert between them.
    """
    from stallwatch.monitor.monitor import Monitor

    # A signal ends the loop between two polls, so that no alert is claimed and then not sent.
    signals: list[int] = []
    with Monitor(store, **settings) as monitor:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _frame: signals.append(number))
        click.echo(f"stallwatch: monitoring {monitor.store.name}", err=True)
        monitor.serve(until=lambda: signals)

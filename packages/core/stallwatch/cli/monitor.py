"""`stallwatch monitor`."""

from __future__ import annotations

import signal
import threading
from typing import Any

import click

from stallwatch.cli.options import settings_options
from stallwatch.cli.stores import store_option


@click.command("monitor")
@store_option
@settings_options(without=("store", "on_stall", "http", "run_id"))
def command(store: str, settings: dict[str, Any]) -> None:
    """Watch all processes that share a store, from outside.

    Reports a process that is killed or frozen with a run open, and a deadlock that runs through
    several processes. Each process reports its own stalls; give a shorter limit here to hear of
    them sooner. Any number of monitors send one alert between them.
    """
    from stallwatch.monitor.monitor import Monitor

    with Monitor(store, **settings) as monitor:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            click.echo(f"stallwatch: monitoring {monitor.store.name}", err=True)
            monitor.serve(threading.Event())
        except KeyboardInterrupt:
            pass

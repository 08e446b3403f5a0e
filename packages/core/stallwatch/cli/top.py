"""`stallwatch top`."""

from __future__ import annotations

import contextlib
import json
import logging
import time

import click
from rich.console import Console
from rich.live import Live

from stallwatch.cli.stores import opened, store_option
from stallwatch.cli.tables import show
from stallwatch.model.guard import log
from stallwatch.monitor.overview import overview
from stallwatch.monitor.screen import draw
from stallwatch.store.base import StoreError
from stallwatch.store.cache import StoreCache

REFRESH = 1.0


@click.command("top")
@click.argument("run", required=False)
@store_option
@click.option("--once", is_flag=True, help="Print all runs once. The default in a pipe.")
@click.option("--json", "as_json", is_flag=True, help="Print them once, as a JSON object.")
def command(run: str | None, store: str, once: bool, as_json: bool) -> None:
    """Show all open runs, the quietest first, with their steps, waits and incidents.

    With RUN, only those of this name or id, such as a LangGraph thread_id. Ctrl-C leaves.
    """
    with opened(store) as shared:
        cached = StoreCache(shared)
        cached.refresh()
        console = Console()
        if as_json:
            click.echo(json.dumps(overview(cached, only=run)))
        elif once or not console.is_terminal or console.is_dumb_terminal:
            show(lambda width: draw(overview(cached, only=run), width))
        else:
            log.setLevel(logging.ERROR)  # the screen says what a warning would
            with contextlib.suppress(KeyboardInterrupt):
                _follow(cached, console, run)


def _follow(cached: StoreCache, console: Console, run: str | None) -> None:
    trouble = ""
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            width, height = console.size
            live.update(draw(overview(cached, height, run), width, height, trouble), refresh=True)
            time.sleep(REFRESH)
            try:
                cached.refresh()
                trouble = ""
            except StoreError as error:
                trouble = str(error)
            cached.forget_missing()
            cached.changed.clear()

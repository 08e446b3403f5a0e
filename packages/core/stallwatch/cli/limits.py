"""`stallwatch limits`."""

from __future__ import annotations

import json
import shlex
from math import ceil

import click
from rich.table import Table
from rich.text import Text

from stallwatch.cli.stores import opened, store_option
from stallwatch.cli.tables import show
from stallwatch.model.durations import spoken
from stallwatch.model.names import plain
from stallwatch.model.settings import variable
from stallwatch.store.limits import stored
from stallwatch.tracking.usual import MIN_STEPS


@click.command("limits")
@store_option
@click.option("--json", "as_json", is_flag=True, help="Print only the budgets, as a JSON object.")
def command(store: str, as_json: bool) -> None:
    """Show what silent_after="auto" has learned, and the same as budgets to paste."""
    with opened(store) as shared:
        history = dict(sorted(stored(shared).items()))
    limits = {name: usual.limit for name, usual in history.items() if usual.fits_budget}
    budgets = {name: f"{ceil(limit)}s" for name, limit in limits.items() if limit}
    if as_json:
        click.echo(json.dumps(budgets))
        return
    if not history:
        click.echo(f'Nothing is learned yet in {shared.name}. It takes silent_after="auto".')
        return
    table = Table("Step", "Finished", "Longest quiet", "Limit", box=None, pad_edge=False)
    for name, usual in history.items():
        steps, longest = usual.whole
        limit = spoken(usual.limit) if usual.limit else f"after {MIN_STEPS - steps} more"
        table.add_row(Text(plain(name)), str(steps), spoken(longest), limit)
    show(lambda _: table)
    if budgets:
        click.echo("\nTo fix these limits, paste either line. Passing a budget is a page.")
        click.echo(f"  budgets={json.dumps(budgets)}")
        click.echo(f"  {variable('budgets')}={shlex.quote(json.dumps(budgets))}")

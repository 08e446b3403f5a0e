"""`stallwatch cancel`."""

from __future__ import annotations

import click

from stallwatch.cli.stores import answers, store_option, timeout_option
from stallwatch.model.names import plain


@click.command("cancel")
@click.argument("run")
@store_option
@timeout_option
def command(run: str, store: str, timeout: float) -> None:
    """Stop a run, in every process that has it open. Its caller gets a StallError.

    RUN is an id from an alert or from `stallwatch top`. A name will do, or an id such as a
    LangGraph thread_id, if only one open run has it.
    The processes and their other runs go on. The exit status is 1 if the run has not closed
    within --timeout.
    """
    for process, _ in answers(store, "cancel", run, timeout):
        click.echo(f'Cancelled "{plain(run)}" in {process.card.title}.')

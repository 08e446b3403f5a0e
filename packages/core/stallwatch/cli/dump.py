"""`stallwatch dump`."""

from __future__ import annotations

import click

from stallwatch.cli.stores import answers, store_option, timeout_option
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain


@click.command("dump")
@click.argument("run")
@store_option
@timeout_option
@click.option("--stacks", is_flag=True, help="Add each step's whole stack.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, as in the incident log.")
def command(run: str, store: str, timeout: float, stacks: bool, as_json: bool) -> None:
    """Say what each open step of a run is doing now, and at which line.

    RUN is an id from an alert or from `stallwatch top`. A name will do, or an id such as a
    LangGraph thread_id, if only one open run has it.
    Nobody is alerted, and the run goes on.
    """
    for process, reply in answers(store, "dump", run, timeout):
        for incident in reply.incidents:
            click.echo(
                incident.to_json() if as_json else _page(process.card.title, incident, stacks)
            )


def _page(process: str, incident: Incident, stacks: bool) -> str:
    lines = [f"In {process}:", *str(incident).splitlines()]
    for culprit in incident.culprits if stacks else ():
        lines += [f"  Stack of {' → '.join(culprit.path)}:", *(f"    {f}" for f in culprit.stack)]
    return "\n".join(plain(line, 2000) for line in lines)

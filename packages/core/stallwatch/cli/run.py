"""The help and the error messages of `stallwatch run`. `stallwatch.launcher` does the work."""

from __future__ import annotations

import os
from typing import Any

import click

from stallwatch.cli import URL_LIKE, HandOver, stray_url
from stallwatch.cli.options import settings_options
from stallwatch.launcher import run


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False},
    short_help="Run a script or any command and watch it, with no change to its code.",
)
@click.option("-m", "module", is_flag=True, help="PROGRAM is a module, as in python -m.")
@settings_options()
@click.option("--no-store", is_flag=True, help="Use no store. The default here is --store local.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(
    program: str, arguments: tuple[str, ...], module: bool, no_store: bool, settings: dict[str, Any]
) -> None:
    """Run PROGRAM, and watch every graph, crew, flow, runtime and team in it or below it.

    PROGRAM is a Python script or any command. Settings go before it, and all that follows it is
    its own.

    \b
      stallwatch run app.py --topic bees
      stallwatch run --stall-after 2m --on-stall retry -m myapp.worker
      stallwatch run uvicorn app:app --workers 4
    """
    if URL_LIKE.match(program) and not os.path.exists(program):
        raise stray_url(program)
    words = [program, *arguments]
    try:
        raise HandOver(run.prepare(words, module=module, no_store=no_store, settings=settings))
    except run.Refused as error:
        raise click.UsageError(str(error)) from None

"""The `stallwatch` command. Each subcommand is a module here, imported only when it is used."""

from __future__ import annotations

import importlib
import io
import re
import sys
from collections.abc import Callable
from typing import Any

import click

from stallwatch.alerts.secrecy import masked

COMMANDS = (
    "run",
    "report",
    "check",
    "monitor",
    "top",
    "dump",
    "cancel",
    "limits",
    "health",
    "demo",
)
URL_LIKE = re.compile(r"[a-z][a-z0-9+]+(:/|//)", re.IGNORECASE)


def stray_url(url: str) -> click.UsageError:
    """For a URL where none belongs. It may hold a secret."""
    return click.UsageError(
        f"unexpected URL ({masked(url)}); each needs its own flag, as in --notify URL --notify URL"
    )


class HandOver(BaseException):
    """Raised by a command to have `program` called outside click, which would otherwise rewrite
    its Ctrl-C, EOFError and broken pipe, and be the parent of the program's own click context."""

    def __init__(self, program: Callable[[], None]) -> None:
        self.program = program


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        words = list(ctx.args)
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if "extra argument" in error.message:  # click quotes them all
                for word in filter(URL_LIKE.match, words):
                    if word in error.message:
                        raise stray_url(word) from None
            raise

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.main(*args, windows_expand_args=False, **kwargs)
        except HandOver as request:
            program = request.program
        return program()


@click.group(
    cls=_Commands,
    name="stallwatch",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="stallwatch")
@click.pass_context
def main(context: click.Context) -> None:
    """Notices when a LangGraph, CrewAI or AutoGen program hangs, and says who is stuck on what."""
    if context.invoked_subcommand != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page has no arrows

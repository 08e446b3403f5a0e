"""The `stallwatch` command. Each subcommand is a module here, imported only when it is used."""

from __future__ import annotations

import importlib

import click

COMMANDS = ("run", "report", "check", "monitor", "top", "dump", "cancel", "demo")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(
    cls=_Commands, name="stallwatch", context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="stallwatch")
def main() -> None:
    """Notices when a LangGraph, CrewAI or AutoGen program hangs, and says who is stuck on what."""

"""Prints a table once, for the commands that draw one."""

from __future__ import annotations

from collections.abc import Callable

import click
from rich.console import Console, RenderableType

UNCUT = 10_000  # columns, when the output is no terminal


def show(draw: Callable[[int], RenderableType]) -> None:
    """`draw` is given the width."""
    console = Console()
    with (console := console if console.is_terminal else Console(width=UNCUT)).capture() as page:
        console.print(draw(console.width))
    click.echo("\n".join(line.rstrip() for line in page.get().splitlines()))

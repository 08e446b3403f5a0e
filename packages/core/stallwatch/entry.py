"""Where the `stallwatch` command starts. A well-formed `run` never loads the other commands."""

from __future__ import annotations

import sys

from stallwatch.launcher import run


def main() -> None:
    program = None
    if sys.argv[1:2] == ["run"] and (arguments := run.read(sys.argv[2:])):
        try:
            program = run.prepare(**arguments)
        except run.Refused:
            program = None  # click comes to the same error, and shows it as it shows the others
    if program is not None:
        program()
    else:
        from stallwatch import cli

        cli.main()

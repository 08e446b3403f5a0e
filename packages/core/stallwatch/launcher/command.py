"""Tells a Python program from any other command, and becomes such a command."""

from __future__ import annotations

import os
import sys

from stallwatch.launcher.record import Record, say

CANNOT_RUN, NOT_FOUND = 126, 127  # as in a shell


def is_python(program: str) -> bool:
    """Whether this is a script, a folder or a zip file for this interpreter to run."""
    if os.path.isdir(program):
        return any(os.path.exists(f"{program}/__main__.{end}") for end in ("py", "pyc"))
    if not os.access(program, os.R_OK):
        return False
    if program.lower().endswith((".py", ".pyw", ".pyz", ".zip")) or not os.path.isfile(program):
        return True  # the latter is a pipe, which can be read only once
    with open(program, "rb") as file:
        head = file.read(512)
    if not head.startswith(b"#!"):
        return b"\0" not in head or head.startswith(b"PK")
    # A command that was installed beside its interpreter belongs to that environment.
    first = os.fsdecode(head[2:].partition(b"\n")[0]).strip()
    return "python" in first and os.path.dirname(first) != os.path.dirname(os.path.abspath(program))


def find(program: str) -> str | None:
    """As a shell would, or else beside this Python, whose environment need not be activated."""
    import shutil

    return shutil.which(program) or shutil.which(program, path=os.path.dirname(sys.executable))


def become(path: str, words: list[str], record: Record) -> None:
    """The command takes over this process, so its signals and its exit status are its own."""
    import signal

    if sys.platform == "win32":  # where `exec` would return to the shell at once
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the command itself
        status = subprocess.call([path, *words[1:]])
        record.conclude()
        sys.exit(status)
    record.outlive()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    # Python finds its environment by looking its first word up in PATH.
    on_path = os.path.dirname(path) in os.get_exec_path()
    try:
        os.execv(path, [words[0] if on_path else path, *words[1:]])
    except OSError as error:
        record.remove()
        say(f"can't run {words[0]!r}: {error.strerror}")
        sys.exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN)

"""Waits on a child process. Of the child, only the program's name is ever told."""

from __future__ import annotations

import os
import shlex
import stat
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from stallwatch.stacks.blocks import Block


def child_block(child: subprocess.Popen[Any], timeout: object) -> Block:
    what = f"waits on the child process {_program(child.args)} (pid {child.pid})"
    if child.returncode is not None or _is_zombie(child.pid):
        what += ", which has ended, but something that it started holds its output open"

    def kill() -> None:
        pipes = [pipe for pipe in (child.stdout, child.stderr) if pipe and not pipe.closed]
        writers = _writers([pipe.fileno() for pipe in pipes])
        kill_trees([child.pid, *writers] if child.returncode is None else writers)

    return Block("subprocess", what, timeout, child, wake=kill)


def _program(args: Any) -> str:
    first = args[0] if type(args) in (list, tuple) and args else args
    if not isinstance(first, str | bytes | PurePath):
        return "?"
    words = [os.fsdecode(first)]
    if first is args and not isinstance(first, PurePath):  # a shell line, perhaps `KEY=secret tool`
        try:
            words = [word for word in shlex.split(words[0]) if "=" not in word]
        except ValueError:
            words = []
    return PurePath(words[0]).name if words else "sh"


def _is_zombie(pid: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _writers(descriptors: list[int]) -> list[int]:
    """On Linux, the processes that hold the child's output open, though it may have left them."""
    pipes = {f"pipe:[{os.fstat(descriptor).st_ino}]" for descriptor in descriptors}
    found = []
    for folder in Path("/proc").glob("[0-9]*") if pipes else ():
        with suppress(OSError):
            for link in (folder / "fd").iterdir():
                if os.readlink(link) in pipes and link.lstat().st_mode & stat.S_IWUSR:
                    found.append(int(folder.name))
    return [pid for pid in found if pid != os.getpid()]


def kill_trees(pids: Iterable[int]) -> None:
    import psutil

    for pid in pids:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for each in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()
